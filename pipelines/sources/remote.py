"""The file system under every remote path that a reader is given.

Readers and their libraries swallow errors, or report them as damage. So a failed request is noted
here, where the bytes are read, and whatever the reader made of it is thrown away.
"""

import contextlib
import functools
import io
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import fsspec
from fsspec.spec import AbstractBufferedFile
from upath import UPath

from pipelines.sources import collector
from pipelines.sources.range_cache import CachedRanges, RangeCache, range_cache
from trackway.errors import MachineFailure
from trackway.files import AnyPath, fingerprint
from trackway.text import one_line
from trackway.transfers import StoreFailure, is_object_store, retried

T = TypeVar("T")

# Where each file system puts the time of the last change.
TIME_KEYS = ("mtime", "updated", "LastModified", "last_modified", "created")
# `AbstractFileSystem` has these too, so `__getattr__` is not asked for them.
_FORWARDED = (
    *("checksum", "created", "modified", "sign", "ukey", "cp_file", "makedirs", "mkdir", "mv"),
    *("pipe_file", "put_file", "rm", "rm_file", "rmdir", "touch"),
)
_LINE_BYTES = 4096  # what `readline` reads at a time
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
        for name in _FORWARDED:
            setattr(self, name, functools.partial(self._forward, name))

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
        **options: Any,
    ) -> Any:
        options |= {"maxdepth": maxdepth, "withdirs": withdirs, "detail": detail}
        if is_object_store(self.inner):  # It lists every depth at once.
            try:
                return self._request(lambda: self.inner.find(path, **options), path)
            except FileNotFoundError:  # There is no such bucket.
                return {} if detail else []
        return super().find(path, **{"on_error": _unless_absent} | options)

    # fsspec's own take any failure for "no".
    def exists(self, path: str, **_: Any) -> bool:
        return self._kind(path) is not None

    def isdir(self, path: str) -> bool:
        if "http" in self.protocol:  # There a folder is a page of links, and so a file too.
            return self.exists(path) and self._request(lambda: self.inner.isdir(path), path)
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
        details = getattr(handle, "details", None) or self.info(path)
        return SourceFile(self, path, handle, details, range_cache(self._launchers_cache))

    def _forward(self, name: str, path: str, *arguments: Any, **options: Any) -> Any:
        return self._request(lambda: getattr(self.inner, name)(path, *arguments, **options), path)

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


class SourceFile(AbstractBufferedFile):
    """An open file of a `SourceFileSystem`, which reads through the cache of ranges."""

    def __init__(
        self, fs: SourceFileSystem, path: str, handle: Any, details: Any, cache: RangeCache
    ) -> None:
        self.fs, self.path, self._handle, self.details = fs, path, handle, details
        size = self._download() if details["size"] is None else details["size"]
        version = next((details[k] for k in ("ETag", "etag", *TIME_KEYS) if details.get(k)), None)
        key = fingerprint([fs.unstrip_protocol(path), size, str(version)])
        self._ranges = CachedRanges(cache, key, size, self._fetch)
        super().__init__(fs, path, block_size=_LINE_BYTES, cache_type="none", size=size)

    def readinto(self, buffer: Any) -> int:
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        self.loc += (count := self._fill(buffer, self.loc))
        return count

    def close(self) -> None:
        if hasattr(self, "_ranges"):
            self._ranges.close()
            self._handle.close()
            super().close()

    def _fetch_range(self, start: int, end: int) -> bytes:
        buffer = io.BytesIO(bytes(max(0, min(end, self.size) - start)))  # It gives bytes uncopied.
        with buffer.getbuffer() as view:
            self._fill(view, start)
        return buffer.getvalue()

    def _fill(self, buffer: Any, start: int) -> int:
        try:
            return self._ranges.fill(memoryview(buffer).cast("B"), start)
        except MachineFailure:
            raise
        except OSError as error:
            self.fs.failure = MachineFailure(
                f"Parts of {self.full_name} cannot be kept in {tempfile.gettempdir()} "
                f"({one_line(error)}). Make room there or set TMPDIR, and repeat the command."
            )
            raise self.fs.failure from error

    def _fetch(self, start: int, stop: int) -> bytes:
        def request() -> bytes:
            try:
                content = self._read(start, stop)
            except FileNotFoundError:
                raise ValueError("it was removed while it was being read") from None
            if len(content) != stop - start:
                raise ConnectionError(f"{len(content)} bytes came where {stop - start} belong")
            return content

        self.fs.fetched_bytes += stop - start
        return self.fs._request(request, self.path)

    def _read(self, start: int, stop: int) -> bytes:
        # The in-memory file system gives every caller one and the same handle.
        is_shared = isinstance(self._handle, io.BytesIO)
        try:
            with _SHARED_POSITIONS if is_shared else contextlib.nullcontext():
                self._handle.seek(start)
                return self._handle.read(stop - start)
        except ValueError as error:
            if "range requests" not in str(error) and "streaming" not in str(error):
                raise
        self._download()
        return self._read(start, stop)

    def _download(self) -> int:
        """Read from a local copy, where a web server gives no ranges or no size. Return its size."""
        copy = tempfile.NamedTemporaryFile()  # noqa: SIM115 (It is closed with this file.)
        self.fs._request(lambda: self.fs.inner.get_file(self.path, copy.name), self.path)
        self._handle.close()
        self._handle = copy
        return copy.seek(0, io.SEEK_END)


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
