"""The files under a source, listed once, on a disk or in a bucket."""

import bisect
import errno
import fnmatch
import functools
import os
import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from upath import UPath

from pipelines.sources.reader import Reader, natural_order
from pipelines.sources.remote import TIME_KEYS, as_source
from trackway import buckets
from trackway.data.storage.schema import DATASET_VERSION
from trackway.errors import TrackwayError
from trackway.files import AnyPath, fingerprint

_PLAN = "receipts/plan.json"


def absolute(location: Any) -> AnyPath:
    """A path that means the same to a worker in another folder."""
    path = buckets.as_path(location)
    return Path(os.path.abspath(path)) if isinstance(path, Path) else path


def is_hidden(name: str) -> bool:
    """Whether it is a dot file, such as macOS's `._name` shadows, or lies in a dot folder."""
    return "/." in f"/{name}"


class Listing:
    """Names are relative to `root`, so they do not change when the source is moved."""

    def __init__(self, source: AnyPath, leave_out: AnyPath | None = None) -> None:
        source = as_source(source)
        if not source.exists():
            raise TrackwayError(f"{source} does not exist. Give the path of a raw file or folder.")
        self.source = source
        self._is_folder = source.is_dir()
        self.unreachable: dict[str, str] = {}  # name -> why it is not followed
        self._files = _stamps(source, self.unreachable) if self._is_folder else {}
        if leave_out is not None and str(leave_out).startswith(f"{source}/"):
            prefix = str(leave_out).removeprefix(f"{source}/") + "/"
            self._files = {k: v for k, v in self._files.items() if not k.startswith(prefix)}
        # An earlier conversion's output is no raw data, unless nothing else is there.
        names = sorted(self._files)
        outputs = (n.removesuffix(_PLAN) for n in names if n.endswith(f"/{_PLAN}"))
        converted = {name for prefix in outputs for name in _starting_with(prefix, names)}
        self._files = {k: v for k, v in self._files.items() if k not in converted} or self._files
        self.root = source if self._is_folder else source.parent

    def locate(self, name: str) -> AnyPath:
        return self.root if name == "." else self.root / name

    @functools.cached_property
    def names(self) -> list[str]:
        """Of every file under the source, sorted."""
        return sorted(self._files)

    def files_of(self, name: str) -> list[str]:
        """The files of one source: itself, or those under it."""
        if name in self._files or not self._is_folder:
            return [name]
        return _starting_with("" if name == "." else f"{name}/", self.names)

    def size_of(self, name: str) -> int:
        """The bytes of one source's files."""
        stamps = (self._files.get(n) or _stamp(_info(self.locate(n))) for n in self.files_of(name))
        return sum(int(size) for stamp in stamps if (size := stamp.split()[0]).isdigit())

    def sources(self, reader: type[Reader]) -> dict[str, str]:
        """The files or folders that `reader` takes, in order, each with a stamp of its state."""
        if not self._is_folder:
            if not self._matches(self.source.name, reader):
                return {}
            paths = [self.source, *(p for p in reader.companions(self.source) if p.exists())]
            return {path.name: _stamp(_info(path)) for path in paths}
        folders = {
            posixpath.normpath(name.removesuffix(marker))
            for name in self._files
            for marker in reader.markers
            if f"/{name}".endswith(f"/{marker}")
        }
        folders -= {
            posixpath.normpath(f"{folder}/{name}")
            for folder in folders
            for name in reader.field_folders
        }
        # The version folder in a converted dataset holds the same episodes again.
        folders -= {posixpath.normpath(f"{folder}/{DATASET_VERSION}") for folder in folders}
        stamps = {name: stamp for name, stamp in self._files.items() if self._matches(name, reader)}
        for folder in folders:
            prefix = "" if folder == "." else f"{folder}/"
            inside = {n.removeprefix(prefix): self._files[n] for n in self.files_of(folder)}
            stamps[folder] = fingerprint(inside)
        visible = [name for name in stamps if name == "." or not is_hidden(name)]
        return {name: stamps[name] for name in sorted(visible, key=natural_order)}

    def versions(self, names: Iterable[str]) -> dict[str, str]:
        """What tells a local source from another file of the same size and time."""
        if not isinstance(self.root, Path):
            return {}  # A bucket's times cannot be put back.

        def version(path: Any) -> str:
            files = sorted(path.rglob("*")) if path.is_dir() else [path]
            statuses = (file.stat() for file in files if file.is_file())
            return fingerprint([(status.st_ino, status.st_ctime_ns) for status in statuses])

        return {name: version(self.locate(name)) for name in names}

    @staticmethod
    def _matches(name: str, reader: type[Reader]) -> bool:
        base = posixpath.basename(name).lower()
        return any(fnmatch.fnmatchcase(base, pattern.lower()) for pattern in reader.patterns)


def _starting_with(prefix: str, names: list[str]) -> list[str]:
    """`names` is sorted, so they lie together, and no other name need be looked at."""
    first = bisect.bisect_left(names, prefix)
    return names[first : bisect.bisect(names, prefix, first, key=lambda name: name[: len(prefix)])]


def _stamps(folder: AnyPath, unreachable: dict[str, str]) -> dict[str, str]:
    if isinstance(folder, Path):  # fsspec does not follow links to folders.
        return _local_stamps(folder, unreachable)
    files = folder.fs.find(folder.path, detail=True)
    return {posixpath.relpath(name, folder.path): _stamp(info) for name, info in files.items()}


def _local_stamps(folder: Path, unreachable: dict[str, str]) -> dict[str, str]:
    def note(path: Any, why: str) -> None:
        unreachable[os.path.relpath(path, folder)] = why

    def is_loop(path: Path) -> bool:
        """Whether it is a link to a folder that holds it, by any of the links on the way."""
        if not path.is_symlink():
            return False
        target, depth = path.resolve(), len(path.parts) - len(folder.parts)
        return any(parent.resolve().is_relative_to(target) for parent in path.parents[:depth])

    stamps = {}
    walk = os.walk(folder, onerror=lambda e: note(e.filename, "cannot be listed"), followlinks=True)
    for parent, folders, names in walk:
        for name in [name for name in folders if is_loop(Path(parent, name))]:
            note(Path(parent, name), "links to a folder that holds it")
            folders.remove(name)
        for path in (Path(parent, name) for name in names):
            try:
                status = path.stat()
                stamp = _stamp({"size": status.st_size, "mtime": status.st_mtime})
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ELOOP):
                    raise
                stamp = "broken link"
                note(path, "is a link to nothing")
            stamps[str(path.relative_to(folder))] = stamp
    return stamps


def _info(path: AnyPath) -> dict[str, Any]:
    located = UPath(path) if isinstance(path, Path) else path
    return located.fs.info(located.path)


def _stamp(info: dict[str, Any]) -> str:
    return f"{info['size']} {next((info[key] for key in TIME_KEYS if key in info), '')}"
