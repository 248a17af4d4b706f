"""Where a dataset's bytes come from: mapped files, anything that fsspec reaches, or a cache of either."""

import collections
import contextlib
import io
import mmap
import resource
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trackway import buckets
from trackway.files import AnyPath

Offsets = Sequence[int] | np.ndarray


class ShardStore(Protocol):
    """The bytes of one dataset's shards, which are named by their file names.

    The loader calls it once for each column of a batch, and from several threads.
    docs/extending.md has a whole one.
    """

    def read(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> list[np.ndarray]:
        """N byte ranges, each as uint8. One that passes its shard's end is cut short there."""

    def prefetch(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> None:
        """A hint that these ranges will be read soon. A store may ignore it."""

    def mapped(self, shards: Sequence[str]) -> list[np.ndarray] | None:
        """Whole shards as uint8 arrays that stay valid, or None if they are not in local memory."""


OpenStore = Callable[[AnyPath], ShardStore]


def default_store(folder: AnyPath) -> ShardStore:
    return MmapStore(folder) if isinstance(folder, Path) else FsspecStore(folder)


class MmapStore:
    """Shards on a local disk, mapped into memory, so that the page cache is the only cache.

    Args:
        folder: The dataset's folder.
    """

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)
        self._maps: dict[str, mmap.mmap] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()

    def read(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> list[np.ndarray]:
        ranges = zip(self.mapped(shards), starts, stops, strict=True)
        return [shard[start:stop] for shard, start, stop in ranges]

    def prefetch(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> None:
        for name, shard, start, stop in zip(
            shards, self.mapped(shards), starts, stops, strict=True
        ):
            page = int(start - start % mmap.PAGESIZE)
            if page < len(shard):
                self._maps[name].madvise(mmap.MADV_WILLNEED, page, int(stop) - page)

    def mapped(self, shards: Sequence[str]) -> list[np.ndarray]:
        if not self._arrays.keys() >= set(shards):
            with self._lock:
                missing = set(shards) - self._arrays.keys()
                _allow_open_files(len(missing))
                for name in missing:
                    self._arrays[name] = self._map(name)
        return [self._arrays[name] for name in shards]

    def _map(self, name: str) -> np.ndarray:
        with (self._folder / name).open("rb") as file:
            if file.seek(0, 2) == 0:
                return np.empty(0, np.uint8)
            self._maps[name] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._maps[name], np.uint8)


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


class ShardFile(io.RawIOBase):
    """One shard of a store as a file, for reading it from end to end."""

    def __init__(self, store: ShardStore, name: str, size: int) -> None:
        self._store, self._name, self._size, self._position = store, name, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if start >= stop:
            return 0
        (piece,) = self._store.read([self._name], [start], [stop])
        if stop < self._size:
            self._store.prefetch([self._name], [stop], [min(stop + len(buffer), self._size)])
        buffer[: len(piece)] = piece.data
        self._position += len(piece)
        return len(piece)


def _allow_open_files(count: int) -> None:
    """Each mapping holds a file descriptor, and large datasets have thousands of shards."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 1 << 16:
        with contextlib.suppress(ValueError, OSError):
            limit = soft + count
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (limit if hard < 0 else min(limit, hard), hard)
            )
