"""A record that is still in the pieces it was encoded from. Joining them would double its memory."""

import array
import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

WINDOW_BYTES = 1 << 20


class Pieces:
    """Indexes and slices as `bytes` does. A slice is a copy of that part alone."""

    def __init__(self, pieces: Sequence[bytes | memoryview]) -> None:
        self._pieces = pieces
        self._starts = array.array("q", itertools.accumulate(map(len, pieces), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, place: int | slice) -> Any:
        if isinstance(place, slice):
            return b"".join(self.parts(*place.indices(len(self))[:2]))
        number = bisect.bisect(self._starts, place) - 1
        return self._pieces[number][place - self._starts[number]]

    def parts(self, start: int, stop: int) -> list[bytes | memoryview]:
        """The bytes from `start` to `stop`, without a copy."""
        if start >= stop:
            return []
        first = bisect.bisect(self._starts, start) - 1
        last = bisect.bisect_left(self._starts, stop) - 1
        parts = list(self._pieces[first : last + 1])
        parts[-1] = memoryview(parts[-1])[: stop - self._starts[last]]
        parts[0] = memoryview(parts[0])[start - self._starts[first] :]
        return parts


Record = bytes | Pieces


def compact(pieces: Sequence[bytes | memoryview]) -> Record:
    """Small records are joined, since `bytes` is quicker to read."""
    return b"".join(pieces) if sum(map(len, pieces)) <= WINDOW_BYTES else Pieces(pieces)


def parts_of(record: Record, start: int, stop: int) -> list[bytes | memoryview]:
    """As `Pieces.parts`, for either kind of record."""
    if isinstance(record, Pieces):
        return record.parts(start, stop)
    return [memoryview(record)[start:stop]]


def windows(record: Record, skew: int = 0) -> Iterator[bytes]:
    """The record a megabyte at a time, as if `skew` bytes came before it."""
    for start in range(-skew, max(len(record), 1), WINDOW_BYTES):
        yield record[max(start, 0) : start + WINDOW_BYTES]
