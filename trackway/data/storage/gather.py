"""Kernels that copy values from addresses. One call reaches every shard, which arrays could not."""

import numba
import numpy as np

from trackway.data.storage.examples import decode_varints
from trackway.data.storage.intrinsics import CACHE_LINE, copy_bytes, pointer, prefetch

_SAMPLES_AHEAD = 6


@numba.njit(cache=True, nogil=True)
def step_bounds(lengths: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first of each row's `steps` [B, K], and the one after its last."""
    firsts, stops = np.empty(len(steps), np.int64), np.empty(len(steps), np.int64)
    for row in range(len(steps)):
        firsts[row], stops[row] = steps[row].min(), steps[row].max() + 1
        assert firsts[row] >= 0 and stops[row] <= lengths[row]
    return firsts, stops


@numba.njit(cache=True, nogil=True)
def copy_ranges(targets: np.ndarray, sources: np.ndarray, sizes: np.ndarray) -> None:
    for row in range(len(sizes)):
        copy_bytes(targets[row], sources[row], sizes[row])


@numba.njit(cache=True, nogil=True)
def gather_rows(
    starts: np.ndarray, lengths: np.ndarray, steps: np.ndarray, skip: int, out: np.ndarray
) -> None:
    """Fill `out` [B, K, bytes] from lists whose step 0 is, or would be, at `starts` [B]."""
    count, slots, width = out.shape
    stride, target = skip + width, np.intp(out.ctypes.data)
    # Each sample lies in another page. In a tight loop, the processor looks many up at once.
    for sample in range(count):
        prefetch(starts[sample] + steps[sample, 0] * stride)
    for sample in range(-_SAMPLES_AHEAD, count):
        # Each sample misses the processor's caches, so ask for later ones while copying this one.
        later = sample + _SAMPLES_AHEAD
        if later < count:
            first = starts[later] + steps[later, 0] * stride
            for line in range(first, first + min(slots * stride, 1024) + CACHE_LINE, CACHE_LINE):
                prefetch(line)
        slot = 0 if sample >= 0 else slots
        while slot < slots:
            step, run = steps[sample, slot], 1
            while not skip and slot + run < slots and steps[sample, slot + run] == step + run:
                run += 1
            assert step >= 0 and step + run <= lengths[sample]
            copy_bytes(target, starts[sample] + skip + step * stride, run * width)
            target += run * width
            slot += run


@numba.njit(cache=True, nogil=True)
def gather_varints(
    addresses: np.ndarray,
    sizes: np.ndarray,
    seeks: np.ndarray,
    skipped: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` [B, K, D]. Each lies `skipped` [B, K] steps past byte `seeks` [B, K] of its range."""
    width = out.shape[2]
    for sample in range(len(out)):
        data = numba.carray(pointer(addresses[sample]), sizes[sample], np.uint8)
        seek, position, passed = -1, 0, 0
        for slot in range(out.shape[1]):
            target = skipped[sample, slot] * width
            if seeks[sample, slot] != seek or passed > target:
                seek = position = seeks[sample, slot]
                passed = 0
            while passed < target and position < len(data):
                passed += data[position] < 0x80
                position += 1
            decode_varints(data, position, out[sample, slot])
