"""An index's table of 32-bit words, which stays in its file and is checked a page at a time."""

import threading
from pathlib import Path

import google_crc32c
import numpy as np

from trackway.data.storage.mapping import map_file, read_ahead
from trackway.data.storage.ranges import counting, merge_ranges
from trackway.data.storage.stores import ShardStore
from trackway.errors import TrackwayError
from trackway.files import AnyPath

PAGE_BYTES = 4096
PAGE_WORDS = PAGE_BYTES // 4
KEPT_BYTES = 32 << 20  # of a table that is far away


class DamagedIndex(TrackwayError):
    """An index whose table is not what was written. The shards may be sound."""

    def __init__(self, path: object) -> None:
        super().__init__(path)

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged, or was overwritten. Run `trackway index` to replace it."


class MappedIndexFile:
    def __init__(self, path: Path) -> None:
        self._path, self.content = path, map_file(path)
        self._end = self.content[-32:]
        self._ending = self._end.tobytes()

    def confirm(self) -> None:
        """Call after reading. A file that was cut short or overwritten no longer ends as it did."""
        if self._end.tobytes() != self._ending:
            raise DamagedIndex(self._path)


class Words:
    """`count` words that start at byte `start` of a file, with a checksum for each page of them."""

    def __init__(self, path: AnyPath, start: int, count: int, checksums: np.ndarray) -> None:
        self.path, self.count = path, count
        self._start, self._checksums = start, checksums

    def take(self, places: np.ndarray) -> np.ndarray:
        """The words at these places, in an array of the same shape."""
        raise NotImplementedError

    def prefetch(self, starts: np.ndarray, stops: np.ndarray) -> None:
        """Read the pages under these ranges of places all at once, so that `take` need not wait."""
        firsts, lasts = starts // PAGE_WORDS, (stops - 1) // PAGE_WORDS
        self.take(counting(firsts, np.where(stops > starts, lasts - firsts + 1, 0)) * PAGE_WORDS)

    def _bytes_of(self, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        stops = np.minimum((pages + 1) * PAGE_BYTES, 4 * self.count)
        return self._start + pages * PAGE_BYTES, self._start + stops

    def _check(self, pages: np.ndarray, contents: list[np.ndarray]) -> None:
        if list(map(google_crc32c.value, contents)) != self._checksums[pages].tolist():
            raise DamagedIndex(self.path)


class MappedWords(Words):
    """On a local disk. The page cache holds them, and every process shares it."""

    def __init__(self, path: Path, start: int, count: int, checksums: np.ndarray) -> None:
        super().__init__(path, start, count, checksums)
        self._mapped = MappedIndexFile(path)
        self._file = self._mapped.content
        self._words = np.ndarray(count, "<u4", self._file, start)
        self._is_checked = np.zeros(len(checksums), bool)

    def take(self, places: np.ndarray) -> np.ndarray:
        pages = places // PAGE_WORDS
        if not (is_checked := self._is_checked[pages]).all():
            pages = np.unique(pages[~is_checked])
            starts, stops = self._bytes_of(pages)
            read_ahead(self._file.ctypes.data + starts, stops - starts)
            self._check(pages, [self._file[a:b] for a, b in zip(starts, stops, strict=True)])
            self._is_checked[pages] = True
        words = self._words[places]
        self._mapped.confirm()
        return words


class FetchedWords(Words):
    """Anywhere else. The pages used last stay in memory."""

    def __init__(
        self, path: AnyPath, start: int, count: int, checksums: np.ndarray, store: ShardStore
    ) -> None:
        super().__init__(path, start, count, checksums)
        self._store, self._lock, self._clock = store, threading.Lock(), 0
        slots = min(len(checksums), KEPT_BYTES // PAGE_BYTES) + 1  # Slot 0 stands for "not here".
        self._kept = np.empty((slots, PAGE_WORDS), "<u4")
        self._slot_of = np.zeros(len(checksums), np.uint16)
        self._page_in, self._used = np.full(slots, -1), np.zeros(slots, np.int64)

    def take(self, places: np.ndarray) -> np.ndarray:
        pages, columns = np.divmod(places, PAGE_WORDS)
        with self._lock:
            slots = self._slot_of[pages]
            self._used[slots] = self._clock
            words = self._kept[slots, columns]
        if not slots.all():
            is_missing = slots == 0
            missing, rows = np.unique(pages[is_missing], return_inverse=True)
            contents = self._fetch(missing)
            words[is_missing] = contents[rows, columns[is_missing]]
            self._keep(missing, contents)
        return words

    def _fetch(self, pages: np.ndarray) -> np.ndarray:
        starts, stops = self._bytes_of(pages)
        begins, ends, covering = merge_ranges(starts, stops, 2 * PAGE_BYTES)
        pieces = self._store.read([self.path.name] * len(begins), begins, ends)
        places = zip(covering, starts - begins[covering], stops - begins[covering], strict=True)
        parts = [pieces[piece][start:stop] for piece, start, stop in places]
        self._check(pages, parts)
        contents = np.empty((len(pages), PAGE_BYTES), np.uint8)
        for row, part in zip(contents, parts, strict=True):
            row[: len(part)] = part
        return contents.view("<u4")

    def _keep(self, pages: np.ndarray, contents: np.ndarray) -> None:
        with self._lock:
            rows = np.flatnonzero(self._slot_of[pages] == 0)[: len(self._kept) - 1]
            slots = 1 + self._used[1:].argsort(kind="stable")[: len(rows)]
            evicted = self._page_in[slots]
            self._slot_of[evicted[evicted >= 0]] = 0
            self._clock += 1
            self._kept[slots], self._page_in[slots] = contents[rows], pages[rows]
            self._slot_of[pages[rows]], self._used[slots] = slots, self._clock
