"""Arithmetic on many byte ranges at once."""

import numpy as np

# A position is a shard's number above these bits, and an offset in that shard below them.
SHARD_BITS = 44
OFFSET_MASK = (1 << SHARD_BITS) - 1


def counting(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """first, first + 1, ... for each first and its count, end to end."""
    ends = np.cumsum(counts, dtype=np.int64)
    return np.repeat(firsts - (ends - counts), counts) + np.arange(ends[-1] if len(ends) else 0)


def merge_ranges(
    starts: np.ndarray, stops: np.ndarray, gap: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sorted ranges that cover these N and bridge gaps of up to `gap`, and [N]: which covers each."""
    order = np.argsort(starts, kind="stable")
    begins, reach = starts[order], np.maximum.accumulate(stops[order])
    is_first, is_last = np.ones((2, len(order)), bool)
    is_first[1:] = is_last[:-1] = begins[1:] > reach[:-1] + gap
    covering = np.empty(len(order), np.int64)
    covering[order] = np.cumsum(is_first) - 1
    return begins[is_first], reach[is_last], covering
