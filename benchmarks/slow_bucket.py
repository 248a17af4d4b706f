"""Serves a folder's subfolders as S3 buckets on loopback, with a delay before each answer.

Run as `slow_bucket.py ROOT SECONDS`. It prints its port. `GET /_count` returns the requests and the
bytes since it was last called, and `GET /_count/NAME` those of one bucket alone. moto's server is
too slow to measure a client against.
"""

import asyncio
import collections
import contextlib
import http.client
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

Answer = tuple[int, list[str], bytes]  # the status, the headers and the body
SCRIPT = Path(__file__)


@contextlib.contextmanager
def bucket(root: Path, latency: float, server: Path = SCRIPT) -> Iterator[int]:
    """Start the server and yield its port. The S3 client is pointed at it, with dummy keys."""
    command = [sys.executable, str(server), str(root), str(latency)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout
            port = int(process.stdout.readline())
            os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
            os.environ["AWS_ENDPOINT_URL_S3"] = f"http://127.0.0.1:{port}"
            os.environ |= {"AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
            yield port
        finally:
            process.kill()


def served(port: int, name: str = "") -> list[int]:
    """The requests and the bytes since the last call, for every bucket or for one."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", f"/_count/{name}".rstrip("/"))
        return json.load(connection.getresponse())


class Buckets:
    def __init__(self, root: Path, delay: float) -> None:
        self._root, self._delay = root, delay
        self._counts: dict[str, list[int]] = collections.defaultdict(lambda: [0, 0])

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                request, *lines = (
                    (await reader.readuntil(b"\r\n\r\n")).decode().strip().splitlines()
                )
                asked = dict(line.lower().split(": ", 1) for line in lines)
                method, target, _ = request.split()
                if "expect" in asked:
                    writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                sent = await reader.readexactly(int(asked.get("content-length", 0)))
                status, headers, body = await self._answer(method, target, asked.get("range"), sent)
                head = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *headers]
                if method != "HEAD" or status != 200:
                    head.append(f"Content-Length: {len(body)}")
                writer.write("\r\n".join([*head, "\r\n"]).encode())
                writer.write(body)
                await writer.drain()
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def _answer(self, method: str, target: str, span: str | None, sent: bytes) -> Answer:
        url = urlsplit(target)
        name, _, key = unquote(url.path).strip("/").partition("/")
        if name == "_count":
            return 200, [], json.dumps(self._counts.pop(key, [0, 0])).encode()
        await asyncio.sleep(self._delay)
        path = self._root / name / key
        answer: Answer
        if "list-type" in url.query:
            answer = 200, [], _listing(path, dict(parse_qsl(url.query)))
        elif method == "PUT":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(sent)
            answer = 200, [], b""
        elif not path.is_file():
            answer = 404, [], b"" if method == "HEAD" else b"<Error><Code>NoSuchKey</Code></Error>"
        elif method == "HEAD":
            answer = 200, [*_identity(path.stat()), f"Content-Length: {path.stat().st_size}"], b""
        else:
            answer = _contents(path, span) if method == "GET" else (501, [], b"")
        for counts in (self._counts[""], self._counts[name]):
            counts[:] = counts[0] + 1, counts[1] + len(answer[2])
        return answer


def _listing(bucket: Path, query: dict[str, str]) -> bytes:
    entries = {"Contents": "", "CommonPrefixes": ""}
    is_deep = "delimiter" not in query
    for path in sorted((bucket / query.get("prefix", "")).glob("**/*" if is_deep else "*")):
        key, status = escape(path.relative_to(bucket).as_posix()), path.stat()
        if path.is_file():
            entries["Contents"] += (
                f'<Contents><Key>{key}</Key><ETag>"{status.st_ino}"</ETag><Size>{status.st_size}'
                "</Size><LastModified>2000-01-01T00:00:00Z</LastModified></Contents>"
            )
        elif not is_deep:
            entries["CommonPrefixes"] += f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
    return f"<ListBucketResult>{''.join(entries.values())}</ListBucketResult>".encode()


def _identity(status: os.stat_result) -> list[str]:
    return [f'ETag: "{status.st_ino}"', "Last-Modified: Sat, 01 Jan 2000 00:00:00 GMT"]


def _contents(path: Path, span: str | None) -> Answer:
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        headers = _identity(status)
        if not span:
            return 200, headers, file.read()
        first, last = (int(end or status.st_size) for end in span.removeprefix("bytes=").split("-"))
        body = os.pread(file.fileno(), last + 1 - first, first)
    served = f"Content-Range: bytes {first}-{first + len(body) - 1}/{status.st_size}"
    return 206, [*headers, served], body


async def serve(root: Path, delay: float) -> None:
    server = await asyncio.start_server(Buckets(root, delay).converse, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), float(sys.argv[2])))
