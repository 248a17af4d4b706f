"""Folders in a bucket, or anywhere else that fsspec reaches."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from trackway.errors import TrackwayError
from trackway.extras import require
from trackway.files import AnyPath


def is_remote(path: object) -> bool:
    return "://" in str(path)


def as_path(path: str | os.PathLike[str] | AnyPath) -> AnyPath:
    if not is_remote(path):
        return Path(path).expanduser()
    upath = require("upath", "train")
    try:
        remote = upath.UPath(path)
        remote.fs.invalidate_cache()  # Another process may have written there since.
    except (ImportError, ValueError) as error:
        raise TrackwayError(
            f"{path} cannot be opened ({error}). gs:// needs the package gcsfs, and s3:// needs s3fs."
        ) from None
    return Path(remote.path) if remote.protocol == "file" else remote


def copy_file(source: AnyPath, target: AnyPath) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 8 << 20)


def download(folder: AnyPath, to: Path, skip: str = "") -> None:
    for name in _files(folder):
        if name.split("/")[0] != skip:
            copy_file(folder / name, to / name)


def upload(folder: Path, to: AnyPath, last: str) -> None:
    """Buckets cannot rename a folder, so the file `last` marks one that is whole."""
    for name in sorted(_files(folder), key=lambda name: name == last):
        copy_file(folder / name, to / name)


def remove(folder: AnyPath, first: str) -> None:
    """The reverse of `upload`."""
    (folder / first).unlink(missing_ok=True)
    if folder.exists():
        folder.fs.rm(folder.path, recursive=True)


def _files(folder: AnyPath) -> Iterator[str]:
    for child in folder.iterdir():
        if child.is_dir():
            yield from (f"{child.name}/{name}" for name in _files(child))
        else:
            yield child.name
