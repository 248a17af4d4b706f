"""moto's S3 on loopback, behind a wrapper that counts requests and can make them fail."""

import contextlib
import dataclasses
import datetime
import html
import itertools
import math
import os
import re
import socket
import threading
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import pytest
import s3fs

from trackway import transfers
from trackway.data.storage import bucket as client

NAME = "lab"
SHARDS, INDEXES, LISTINGS = ".tfrecord", "index-", "?"
DROP, DROP_IN_BODY = "drop", "drop in body"

_SIGNED = {
    "Authorization": "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/s3/aws4_request, "
    "SignedHeaders=host, Signature=0"
}
_CODES = {403: "AccessDenied", 429: "TooManyRequests", 503: "SlowDown"}


class Request(NamedTuple):
    key: str  # or "?" for a listing
    size: int  # of the answer
    fault: int | str | None
    method: str = "GET"


@dataclasses.dataclass
class _Rule:
    fault: int | str
    part: str
    times: float
    every: int
    method: str | None
    seen: int = 0


class Bucket:
    """The bucket `lab`. It answers GCS's XML API too, whose reads are the same as S3's."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import ThreadedWSGIServer, WSGIRequestHandler

        class Handler(WSGIRequestHandler):
            def log(self, *_):
                pass

        class Server(ThreadedWSGIServer):
            request_queue_size = 1024

        self._server = Server("127.0.0.1", 0, self._answer, Handler)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        self._moto, self._lock = create_backend_app("s3").test_client(), threading.Lock()
        self._rules, self._requests, self._folders = [], [], itertools.count()
        self._call("PUT", "")
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "STORAGE_EMULATOR_HOST": self.endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_REGION": "us-east-1",
            "AWS_MAX_ATTEMPTS": "1",  # botocore's own retries only add waiting.
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            "NO_PROXY": "127.0.0.1",
        }

    def upload(self, folder, url=None):
        """Copy a folder's files to `url`, by default a new place, and return that."""
        url = url or f"s3://{NAME}/{self._server.port}-{next(self._folders)}/{Path(folder).name}"
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{url}/{path.relative_to(folder)}", path.read_bytes())
        return url

    def put(self, url, content):
        assert self._call("PUT", _key(url), data=content).status_code == 200

    def delete(self, url):
        assert self._call("DELETE", _key(url)).status_code == 204

    def download(self, url, folder):
        """Copy what lies under `url` into a folder, and return that."""
        for key in self.keys(url):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self._call("GET", f"{_key(url)}/{key}").get_data())
        return folder

    def keys(self, url):
        """Of the first thousand objects under `url`, relative to it."""
        query = {"list-type": 2, "prefix": f"{_key(url)}/"}
        keys = re.findall("<Key>(.*?)</Key>", self._call("GET", "", query_string=query).text)
        return [html.unescape(key).removeprefix(query["prefix"]) for key in keys]

    def fail(self, fault, part="", times=math.inf, every=1, method=None):
        """Answer requests whose key holds `part` with a status, `DROP` or `DROP_IN_BODY`."""
        self._rules.append(_Rule(fault, part, times, every, method))

    def mend(self):
        self._rules = []

    def requests(self, url="", part=""):
        """Since `forget`. Give the `url`, since an earlier test's loader may still be reading."""
        return [r for r in self._requests if r.key.startswith(_key(url)) and part in r.key]

    def forget(self):
        self._requests = []

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _call(self, method, key, headers=(), **options):
        headers = dict(headers) | _SIGNED | {"Content-Type": "application/octet-stream"}
        with self._lock:
            path = f"/{NAME}/{quote(key)}".removesuffix("/")
            return self._moto.open(path, method=method, headers=headers, **options)

    def _fault(self, key, method):
        with self._lock:
            for rule in self._rules:
                if rule.part in key and rule.times and rule.method in (None, method):
                    rule.seen += 1
                    if rule.seen % rule.every == 0:
                        rule.times -= 1
                        return rule.fault
        return None

    def _answer(self, environ, start_response):
        from werkzeug import Response
        from werkzeug.datastructures import EnvironHeaders
        from werkzeug.wsgi import get_input_stream

        path, _, query = environ["RAW_URI"].partition("?")
        name, _, key = unquote(path)[1:].partition("/")
        method, content = environ["REQUEST_METHOD"], get_input_stream(environ).read()
        fault = self._fault(key or LISTINGS, method)
        if name != NAME:
            response = Response("<Error><Code>NoSuchBucket</Code></Error>", 404)
        elif fault in _CODES:
            response = Response(f"<Error><Code>{_CODES[fault]}</Code></Error>", fault)
        else:
            names = ("Range", "If-Match", "x-amz-copy-source")
            headers = {name: sent for name in names if (sent := EnvironHeaders(environ).get(name))}
            response = self._call(method, key, headers, query_string=query, data=content)
        body = response.get_data()
        self._requests.append(Request(key or LISTINGS, len(body), fault, method))
        start_response(response.status, response.headers.to_wsgi_list())
        if fault == DROP_IN_BODY:
            yield body[: len(body) // 2]
        if fault in (DROP, DROP_IN_BODY):
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionError
        yield body


def _key(url):
    return url.partition(f"://{NAME}/")[2]


def _no_stream(*_):
    raise AssertionError("TensorFlow's own client would look for the real cloud.")


@contextlib.contextmanager
def serve():
    """A `Bucket`, at which every client points, also in child processes. Retries wait less."""
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Bucket()) as bucket:
        for name in list(os.environ):
            if name.startswith(("AWS_", "GOOGLE_")):
                patch.delenv(name)
        for name, value in bucket.environment.items():
            patch.setenv(name, value)
        waits = {"init_backoff": 1, "max_backoff": 5}
        backoff = {key: datetime.timedelta(milliseconds=ms) for key, ms in waits.items()}
        patch.setitem(client._RETRIES, "backoff", backoff | {"base": 2})
        patch.setattr(transfers, "_FIRST_WAIT", 0.001)
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        _forget_clients()
        yield bucket
        _forget_clients()


def _forget_clients():
    """Each remembers the endpoint that it first used."""
    s3fs.S3FileSystem.clear_instance_cache()
    transfers._without_retries.cache_clear()


@contextlib.contextmanager
def for_one_test(bucket):
    """No fault outlasts it, and the `stream` feed cannot hand a bucket to TensorFlow."""

    def guarded_stream(*arguments):  # Only now, since most tests need no TensorFlow.
        from pipelines.stream import data, paths

        def for_tensorflow(folder, unguarded=paths.for_tensorflow):
            address = unguarded(folder)
            return _no_stream() if client.is_bucket(address) else address

        patch.setattr(paths, "for_tensorflow", for_tensorflow)
        return data.StreamData(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "_guarded_stream", guarded_stream)
        patch.setattr("trackway.data.loader.STREAM_FEED", f"{__name__}:_guarded_stream")
        bucket.forget()
        try:
            yield bucket
        finally:
            bucket.mend()
