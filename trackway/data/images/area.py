"""Antialiased crop and resize of an RGB frame: each pixel is the mean of the area that it covers.

An axis that grows has no detail to average, and is interpolated linearly.
"""

import math

import numba
import numpy as np


@numba.njit(cache=True, nogil=True)
def crop_and_average(
    frame: np.ndarray, height: int, width: int, top: int, left: int, out: np.ndarray
) -> None:
    """Both arrays are contiguous uint8 [H, W, 3]."""
    assert frame.shape[2] == out.shape[2] == 3
    assert 0 <= top < top + height <= frame.shape[0] and 0 <= left < left + width <= frame.shape[1]
    rows, down = _taps(height, out.shape[0])
    columns, across = _taps(width, out.shape[1])
    lines, row = frame.reshape(len(frame), -1), np.empty(3 * width, np.float32)
    for y in range(out.shape[0]):
        row[:] = 0
        for tap in range(down.shape[1]):
            line, weight = lines[top + rows[y] + tap, 3 * left :], down[y, tap]
            for at in range(len(row)):
                row[at] += weight * line[at]
        for x in range(out.shape[1]):
            red = green = blue = np.float32(0.5)
            for tap in range(across.shape[1]):
                # Unsigned, so that numba does not check each index for counting from the end.
                first, weight = 3 * (columns[x] + tap), across[x, tap]
                red += weight * row[np.uint32(first)]
                green += weight * row[np.uint32(first + 1)]
                blue += weight * row[np.uint32(first + 2)]
            out[y, x, 0], out[y, x, 1], out[y, x, 2] = red, green, blue


@numba.njit(cache=True, nogil=True)
def _taps(length: int, out_length: int) -> tuple[np.ndarray, np.ndarray]:
    """For each output pixel, its first input pixel, and the weights from there on."""
    step = length / out_length
    span = max(step, 1.0)  # The mean over one pixel's width is linear interpolation.
    count = min(math.ceil(span) + 1, length)
    firsts, weights = np.empty(out_length, np.intp), np.empty((out_length, count), np.float32)
    for index in range(out_length):
        start = min(max((index + 0.5) * step - span / 2, 0.0), length - span)
        firsts[index] = first = min(int(start), length - count)
        for tap in range(count):
            overlap = min(start + span, first + tap + 1) - max(start, first + tap)
            weights[index, tap] = max(overlap, 0.0) / span
    return firsts, weights
