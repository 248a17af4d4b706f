"""A zarr folder or zip file, whose arrays are opened one at a time."""

import contextlib
import json
import re
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from pipelines.sources import BadSource
from trackway.buckets import copy_file
from trackway.data.storage.records import refuse_lfs_pointer
from trackway.files import AnyPath

ENDS = "meta/episode_ends"
_HEADERS = (".zarray", "zarr.json")


class Store:
    """Zarr's own listing opens every array, so one unknown codec would hide all the others."""

    def __init__(self, path: AnyPath, resources: contextlib.ExitStack) -> None:
        import zarr  # Slow to import, and detecting another format does not need it.

        self._folder: Any = path
        self._store: Any = str(path)
        self._prefix = ""
        if path.is_dir():
            if not isinstance(path, Path):  # By its address, Zarr would start a client of its own.
                fs = AsyncFileSystemWrapper(path.fs, asynchronous=True)
                self._store = zarr.storage.FsspecStore(fs, read_only=True, path=path.path)
            return
        refuse_lfs_pointer(path)
        if not isinstance(path, Path):  # Zarr opens a zip file by its local name alone.
            local = Path(resources.enter_context(tempfile.TemporaryDirectory()), "copy.zip")
            copy_file(path, local)
            path = local
        archive = resources.enter_context(zipfile.ZipFile(path))
        # `zip -r` puts the store's own folder above everything.
        endings = tuple(f"{ENDS}/{header}" for header in _HEADERS)
        prefixes = {
            name.rpartition(ENDS)[0] for name in archive.namelist() if name.endswith(endings)
        }
        if len(prefixes) != 1:
            raise BadSource(
                f"It holds {len(prefixes)} replay buffers with {ENDS}, and one belongs. Unpack it"
            )
        self._prefix = prefixes.pop()
        self._folder = zipfile.Path(archive, self._prefix)
        self._store = resources.enter_context(zarr.storage.ZipStore(path))

    def nodes(self, path: str = "") -> Iterator[tuple[str, bool]]:
        """Each group and array from `path` down, with whether it is an array."""
        folder = self._folder / path if path else self._folder
        is_v2_array = (folder / ".zarray").exists()
        if is_v2_array or self._json(path, "zarr.json").get("node_type") == "array":
            yield path, True
            return
        yield path, False
        children = list(folder.iterdir())
        if path.startswith("data/") and any(
            re.fullmatch(r"\d+(\.\d+)*", c.name) and c.is_file() for c in children
        ):
            raise BadSource("It has chunks, and its .zarray is missing. Copy the store again", path)
        for name in sorted(child.name for child in children if child.is_dir()):
            if not name.startswith("."):
                yield from self.nodes(f"{path}/{name}".lstrip("/"))

    def attributes(self, path: str) -> dict[str, Any]:
        return self._json(path, ".zattrs") or self._json(path, "zarr.json").get("attributes", {})

    def open(self, path: str) -> "Array":
        import zarr

        header = json.dumps([self._json(path, name) for name in _HEADERS])
        if '"imagecodecs_' in header:
            from imagecodecs.numcodecs import register_codecs

            register_codecs(verbose=False)
        try:
            if '"id": "pickle"' in header:
                raise ValueError("pickles are never loaded")
            array = zarr.open_array(self._store, path=self._prefix + path, mode="r")
        except (KeyError, TypeError, ValueError) as error:
            raise BadSource(
                f"It cannot be opened ({error}). Exclude it, or save it again with Blosc", path
            ) from error
        return Array(array, self._folder / path)

    def _json(self, path: str, name: str) -> dict[str, Any]:
        file = self._folder / f"{path}/{name}".lstrip("/")
        if not file.exists():
            return {}
        try:
            return dict(json.loads(file.read_bytes()))
        except ValueError as error:
            refuse_lfs_pointer(file)
            raise BadSource(f"{path}/{name} is not valid JSON ({error}). Copy it again") from error


class Array:
    """Names the cause where a chunk is only a pointer to its data."""

    def __init__(self, array: Any, folder: Any) -> None:
        self._array, self._folder = array, folder
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks

    def __getitem__(self, rows: Any) -> np.ndarray:
        try:
            return np.asarray(self._array[rows])
        except (RuntimeError, ValueError):
            for file in self._folder.rglob("*"):
                if file.is_file():
                    refuse_lfs_pointer(file)
            raise

    def absence(self) -> str | None:
        """Zarr omits chunks that are all zeros, so an absent one need not be a fault."""
        array = self._array
        if not (absent := array.nchunks - array.nchunks_initialized):
            return None
        return (
            f"lacks {absent} of its {array.nchunks} chunks, which read as "
            f"{array.fill_value}. If that is not their value, copy the store again."
        )


class Unopened:
    """Stands for an array that was excluded, or whose fault matters only if it is chosen."""

    def __init__(self, rows: int, fault: BadSource) -> None:
        self.shape, self.dtype, self._fault = (rows,), np.dtype(bool), fault

    def __getitem__(self, rows: Any) -> np.ndarray:
        raise self._fault
