"""Looks at OUT, on a disk or in a store. A request that fails is never taken for a missing file."""

import contextlib
import functools
import os
import posixpath
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from upath._stat import UPathStatResult

from pipelines.sources.remote import SourceFileSystem
from trackway import transfers
from trackway.files import AnyPath, fingerprint, remove_file
from trackway.threads import shared_pool

_REQUESTS_AT_ONCE = 16


class Stamp(NamedTuple):
    """A file's bytes, and the time of its last change in nanoseconds."""

    size: int
    modified: int


class Snapshot:
    """A folder's files at one moment, with those of one folder in it. A bucket takes one listing.

    Attributes:
        files: By their paths below the folder.
        folders: The names of the folders in it.
        is_file: Whether it is a file, and no folder.
    """

    def __init__(self, folder: AnyPath, inner: str = "", is_deep: bool = False) -> None:
        """With `is_deep`, it has the files at every depth."""
        self.files: dict[str, Stamp] = {}
        self.folders: set[str] = set()
        self.is_file = False
        entries = _local(folder, inner, is_deep) if isinstance(folder, Path) else _remote(folder)
        for name, stamp in entries:
            first, _, rest = name.partition("/")
            if name == ".":
                self.is_file = True
            elif rest or stamp is None:
                self.folders.add(first)
            if stamp and name != "." and (is_deep or posixpath.dirname(name) in ("", inner)):
                self.files[name] = stamp

    def names_in(self, inner: str = "") -> list[str]:
        """Of the files in the folder itself, or in its `inner` one."""
        return sorted(name for at, name in map(posixpath.split, self.files) if at == inner)


def _local(folder: Path, inner: str, is_deep: bool) -> Iterator[tuple[str, Stamp | None]]:
    if folder.is_file():
        yield ".", None
    below = (str(path.relative_to(folder)) for path in folder.glob("*/**/")) if is_deep else ()
    for prefix in {"", inner, *below}:
        for entry in os.scandir(folder / prefix) if (folder / prefix).is_dir() else ():
            with contextlib.suppress(FileNotFoundError):  # A worker has just renamed it.
                status = entry.stat()
                stamp = None if entry.is_dir() else Stamp(status.st_size, status.st_mtime_ns)
                yield posixpath.join(prefix, entry.name), stamp


def _remote(folder: AnyPath) -> Iterator[tuple[str, Stamp | None]]:
    assert not isinstance(folder, Path)
    folder.fs.invalidate_cache()  # Other machines write here.
    for path, info in SourceFileSystem(folder.fs).find(folder.path, detail=True).items():
        # Some tools mark a bucket's folder with an empty object of its name.
        if not path.endswith("/") and info.get("type") != "directory":
            stamp = Stamp(info["size"], UPathStatResult.from_info(info).st_mtime_ns)
            yield posixpath.relpath(path, folder.path), stamp


def seconds_between_looks(out: AnyPath, tasks: int) -> float:
    """For watching a job. Each look lists every receipt, so a long job looks less often."""
    return (0.25 if isinstance(out, Path) else 10) + tasks / 1000


def read_if_present(path: AnyPath) -> bytes | None:
    """A whole file, in one request."""
    try:
        return path.read_bytes() if isinstance(path, Path) else transfers.get(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_present(path: AnyPath) -> bool:
    """For a small file that seldom exists. A bucket's client would look twice for one that does not."""
    return path.exists() if isinstance(path, Path) else read_if_present(path) is not None


def remove_all(paths: Sequence[AnyPath]) -> None:
    """Remove those of these files that exist."""

    def remove(path: AnyPath) -> None:
        if isinstance(path, Path):
            remove_file(path)
        else:
            transfers.retried(functools.partial(remove_file, path), path)

    list(shared_pool("output", _REQUESTS_AT_ONCE).map(remove, paths))


def remove_if_empty(folder: AnyPath) -> None:
    """An object store's folders are gone with their files."""
    with contextlib.suppress(OSError):
        if isinstance(folder, Path):
            folder.rmdir()
        elif not transfers.is_object_store(folder.fs):
            folder.fs.rmdir(folder.path)


class LocalCopies:
    """Remote files that are read several times, each fetched once into a temporary folder."""

    @functools.cached_property
    def _folder(self) -> tempfile.TemporaryDirectory:
        return tempfile.TemporaryDirectory(prefix="trackway-receipts-")

    def fetch(self, paths: Iterable[AnyPath]) -> None:
        """Get many at once. One that is missing shows when it is asked for."""
        remote = [p for p in paths if not isinstance(p, Path) and not self._place(p).exists()]
        list(shared_pool("output", _REQUESTS_AT_ONCE).map(self.of, remote))

    def of(self, path: AnyPath) -> Path:
        """Where a file can be read locally. Nothing is there if the store has no such file."""
        if isinstance(path, Path):
            return path
        copy = self._place(path)
        if not copy.exists() and (content := read_if_present(path)) is not None:
            copy.write_bytes(content)
        return copy

    def forget(self, path: AnyPath) -> None:
        """Call it when the file changes."""
        if not isinstance(path, Path) and "_folder" in vars(self):
            self._place(path).unlink(missing_ok=True)

    def _place(self, path: AnyPath) -> Path:
        return Path(self._folder.name, fingerprint(str(path)))
