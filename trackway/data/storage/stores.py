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
    """The protocol for a source of one dataset's bytes.

    Any object with these three methods is a store. Give `trackway.load` a function that makes one,
    as `open_store`. The loader asks for many ranges at a time, and from several threads.

    Examples:
        >>> import numpy as np, trackway
        >>> class InMemory:
        ...     def __init__(self, folder):
        ...         paths = [path for path in folder.iterdir() if ".tfrecord" in path.name]
        ...         self.shards = {p.name: np.frombuffer(p.read_bytes(), np.uint8) for p in paths}
        ...
        ...     def read(self, shards, starts, stops):
        ...         return [self.shards[name][a:b] for name, a, b in zip(shards, starts, stops)]
        ...
        ...     def prefetch(self, shards, starts, stops):
        ...         pass
        ...
        ...     def mapped(self, shards):
        ...         return [self.shards[name] for name in shards]
        >>> config = {"datasets": {"demos": {"path": "data/demos"}}}
        >>> trackway.load(config, open_store=InMemory).batch(0)["action"].shape
        (256, 1, 2)
    """

    def read(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> list[np.ndarray]:
        """Read N ranges of bytes.

        Args:
            shards: The file name of each range's shard.
            starts: The offset of each range's first byte.
            stops: The offset just past each range's last byte.

        Returns:
            N uint8 arrays. A range that passes the end of its shard is cut short there.
        """

    def prefetch(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> None:
        """Take a hint that these ranges will be read soon. A store may ignore it.

        Args:
            shards: As for `read`.
            starts: As for `read`.
            stops: As for `read`.
        """

    def mapped(self, shards: Sequence[str]) -> list[np.ndarray] | None:
        """Give whole shards, if they are in local memory.

        Args:
            shards: Their file names.

        Returns:
            A uint8 array for each, which must stay valid. Or None, and the loader then calls
            `read`.
        """


OpenStore = Callable[[AnyPath], ShardStore]


def locate_folder(path: str | os.PathLike[str]) -> AnyPath:
    """A dataset's folder, to read from. S3 and GCS need no fsspec for that."""
    return cast(AnyPath, BucketPath(path)) if is_bucket(path) else buckets.as_path(path)


def default_store(folder: AnyPath) -> ShardStore:
    if isinstance(folder, BucketPath):
        return BucketStore(folder)
    return MmapStore(folder) if isinstance(folder, Path) else FsspecStore(folder)


class MmapStore:
    """The `ShardStore` for a local disk, and the default there.

    It maps shards into memory, so the page cache is the only cache. No file stays open. Shards
    beyond the number that a process may map are read the plain way.

    Args:
        folder: The dataset's folder.

    Examples:
        >>> import os, trackway
        >>> shard = min(name for name in os.listdir("data/demos") if ".tfrecord" in name)
        >>> store = trackway.MmapStore("data/demos")
        >>> store.prefetch([shard], [0], [8])
        >>> store.read([shard], [0], [8])[0].shape
        (8,)
        >>> store.mapped([shard])[0].size == os.path.getsize(f"data/demos/{shard}")
        True
    """

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)
        self._arrays: dict[str, np.ndarray] = {}

    def read(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> list[np.ndarray]:
        """As `ShardStore.read`."""
        pieces = []
        for name, start, stop in zip(shards, starts, stops, strict=True):
            with (self._folder / name).open("rb", buffering=0) as file:
                pieces.append(np.frombuffer(os.pread(file.fileno(), stop - start, start), np.uint8))
        return pieces

    def prefetch(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> None:
        """As `ShardStore.prefetch`. It asks the kernel to read the ranges into the page cache."""
        if hasattr(os, "posix_fadvise"):
            for name, start, stop in zip(shards, starts, stops, strict=True):
                with (self._folder / name).open("rb", buffering=0) as file:
                    os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_WILLNEED)

    def mapped(self, shards: Sequence[str]) -> list[np.ndarray] | None:
        """As `ShardStore.mapped`. It gives None if the process may map no more files."""
        missing = set(shards) - self._arrays.keys()
        if not can_map(len(missing)):
            return None
        for name in missing:
            self._arrays.setdefault(name, map_file(self._folder / name))
        return [self._arrays[name] for name in shards]


class FsspecStore:
    """The `ShardStore` for any address that fsspec opens. Each range takes one request.

    It is the default for remote addresses other than S3 and GCS.

    Args:
        url: The dataset's folder, such as `s3://lab/demos`.

    Examples:
        >>> import trackway
        >>> store = trackway.FsspecStore("s3://lab/demos")
        >>> store.prefetch(["features.json"], [0], [1])
        >>> store.read(["features.json"], [0], [1])[0].tobytes(), store.mapped(["features.json"])
        (b'{', None)
    """

    def __init__(self, url: str | AnyPath) -> None:
        self._folder: Any = buckets.as_upath(url)

    def read(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> list[np.ndarray]:
        """As `ShardStore.read`."""
        paths = {name: (self._folder / name).path for name in set(shards)}
        pieces = self._folder.fs.cat_ranges(
            [paths[name] for name in shards], list(map(int, starts)), list(map(int, stops))
        )
        for piece in pieces:
            if isinstance(piece, Exception):  # fsspec returns failures among the results.
                raise piece
        return [np.frombuffer(piece, np.uint8) for piece in pieces]

    def prefetch(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> None:
        """As `ShardStore.prefetch`. It does nothing. A `CachedStore` around it can keep ranges."""

    def mapped(self, shards: Sequence[str]) -> None:
        """As `ShardStore.mapped`. It always gives None."""


class CachedStore:
    """A `ShardStore` that keeps in memory the blocks that another store last gave.

    Args:
        store: The store to read from.
        max_bytes: The most bytes to keep. The blocks that were least recently used go first.
        block_bytes: Ranges are widened to whole blocks of this size.

    Attributes:
        held_bytes: How many bytes it keeps now.

    Examples:
        >>> import trackway
        >>> remote = trackway.BucketStore("s3://lab/demos")
        >>> store = trackway.CachedStore(remote, max_bytes=1 << 20, block_bytes=256)
        >>> store.prefetch(["features.json"], [0], [1])
        >>> store.held_bytes
        256
        >>> store.read(["features.json"], [0], [1])[0].tobytes(), store.mapped(["features.json"])
        (b'{', None)
    """

    def __init__(self, store: ShardStore, max_bytes: int, block_bytes: int = 64 << 10) -> None:
        self._store, self._max_bytes, self._block_bytes = store, max_bytes, block_bytes
        self._blocks: collections.OrderedDict[tuple[str, int], np.ndarray]
        self._blocks = collections.OrderedDict()
        self._lock = threading.Lock()
        self.held_bytes = 0

    def read(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> list[np.ndarray]:
        """As `ShardStore.read`. It fetches only the blocks that it lacks."""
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
        """As `ShardStore.prefetch`. It fetches the ranges now, if they fit in `max_bytes`."""
        ranges = zip(shards, map(int, starts), map(int, stops), strict=True)
        keys = {key for span in ranges for key in self._keys(*span)}
        if len(keys) * self._block_bytes <= self._max_bytes:
            self._fetch(keys)

    def mapped(self, shards: Sequence[str]) -> None:
        """As `ShardStore.mapped`. It always gives None."""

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
