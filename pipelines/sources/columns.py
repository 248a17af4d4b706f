"""Lazy views of large arrays, so that memory does not grow with the file."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pipelines.sources.reader import Column, Frames

BLOCK_BYTES = 4 << 20


def row_count(column: Column) -> int:
    """0 for a scalar, and for whatever has no shape."""
    if isinstance(column, Frames):
        return column.count
    return shape[0] if (shape := getattr(column, "shape", ())) else 0


def rows_per_block(column: Column) -> int:
    row_bytes = int(np.prod(column.shape[1:])) * np.dtype(column.dtype).itemsize
    return max(1, BLOCK_BYTES // max(1, row_bytes))


class Rows:
    """Rows start ... stop - 1 of an array, then row stop - 1 of `following` if that is given."""

    def __init__(self, array: Column, start: int, stop: int, following: Column = None) -> None:
        self._array, self._start, self._stop, self._following = array, start, stop, following
        self.shape = (stop - start + (following is not None), *array.shape[1:])
        self.dtype = array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        first, last, _ = rows.indices(self.shape[0])
        values = self._array[self._start + first : min(self._start + last, self._stop)]
        if self._start + last > self._stop:
            return np.concatenate([values, self._following[self._stop - 1 : self._stop]])
        return values


class Buffered:
    """Reads ahead in whole chunks. Episodes are small, and a chunk is decompressed on each read."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape, self.dtype = array.shape, array.dtype
        self._chunk = (getattr(array, "chunks", None) or (1,))[0]
        self._first, self._block = 0, np.empty((0, *self.shape[1:]), self.dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        end = self._first + len(self._block)
        if start >= self._first and stop <= end:
            return self._block[start - self._first : stop - self._first]
        # Whatever the old block holds of these rows need not be decompressed again.
        held = self._block[start - self._first :] if self._first <= start < end else self._block[:0]
        held, self._first = held.copy(), start + len(held)
        block_stop = max(stop, self._first + rows_per_block(self) // 4)
        self._block = np.asarray(self._array[self._first : block_stop + -block_stop % self._chunk])
        fresh = self._block[: stop - self._first]
        return np.concatenate([held, fresh]) if len(held) else fresh


class Mapped:
    """An array whose rows pass through a function, which keeps their shape, as they are read."""

    def __init__(
        self, array: Column, function: Callable[[np.ndarray], np.ndarray], dtype: Any
    ) -> None:
        self._array, self._function = array, function
        self.shape, self.dtype = array.shape, np.dtype(dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._function(np.asarray(self._array[rows]))


def differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each row, whether two copies of it differ by more than their rounding."""
    if first.dtype.kind == "f" or second.dtype.kind == "f":
        rounding = 1e-3 if np.float16 in (first.dtype, second.dtype) else 1e-6
        if np.array_equal(first, second):  # The usual case, and much quicker.
            return np.zeros(len(first), bool)
        unequal = ~np.isclose(first, second, rounding, rounding, equal_nan=True)
    else:
        unequal = first != second
    return np.asarray(unequal.any(axis=tuple(range(1, unequal.ndim))))


def comparable(pairs: Iterable[tuple[Column, Column]]) -> list[tuple[Column, Column]]:
    """Of observations and their successors, those of numbers. Frames count only if nothing else does."""
    pairs = [
        (now, then)
        for now, then in pairs
        if now.shape[1:] == then.shape[1:] and {now.dtype.kind, then.dtype.kind} <= set("biuf")
    ]
    return [pair for pair in pairs if len(pair[0].shape) < 4] or pairs[:1]
