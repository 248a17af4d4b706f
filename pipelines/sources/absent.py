"""Files that only stand in for their data: Git LFS pointers, and links to nothing."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from trackway.data.storage.records import refuse_lfs_pointer
from trackway.errors import TrackwayError
from trackway.files import AnyPath

_POINTER_BYTES = 1024  # Git LFS's own limit
_FILES_OPENED = 200


def absent_data(source: AnyPath) -> str | None:
    """What stands in for a source, or for a file in it. Ask only once reading it has failed."""
    with contextlib.suppress(OSError):
        for path in itertools.islice(_small_files(source), _FILES_OPENED):
            if isinstance(path, Path) and path.is_symlink() and not os.path.exists(path):
                return (
                    f"{path} is a link to {os.readlink(path)}, which does not exist. "
                    "Restore that, or remove the link."
                )
            try:
                refuse_lfs_pointer(path)
            except TrackwayError as pointer:
                return str(pointer)
    return None


def _small_files(source: AnyPath) -> Iterator[AnyPath]:
    if not source.is_dir():
        yield source
    elif isinstance(source, Path):
        for parent, folders, names in os.walk(source):
            folders[:] = sorted(name for name in folders if name != ".git")
            for path in (Path(parent, name) for name in sorted(names)):
                if not os.path.exists(path) or path.stat().st_size < _POINTER_BYTES:
                    yield path
    else:
        for name, info in source.fs.find(source.path, detail=True).items():
            if info["size"] < _POINTER_BYTES:
                yield source / os.path.relpath(name, source.path)
