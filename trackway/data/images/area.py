"""Antialiased crop and resize of an RGB frame: each pixel is the mean of the area that it covers.

An axis that grows has no detail to average, and is interpolated linearly.
"""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@numba.njit(cache=True, nogil=True)
def crop_and_average(
    frame: np.ndarray, height: int, width: int, top: int, left: int, out: np.ndarray
) -> None:
    """Both arrays are contiguous uint8 [H, W, 3]."""
    assert frame.shape[2] == out.shape[2] == 3
    assert 0 <= top < top + height <= frame.shape[0] and 0 <= left < left + width <= frame.shape[1]
    rows, down = _taps(height, out.shape[0])
    columns, across = _taps(width, out.shape[1])
    count = across.shape[1]
    lines, out_lines = frame.reshape(len(frame), -1), out.reshape(len(out), -1)
    # A pixel is read and written as four lanes, so both rows have a spare value at the end.
    row, result = np.zeros(3 * width + 1, np.float32), np.empty(3 * out.shape[1] + 1, np.uint8)
    for y in range(out.shape[0]):
        row[:] = 0
        for tap in range(down.shape[1]):
            line, weight = lines[top + rows[y] + tap, 3 * left :], down[y, tap]
            for at in range(3 * width if weight else 0):
                row[at] += weight * np.float32(line[at])
        # With a constant count, the compiler unrolls the sum. These serve up to a third of the width.
        if count == 3:
            _sum_row(result, row, columns, across, 3)
        elif count == 4:
            _sum_row(result, row, columns, across, 4)
        else:
            _sum_row(result, row, columns, across, count)
        out_line = out_lines[y]
        for at in range(len(out_line)):
            out_line[at] = result[at]


@numba.njit(inline="always")
def _sum_row(
    out: np.ndarray, row: np.ndarray, columns: np.ndarray, weights: np.ndarray, count: int
) -> None:
    for x in range(len(columns)):
        _sum_pixels(out, 3 * x, row, 3 * columns[x], weights, x * count, count)


@intrinsic
def _sum_pixels(
    typing_context: Any,
    out: Any,
    out_at: Any,
    row: Any,
    row_at: Any,
    weights: Any,
    weights_at: Any,
    count: Any,
) -> Any:
    """Write the rounded, weighted sum of `count` float32 pixels as bytes. It checks no bounds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def address(place: int) -> Any:
            array = context.make_array(signature.args[place])(context, builder, arguments[place])
            return builder.gep(array.data, [arguments[place + 1]])

        target, pixels, factors = address(0), address(2), address(4)
        floats, words, octets = (
            ir.VectorType(kind, 4) for kind in (ir.FloatType(), ir.IntType(32), ir.IntType(8))
        )
        total = cgutils.alloca_once_value(builder, floats([0.5] * 4))
        with cgutils.for_range(builder, arguments[6]) as loop:
            pixel = builder.gep(pixels, [builder.mul(loop.index, loop.index.type(3))])
            pixel = builder.load(builder.bitcast(pixel, floats.as_pointer()), align=4)
            factor = builder.load(builder.gep(factors, [loop.index]))
            factor = builder.insert_element(floats(None), factor, ir.IntType(32)(0))
            factor = builder.shuffle_vector(factor, factor, words(None))
            builder.store(builder.fadd(builder.load(total), builder.fmul(pixel, factor)), total)
        levels = builder.trunc(builder.fptosi(builder.load(total), words), octets)
        builder.store(levels, builder.bitcast(target, octets.as_pointer()), align=1)

    return types.void(out, types.intp, row, types.intp, weights, types.intp, types.intp), generate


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
