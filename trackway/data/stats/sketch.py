"""A bounded, mergeable and deterministic quantile sketch, for all of a field's dimensions at once.

A summary keeps `POINTS` evenly ranked values of the data it stands for, which misplaces a rank by
at most 1 / (2 POINTS) of that data. Summaries merge `FAN_IN` at a time, so a value passes through
few such steps: the eight that 65,000 shards need cost under 0.1% in the worst case.
"""

import dataclasses
from collections.abc import Sequence

import numba
import numpy as np

POINTS = 4096
FAN_IN = 16

_DIGIT_BITS = 11
_RADIX = 1 << _DIGIT_BITS


@dataclasses.dataclass(frozen=True)
class Summary:
    points: np.ndarray  # [D, n], ascending in each row; each stands for count / n values
    count: int

    @classmethod
    def of_sorted(cls, values: np.ndarray) -> "Summary":
        count = values.shape[1]
        ranks = (_midpoints(min(count, POINTS)) * count).astype(np.int64)
        return cls(values.take(ranks, axis=1), count)


def sort_rows(values: np.ndarray) -> None:
    """Sort each row of finite floats in place.

    Sorting is most of the cost of converting state data. A radix sort takes the same few
    nanoseconds a value everywhere, where NumPy's takes five times that on some processors.
    """
    if values.shape[1] < _RADIX:
        values.sort(axis=1)
    else:
        bits = values.view(f"i{values.itemsize}")
        _radix_sort(bits, bits.dtype.type(np.iinfo(bits.dtype).max))


class Sketch:
    def __init__(self) -> None:
        self._levels: list[list[Summary]] = []

    def add(self, summary: Summary, level: int = 0) -> None:
        if level == len(self._levels):
            self._levels.append([])
        self._levels[level].append(summary)
        if len(self._levels[level]) == FAN_IN:
            full, self._levels[level] = self._levels[level], []
            self.add(_merge(full), level + 1)

    def summary(self) -> Summary:
        return _merge(self._summaries())

    def quantiles(self, fractions: Sequence[float]) -> np.ndarray:
        """Return [D, len(fractions)]."""
        return _select(self._summaries(), np.asarray(fractions))

    def _summaries(self) -> list[Summary]:
        return [summary for level in self._levels for summary in level]


def _midpoints(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


def _merge(summaries: Sequence[Summary]) -> Summary:
    if len(summaries) == 1:
        return summaries[0]
    count = sum(summary.count for summary in summaries)
    return Summary(_select(summaries, _midpoints(min(count, POINTS))), count)


def _select(summaries: Sequence[Summary], fractions: np.ndarray) -> np.ndarray:
    weights = np.concatenate(
        [np.full(s.points.shape[1], s.count / s.points.shape[1]) for s in summaries]
    )
    ranks = fractions * weights.sum()
    rows = []
    for dimension in range(len(summaries[0].points)):
        values = np.concatenate([summary.points[dimension] for summary in summaries])
        order = np.argsort(values, kind="stable")  # This kind merges runs that are in order.
        places = np.searchsorted(np.cumsum(weights[order]), ranks)
        rows.append(values[order[np.minimum(places, len(order) - 1)]])
    return np.stack(rows)


@numba.njit(cache=True, nogil=True)
def _radix_sort(rows: np.ndarray, magnitude: int) -> None:
    """`rows` holds the floats' bits as signed integers, and `magnitude` masks all but the sign."""
    width = 8 * rows.itemsize
    starts = np.empty(_RADIX, np.uint32)
    keys, spare = np.empty_like(rows[0]), np.empty_like(rows[0])
    for row in rows:
        # Flipping a negative's bits, and a positive's sign, makes unsigned order the float order.
        for index in range(len(row)):
            keys[index] = ~row[index] if row[index] < 0 else row[index] | ~magnitude
        for shift in range(0, width, _DIGIT_BITS):
            digit_mask = (1 << min(_DIGIT_BITS, width - shift)) - 1
            starts[:] = 0
            for key in keys:
                starts[np.uint64(key >> shift & digit_mask)] += 1
            total = 0
            for digit in range(_RADIX):
                starts[digit], total = total, total + starts[digit]
            for key in keys:
                place = np.uint64(key >> shift & digit_mask)
                spare[starts[place]] = key
                starts[place] += 1
            keys, spare = spare, keys
        for index in range(len(row)):
            row[index] = keys[index] & magnitude if keys[index] < 0 else ~keys[index]
