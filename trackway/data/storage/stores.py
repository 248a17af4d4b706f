"""Where a dataset's bytes come from: mapped files, a bucket, what fsspec reaches, or a cache."""

import collections
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from trackway import buckets
from trackway.data.storage.bucket import BucketPath, BucketStore, is_bucket
from trackway.data.storage.mapping import can_map, map_file
from trackway.files import AnyPath

Offsets = Sequence[int] | np.ndarray


class ShardStore(Protocol):
    """The bytes of one dataset's shards, which are named by their file names.

    The loader calls it with many ranges at a time, and from several threads.
    docs/extending.md has a whole one.
    """

    def read(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> list[np.ndarray]:
        """N byte ranges, each as uint8. One that passes its shard's end is cut short there."""

    def prefetch(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> None:
        """A hint that these ranges will be read soon. A store may ignore it."""

    def mapped(self, shards: Sequence[str]) -> list[np.ndarray] | None:
        """Whole shards as uint8 arrays that stay valid, or None if they are not in local memory."""


OpenStore = Callable[[AnyPath], ShardStore]


def locate_folder(path: str | os.PathLike[str]) -> AnyPath:
    """A dataset's folder, to read from. S3 and GCS need no fsspec for that."""
    return cast(AnyPath, BucketPath(path)) if is_bucket(path) else buckets.as_path(path)


def default_store(folder: AnyPath) -> ShardStore:
    if isinstance(folder, BucketPath):
        return BucketStore(folder)
    return MmapStore(folder) if isinstance(folder, Path) else FsspecStore(folder)


class MmapStore:
    """Shards on a local disk, mapped into memory, so that the page cache is the only cache.

    No file stays open. Shards past the number that a process may map are read the plain way.

    Args:
        folder: The dataset's folder.
    """

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)
        self._arrays: dict[str, np.ndarray] = {}

    def read(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> list[np.ndarray]:
        pieces = []
        for name, start, stop in zip(shards, starts, stops, strict=True):
            with (self._folder / name).open("rb", buffering=0) as file:
                pieces.append(np.frombuffer(os.pread(file.fileno(), stop - start, start), np.uint8))
        return pieces

    def prefetch(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> None:
        if hasattr(os, "posix_fadvise"):
            for name, start, stop in zip(shards, starts, stops, strict=True):
                with (self._folder / name).open("rb", buffering=0) as file:
                    os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_WILLNEED)

    def mapped(self, shards: Sequence[str]) -> list[np.ndarray] | None:
        missing = set(shards) - self._arrays.keys()
        if not can_map(len(missing)):
            return None
        for name in missing:
            self._arrays.setdefault(name, map_file(self._folder / name))
        return [self._arrays[name] for name in shards]


class FsspecStore:
    """Shards at any address that fsspec opens, read with one ranged request for each range.

    Args:
        url: The dataset's folder, such as `s3://lab/arm`.
    """

    def __init__(self, url: str | AnyPath) -> None:
        self._folder: Any = buckets.as_upath(url)

    def read(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> list[np.ndarray]:
        paths = {name: (self._folder / name).path for name in set(shards)}
        pieces = self._folder.fs.cat_ranges(
            [paths[name] for name in shards], list(map(int, starts)), list(map(int, stops))
        )
        for piece in pieces:
            if isinstance(piece, Exception):  # fsspec returns failures among the results.
                raise piece
        return [np.frombuffer(piece, np.uint8) for piece in pieces]

    def prefetch(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> None:
        """It has nowhere to keep them. `CachedStore` does."""

    def mapped(self, shards: Sequence[str]) -> None:
        return None


class CachedStore:
    """Keeps the blocks that another store last gave in memory.

    Args:
        store: The store to read from.
        max_bytes: The most that is kept. The blocks least recently used go first.
        block_bytes: Ranges are widened to whole blocks of this size.
    """

    def __init__(self, store: ShardStore, max_bytes: int, block_bytes: int = 64 << 10) -> None:
        self._store, self._max_bytes, self._block_bytes = store, max_bytes, block_bytes
        self._blocks: collections.OrderedDict[tuple[str, int], np.ndarray]
        self._blocks = collections.OrderedDict()
        self._lock = threading.Lock()
        self.held_bytes = 0

    def read(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> list[np.ndarray]:
        ranges = list(zip(shards, map(int, starts), map(int, stops), strict=True))
        blocks = self._fetch({key for span in ranges for key in self._keys(*span)})
        pieces = []
        for shard, start, stop in ranges:
            parts = [
                blocks[shard, first][max(start - first, 0) : stop - first]
                for _, first in self._keys(shard, start, stop)
            ]
            pieces.append(np.concatenate([np.empty(0, np.uint8), *parts]))
        return pieces

    def prefetch(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> None:
        """Fetch them now, if they fit, so that later and smaller reads make no request."""
        ranges = zip(shards, map(int, starts), map(int, stops), strict=True)
        keys = {key for span in ranges for key in self._keys(*span)}
        if len(keys) * self._block_bytes <= self._max_bytes:
            self._fetch(keys)

    def mapped(self, shards: Sequence[str]) -> None:
        return None

    def _keys(self, shard: str, start: int, stop: int) -> Iterator[tuple[str, int]]:
        firsts = range(start - start % self._block_bytes, stop, self._block_bytes)
        return ((shard, first) for first in firsts)

    def _fetch(self, keys: set[tuple[str, int]]) -> dict[tuple[str, int], np.ndarray]:
        with self._lock:
            blocks = {key: self._blocks[key] for key in keys if key in self._blocks}
        if missing := sorted(keys - blocks.keys()):
            shards, firsts = zip(*missing, strict=True)
            pieces = self._store.read(shards, firsts, np.add(firsts, self._block_bytes))
            blocks |= zip(missing, pieces, strict=True)
        with self._lock:
            for key, block in blocks.items():
                self.held_bytes += 0 if key in self._blocks else len(block)
                self._blocks[key] = block
                self._blocks.move_to_end(key)
            while self.held_bytes > self._max_bytes:
                self.held_bytes -= len(self._blocks.popitem(last=False)[1])
        return blocks
