"""The file system under every remote path that a reader is given.

Readers and their libraries swallow errors, or report them as damage. So a failed request is noted
here, where the bytes are read, and whatever the reader made of it is thrown away.
"""

import contextlib
import functools
import io
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import fsspec
from upath import UPath

from pipelines.sources import collector
from pipelines.sources.range_cache import CachedFile, range_cache
from trackway.files import AnyPath, fingerprint
from trackway.transfers import StoreFailure, is_object_store, retried

T = TypeVar("T")

# Where each file system puts the time of the last change.
TIME_KEYS = ("mtime", "updated", "LastModified", "last_modified", "created")
_SHARED_POSITIONS = threading.Lock()


class SourceFileSystem(fsspec.AbstractFileSystem):
    """Reads through another file system, with retries and a cache.

    Attributes:
        failure: The request, or the write to the cache, that has failed for good.
        requests: How many it has made, not counting retries.
        fetched_bytes: How much they gave.
    """

    cachable = False

    def __init__(self, inner: Any, launchers_cache: str = "") -> None:
        super().__init__()
        self.inner, self._launchers_cache = inner, launchers_cache
        self.protocol, self.root_marker = inner.protocol, inner.root_marker
        self._strip_protocol = inner._strip_protocol
        self.failure: OSError | None = None
        self.requests = self.fetched_bytes = 0

    def __getattr__(self, name: str) -> Any:
        """A user's reader may call what only its store has, such as s3fs's `metadata`."""
        if name.startswith("_") or name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        return self._request(lambda: self.inner.info(path, **options), path)

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        return self._request(lambda: self.inner.ls(path, detail=detail, **options), path)

    def find(
        self,
        path: str,
        maxdepth: Any = None,
        withdirs: bool = False,
        detail: bool = False,
        **_: Any,
    ) -> Any:
        options = {"maxdepth": maxdepth, "withdirs": withdirs, "detail": detail}
        if is_object_store(self.inner):  # It lists every depth at once.
            try:
                return self._request(lambda: self.inner.find(path, **options), path)
            except FileNotFoundError:  # There is no such bucket.
                return {} if detail else []
        return super().find(path, **options, on_error=_unless_absent)

    # fsspec's own take any failure for "no".
    def exists(self, path: str, **_: Any) -> bool:
        return self._kind(path) is not None

    def isdir(self, path: str) -> bool:
        return self._kind(path) == "directory"

    def isfile(self, path: str) -> bool:
        return self._kind(path) == "file"

    def _kind(self, path: str) -> str | None:
        try:
            return self.info(path)["type"]
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _open(self, path: str, mode: str = "rb", *_: Any, **__: Any) -> Any:
        if mode != "rb":
            return self.inner.open(path, mode)
        # An open file, unlike `cat_file`, is held to the version that it opened.
        handle = self._request(lambda: self.inner.open(path, "rb", cache_type="none"), path)
        info = getattr(handle, "details", None) or self.info(path)
        if info["size"] is None:  # a web server's stream
            return handle
        version = next((info[key] for key in ("ETag", "etag", *TIME_KEYS) if info.get(key)), None)
        key = fingerprint([self.unstrip_protocol(path), info["size"], str(version)])
        fetch = functools.partial(self._fetch, handle, path)
        file = CachedFile(range_cache(self._launchers_cache), key, info["size"], fetch)
        file.name = path  # type: ignore[attr-defined]
        file.on_failure = functools.partial(setattr, self, "failure")
        weakref.finalize(file, handle.close)
        return _Buffered(file)

    def _fetch(self, handle: Any, path: str, start: int, stop: int) -> bytes:
        # The in-memory file system gives every caller one and the same handle.
        lock = _SHARED_POSITIONS if isinstance(handle, io.BytesIO) else contextlib.nullcontext()

        def request() -> bytes:
            try:
                with lock:
                    handle.seek(start)
                    content = handle.read(stop - start)
            except FileNotFoundError:
                raise ValueError("it was removed while it was being read") from None
            if len(content) != stop - start:
                raise ConnectionError(f"{len(content)} bytes came where {stop - start} belong")
            return content

        self.fetched_bytes += stop - start
        return self._request(request, path)

    def _request(self, request: Callable[[], T], path: str) -> T:
        if self.failure:  # A reader that goes on would wait out the retries again and again.
            raise self.failure
        self.requests += 1
        collector.collect()
        try:
            return retried(request, self.unstrip_protocol(path))
        except StoreFailure as failure:
            self.failure = failure
            raise


class _Buffered(io.BufferedReader):
    """For readers that take a line or a byte at a time."""

    @property
    def size(self) -> int:
        return self.raw.size  # type: ignore[attr-defined]


def as_source(path: AnyPath, launchers_cache: str = "") -> AnyPath:
    """The same path. If it is remote, it and those derived from it read through this module."""
    if isinstance(path, Path) or isinstance(path.fs, SourceFileSystem):
        return path
    copy = UPath(path)
    copy._fs_cached = SourceFileSystem(path.fs, launchers_cache)
    return copy


@contextlib.contextmanager
def trusted(source: AnyPath) -> Iterator[None]:
    """Run a reader on paths under `source`. If a request failed, that replaces its result or error."""
    if not isinstance(fs := getattr(source, "fs", None), SourceFileSystem):
        yield
        return
    try:
        with collector.collecting_by_hand(fs.inner):
            yield
    except Exception:
        if not fs.failure:
            raise
    failure, fs.failure = fs.failure, None
    if failure:
        raise failure


def _unless_absent(error: Exception) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
