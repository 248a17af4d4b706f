"""Serves a folder's subfolders as S3 buckets on loopback, with a delay before each answer.

Run as `slow_bucket.py ROOT SECONDS`. It prints its port. `GET /_count` returns the requests and the
bytes since it was last called. moto's server is too slow to measure a client against.
"""

import asyncio
import json
import os
import sys
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape


class Buckets:
    def __init__(self, root: Path, delay: float) -> None:
        self._root, self._delay = root, delay
        self._requests = self._bytes = 0

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                request, *lines = (
                    (await reader.readuntil(b"\r\n\r\n")).decode().strip().splitlines()
                )
                asked = dict(line.lower().split(": ", 1) for line in lines)
                status, headers, body = await self._answer(request.split()[1], asked.get("range"))
                head = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *headers]
                writer.write("\r\n".join([*head, f"Content-Length: {len(body)}\r\n\r\n"]).encode())
                writer.write(body)
                await writer.drain()
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def _answer(self, target: str, span: str | None) -> tuple[int, list[str], bytes]:
        url = urlsplit(target)
        if url.path == "/_count":
            counts, self._requests, self._bytes = [self._requests, self._bytes], 0, 0
            return 200, [], json.dumps(counts).encode()
        await asyncio.sleep(self._delay)
        path = self._root / unquote(url.path).strip("/")
        answer: tuple[int, list, bytes]
        if "list-type" in url.query:
            answer = 200, [], _listing(path, dict(parse_qsl(url.query)).get("prefix", ""))
        else:
            answer = _contents(path, span) if path.is_file() else (404, [], b"")
        self._requests, self._bytes = self._requests + 1, self._bytes + len(answer[2])
        return answer


def _listing(bucket: Path, prefix: str) -> bytes:
    entries = {"Contents": "", "CommonPrefixes": ""}
    for path in sorted((bucket / prefix).glob("*")):
        key, status = escape(path.relative_to(bucket).as_posix()), path.stat()
        if path.is_dir():
            entries["CommonPrefixes"] += f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
        else:
            entries["Contents"] += (
                f'<Contents><Key>{key}</Key><ETag>"{status.st_ino}"</ETag><Size>{status.st_size}'
                "</Size><LastModified>2000-01-01T00:00:00Z</LastModified></Contents>"
            )
    return f"<ListBucketResult>{''.join(entries.values())}</ListBucketResult>".encode()


def _contents(path: Path, span: str | None) -> tuple[int, list[str], bytes]:
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        headers = [f'ETag: "{status.st_ino}"', "Last-Modified: Sat, 01 Jan 2000 00:00:00 GMT"]
        if not span:
            return 200, headers, file.read()
        first, last = map(int, span.removeprefix("bytes=").split("-"))
        body = os.pread(file.fileno(), last + 1 - first, first)
    served = f"Content-Range: bytes {first}-{first + len(body) - 1}/{status.st_size}"
    return 206, [*headers, served], body


async def serve(root: Path, delay: float) -> None:
    server = await asyncio.start_server(Buckets(root, delay).converse, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), float(sys.argv[2])))
