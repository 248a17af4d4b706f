"""Bilinear crop and resize of an RGB frame, several times faster than OpenCV's for mild scales.

A random crop changes the size by little, so long runs of output pixels read neighbouring input
pixels. Each run is then a few vector operations, where a general resize works pixel by pixel.
Results are within two levels of exact.
"""

import numba
import numpy as np

from trackway.data.storage.intrinsics import CACHE_LINE, LANES, blend, copy_bytes, prefetch

_BYTES_AHEAD = 2048


@numba.njit(cache=True, nogil=True)
def crop_and_resize(
    frame: np.ndarray, height: int, width: int, top: int, left: int, out: np.ndarray
) -> None:
    """Both arrays are contiguous uint8 [H, W, 3]."""
    assert (
        frame.flags.c_contiguous and out.flags.c_contiguous and frame.shape[2] == out.shape[2] == 3
    )
    assert 0 <= top < top + height <= frame.shape[0] and 0 <= left < left + width <= frame.shape[1]
    across, pieces = _plan_row(width, out.shape[1])
    # Vectors overshoot the end of a row, so rows pass through padded copies.
    rows = np.zeros((4, 3 * max(width, out.shape[1]) + 2 * LANES), np.uint8)
    _resample(
        frame, height, width, top, left, out, across, pieces, np.empty(LANES, np.uint16), rows
    )


@numba.njit(cache=True, nogil=True)
def _resample(
    frame: np.ndarray,
    height: int,
    width: int,
    top: int,
    left: int,
    out: np.ndarray,
    across: np.ndarray,
    pieces: np.ndarray,
    down: np.ndarray,
    rows: np.ndarray,
) -> None:
    """The caller owns the scratch arrays: numba would free a local one that only an address uses."""
    stride, size, out_size = 3 * frame.shape[1], 3 * width, 3 * out.shape[1]
    first_row = np.intp(frame.ctypes.data) + top * stride + 3 * left
    frame_end = np.intp(frame.ctypes.data) + frame.size
    if (height, width) == out.shape[:2]:
        for y in range(height):
            copy_bytes(np.intp(out.ctypes.data) + y * size, first_row + y * stride, size)
        return

    between, result = np.intp(rows[0].ctypes.data), np.intp(rows[1].ctypes.data)
    for y in range(out.shape[0]):
        row, down[:] = _source(y, height, out.shape[0])
        upper, lower = first_row + row * stride, first_row + min(row + 1, height - 1) * stride
        if lower + size + LANES > frame_end:
            copy_bytes(np.intp(rows[2].ctypes.data), upper, size)
            copy_bytes(np.intp(rows[3].ctypes.data), lower, size)
            upper, lower = np.intp(rows[2].ctypes.data), np.intp(rows[3].ctypes.data)
        target = np.intp(out.ctypes.data) + y * out_size
        # A batch is far larger than the processor's caches, so each write would wait for memory.
        for line in range(0, out_size, CACHE_LINE):
            prefetch(target + _BYTES_AHEAD + line)
        for at in range(0, size, LANES):
            blend(between + at, upper + at, lower + at, np.intp(down.ctypes.data))
        for piece in range(len(pieces)):
            at, source = pieces[piece, 0], between + pieces[piece, 1]
            blend(result + at, source, source + 3, np.intp(across.ctypes.data) + 2 * at)
        copy_bytes(target, result, out_size)


@numba.njit(cache=True, nogil=True)
def _source(index: int, length: int, out_length: int) -> tuple[int, int]:
    """The input pixel at or before an output pixel's centre, and the next one's weight of 256."""
    position = min(max((index + 0.5) * length / out_length - 0.5, 0.0), length - 1.0)
    return int(position), int((position - int(position)) * 256 + 0.5)


@numba.njit(cache=True, nogil=True)
def _plan_row(width: int, out_width: int) -> tuple[np.ndarray, np.ndarray]:
    """Each output byte's weight, and the (output byte, input byte) at which each vector starts."""
    weights = np.zeros(3 * out_width + LANES, np.uint16)
    pieces = np.empty((out_width, 2), np.intp)
    count = 0
    for x in range(out_width):
        column, weight = _source(x, width, out_width)
        weights[3 * x : 3 * x + 3] = weight
        if count:
            at, source = pieces[count - 1, 0], pieces[count - 1, 1]
            if 3 * column - source == 3 * x - at <= LANES - 3:
                continue
        pieces[count, 0], pieces[count, 1] = 3 * x, 3 * column
        count += 1
    return weights, pieces[:count]
