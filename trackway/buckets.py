"""Folders in a bucket, or anywhere else that fsspec reaches.

fsspec's `glob`, `rm` and `mv` take a path for a pattern, so a name such as `lr[0.1]` defeats them.
Listing, removing and renaming go through this module and `trackway.files` instead.
"""

import functools
import os
import posixpath
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from trackway.errors import TrackwayError
from trackway.extras import require
from trackway.files import AnyPath, atomic_path, make_folder, remove_file
from trackway.transfers import retried

if TYPE_CHECKING:
    from upath import UPath


class Listing(NamedTuple):
    """What one remote folder holds."""

    files: dict[str, int]  # name -> size
    folders: set[str]


def is_remote(path: object) -> bool:
    return "://" in str(path)


def as_path(path: str | os.PathLike[str] | AnyPath) -> AnyPath:
    if not is_remote(path):
        return Path(path).expanduser()  # type: ignore[arg-type]
    remote = as_upath(path)
    return Path(remote.path) if remote.protocol == "file" else remote


def as_upath(path: str | os.PathLike[str] | AnyPath) -> "UPath":
    upath = require("upath", "train")
    try:
        # TFDS's paths hold `s3://lab` as `/s3/lab`, and only their text says what they mean.
        remote = upath.UPath(path if isinstance(path, upath.UPath) else str(path))
        remote.fs.invalidate_cache()  # Another process may have written there since.
    except (ImportError, ValueError) as error:
        raise TrackwayError(
            f"{path} cannot be opened ({error}). gs:// needs the package gcsfs, and s3:// needs s3fs."
        ) from None
    return remote


def file_version(path: AnyPath) -> list[object]:
    """Changes whenever a file is written, even by a tool that puts its size and its time back."""
    if not isinstance(path, Path):
        return [str(path), path.fs.ukey(path.path)]
    status = path.stat()
    times = status.st_mtime_ns, status.st_ctime_ns
    return [str(path.resolve()), status.st_ino, status.st_size, *times]


def files_under(folder: AnyPath) -> list[str]:
    """The names of all files at any depth, relative to `folder`."""
    if isinstance(folder, Path):
        files = (path for path in folder.rglob("*") if path.is_file())
        return sorted(path.relative_to(folder).as_posix() for path in files)
    # Some tools mark a bucket's folder with an empty object of its name.
    paths = (path for path in folder.fs.find(folder.path) if not path.endswith("/"))
    return sorted({posixpath.relpath(path, folder.path) for path in paths} - {"."})


def list_folder(folder: Any) -> Listing:
    """Empty if there is no such folder. Unlike `is_dir` and `find`, it never takes a failure for that."""
    if not hasattr(folder, "fs"):  # The loader's own paths, which have one listing for all this.
        paths = list(folder.iterdir())
        sizes = {path.name: path.stat().st_size for path in paths if path.is_file()}
        return Listing(sizes, {path.name for path in paths} - sizes.keys())
    folder.fs.invalidate_cache(folder.path)
    try:
        entries = folder.fs.ls(folder.path, detail=True)
    except FileNotFoundError:
        entries = []
    listing = Listing({}, set())
    for entry in entries:
        # Some tools mark a bucket's folder with an empty object of its name.
        if (path := entry["name"].strip("/")) == folder.path.strip("/"):
            continue
        if entry["type"] == "directory":
            listing.folders.add(posixpath.basename(path))
        else:
            listing.files[posixpath.basename(path)] = entry["size"]
    return listing


def sizes_under(folder: AnyPath, skip: str = "") -> dict[str, int]:
    """Of each remote file at any depth, by its relative name. The subfolder `skip` is left out."""
    files, folders = list_folder(folder)
    for name in folders - {skip}:
        files |= {f"{name}/{inner}": size for inner, size in sizes_under(folder / name).items()}
    return files


def fetch(folder: AnyPath, sizes: dict[str, int], to: Path) -> None:
    """Download these files of a remote folder. Each is tried again until it arrives at its size."""

    def request(remote: Any, local: Path, size: int) -> None:
        with atomic_path(local) as partial:
            remote.fs.get_file(remote.path, str(partial))
            if (arrived := partial.stat().st_size) != size:
                raise OSError(f"{arrived} of its {size} bytes arrived")

    for name, size in sizes.items():
        make_folder((to / name).parent)
        retried(functools.partial(request, folder / name, to / name, size), folder / name)


def copy_file(source: AnyPath, target: AnyPath) -> None:
    make_folder(target.parent)
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 8 << 20)


def download(folder: AnyPath, to: Path, skip: str = "") -> None:
    """All but the subfolder `skip`. Failed requests are tried again."""
    if not isinstance(folder, Path):
        fetch(folder, retried(lambda: sizes_under(folder, skip), folder), to)
        return
    for name in files_under(folder):
        if name.split("/")[0] != skip:
            copy_file(folder / name, to / name)


def upload(folder: Path, to: AnyPath, last: str) -> None:
    """Buckets cannot rename a folder, so the file `last` marks one that is whole."""
    for name in sorted(files_under(folder), key=lambda name: name == last):
        copy_file(folder / name, to / name)


def remove(folder: AnyPath, first: str) -> None:
    """The reverse of `upload`."""
    for name in sorted(files_under(folder), key=lambda name: name != first):
        remove_file(folder / name)
    _remove_empty(folder)


def _remove_empty(folder: AnyPath) -> None:
    """For file systems that have real folders. A bucket's are gone with their files."""
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
        return
    for path in sorted(folder.fs.find(folder.path, withdirs=True), reverse=True):
        if folder.fs.isdir(path):
            folder.fs.rmdir(path)
