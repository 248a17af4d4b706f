"""The byte ranges of remote files that have been fetched, kept in a temporary folder.

The launcher and the workers on its machine share one folder, with no lock. A range is a file named
`<start>-<stop>`, which appears whole, and each process removes the oldest of those that it wrote.
"""

import collections
import contextlib
import errno
import functools
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trackway.files import PARTIAL_SUFFIX, atomic_path
from trackway.machine import usable_cores

_LEAST_BYTES = 32 << 10  # HDF5 scatters small headers between its arrays.
_REGION_BYTES = 8 << 20  # No request crosses a multiple of this, and each region has a folder.
_READ_AHEAD = 0.4  # of what has been read just before
_MOST_WORKER_BYTES = 1 << 30


class Range(NamedTuple):
    """Bytes `start` to `stop` of a remote file, and an open local file that holds just those."""

    start: int
    stop: int
    file: io.FileIO


class RangeCache:
    """One process's part in the folder."""

    def __init__(self, folder: str, room: int) -> None:
        """It keeps the last `room` bytes that it has added."""
        self.folder, self._room = folder, room
        self._written: collections.deque[tuple[Path, int]] = collections.deque()
        self._held, self._lock = 0, threading.Lock()

    def find(self, key: str, position: int) -> Range | tuple[int, int]:
        """The range that holds a position, or else the gap in its region that it lies in."""
        first = position - position % _REGION_BYTES
        last, region = first + _REGION_BYTES, self._region(key, position)
        with contextlib.suppress(FileNotFoundError):  # Another process may remove it meanwhile.
            for name in os.listdir(region):
                if name.endswith(PARTIAL_SUFFIX):
                    continue
                start, stop = map(int, name.split("-"))
                if start <= position < stop:
                    return Range(start, stop, (region / name).open("rb", buffering=0))
                first = max(first, stop) if stop <= position else first
                last = min(last, start) if start > position else last
        return first, last

    def add(self, key: str, start: int, content: bytes) -> Range:
        """Keep a range, which must lie in one region."""
        path = self._region(key, start) / f"{start}-{start + len(content)}"
        while True:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_path(path) as partial:
                    partial.write_bytes(content)
                    file = partial.open("rb", buffering=0)
                break
            except (FileNotFoundError, FileExistsError):  # Another process removed the region.
                continue
        with self._lock:
            self._written.append((path, len(content)))
            self._held += len(content)
            while self._held > self._room:
                oldest, size = self._written.popleft()
                self._held -= size
                with contextlib.suppress(OSError):
                    oldest.unlink()
                    oldest.parent.rmdir()
        return Range(start, start + len(content), file)

    def clear(self) -> None:
        """Remove every range, whichever process wrote it."""
        with self._lock:
            self._written.clear()
            self._held = 0
            for region in Path(self.folder).glob("*"):
                shutil.rmtree(region, ignore_errors=True)

    def _region(self, key: str, position: int) -> Path:
        return Path(self.folder, f"{key}-{position // _REGION_BYTES}")


def range_cache(launchers_folder: str = "") -> RangeCache:
    """The launcher's, or given its folder a worker's. On another machine that has a folder of its own."""
    folder = launchers_folder if os.path.isdir(launchers_folder) else _temporary().name
    return _cache_in(folder, is_launcher=not launchers_folder)


@functools.cache
def _cache_in(folder: str, is_launcher: bool) -> RangeCache:
    """Workers will read again whatever the launcher has read, but seldom what one of them has."""
    quarter = shutil.disk_usage(folder).free // 4
    share = min(_MOST_WORKER_BYTES, quarter // usable_cores())
    return RangeCache(folder, quarter if is_launcher else share)


@functools.cache
def _temporary() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="trackway-ranges-", ignore_cleanup_errors=True)


class CachedRanges:
    """A remote file's bytes. Requests are small where reads jump about, and grow where they run on."""

    def __init__(
        self, cache: RangeCache, key: str, size: int, fetch: Callable[[int, int], bytes]
    ) -> None:
        """`key` names the file's content, and `fetch(start, stop)` gives a range of it."""
        self._cache, self._key, self.size, self._fetch = cache, key, size, fetch
        self._range: Range | None = None
        self._is_read = bytearray(size // _LEAST_BYTES + 1)  # for each block

    def fill(self, view: memoryview, first: int) -> int:
        """Copy the bytes from `first` on. Return how many, which is fewer only at the file's end."""
        position, stop = first, min(first + len(view), self.size)
        while position < stop:
            held = self._holding(position, stop)
            held.file.seek(position - held.start)
            if not (count := held.file.readinto(view[position - first : stop - first])):
                raise OSError(errno.EIO, "A cached range has been cut short")
            low, high = position // _LEAST_BYTES, (position + count - 1) // _LEAST_BYTES + 1
            self._is_read[low:high] = b"\1" * (high - low)
            position += count
        return position - first

    def close(self) -> None:
        if self._range:
            self._range.file.close()

    def _holding(self, position: int, needed: int) -> Range:
        if self._range and self._range.start <= position < self._range.stop:
            return self._range
        held = self._cache.find(self._key, position)
        if not isinstance(held, Range):
            start = max(held[0], position - position % _LEAST_BYTES)
            blocks = -(-needed // _LEAST_BYTES) + self._blocks_ahead(start // _LEAST_BYTES)
            content = self._fetch(start, min(blocks * _LEAST_BYTES, held[1], self.size))
            held = self._cache.add(self._key, start, content)
        self.close()
        self._range = held
        return held

    def _blocks_ahead(self, block: int) -> int:
        """By the longest stretch before a block of which half has been read. HDF5 skips about."""
        stretches = (2**power for power in range((4 * _REGION_BYTES // _LEAST_BYTES).bit_length()))
        counts = ((n, self._is_read.count(1, max(0, block - n), block)) for n in stretches)
        return int(_READ_AHEAD * max((read for n, read in counts if 2 * read >= n), default=0))
