"""Decodes the usual PNG, 8-bit RGB without interlacing, about three times as fast as libpng."""

import struct
from typing import Any

import deflate
import numba
import numpy as np

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PLAIN_RGB = bytes([8, 2, 0, 0, 0])  # depth, colour type, compression, filtering, interlacing
_PIXELS, _EXIF, _ANIMATION = (int.from_bytes(name) for name in (b"IDAT", b"eXIf", b"acTL"))
_MOST_EXPANSION = 1032  # of deflate


def decode(encoded: np.ndarray) -> np.ndarray | None:
    """RGB [H, W, 3], or None for any other kind of PNG or a damaged one, which OpenCV then judges."""
    data = encoded[:29].tobytes()
    if data[:16] != _START or data[24:29] != _PLAIN_RGB:
        return None
    width, height = struct.unpack_from(">II", data, 16)
    size = height * (1 + 3 * width)
    if 0 in (width, height) or size > _MOST_EXPANSION * len(encoded):
        return None
    try:  # zlib's own checksum covers the pixels.
        rows = deflate.zlib_decompress(_compressed_pixels(encoded), size)
    except deflate.DeflateError:
        return None
    if len(rows) != size:
        return None
    out = np.empty((height, 3 * width), np.uint8)
    is_valid = _unfilter(np.frombuffer(rows, np.uint8).reshape(height, -1), out)
    return out.reshape(height, width, 3) if is_valid else None


@numba.njit(cache=True, nogil=True)
def _compressed_pixels(data: np.ndarray) -> np.ndarray:
    """The IDAT chunks, joined. Nothing if other chunks may change what OpenCV makes of them."""
    out, size, at = np.empty(len(data), np.uint8), 0, 8
    while at + 12 <= len(data):
        length = kind = 0
        for byte in range(4):
            length, kind = length << 8 | data[at + byte], kind << 8 | data[at + 4 + byte]
        if at + 12 + length > len(data) or kind in (_EXIF, _ANIMATION):
            return out[:0]
        if kind == _PIXELS:
            source, target = data[at + 8 :], out[size:]
            for byte in range(length):
                target[byte] = source[byte]
            size += length
        at += 12 + length
    return out[:size]


@numba.njit(inline="always")
def _paeth(left: Any, above: Any, corner: Any) -> Any:
    """The standard's predictor, arranged so that it compiles without branches."""
    above, corner = np.int64(above), np.int64(corner)
    threshold = 3 * corner - left - above
    low, high = min(left, above), max(left, above)
    inner = low if high <= threshold else corner
    return high if threshold <= low else inner


@numba.njit(cache=True, nogil=True)
def _unfilter(rows: np.ndarray, out: np.ndarray) -> bool:
    above = np.zeros(out.shape[1], np.uint8)
    for y in range(len(out)):
        kind, row, line = rows[y, 0], rows[y, 1:], out[y]
        r = g = b = corner_r = corner_g = corner_b = 0
        if kind == 0:
            for at in range(len(line)):
                line[at] = row[at]
        elif kind == 2:
            for at in range(len(line)):
                line[at] = row[at] + above[at]
        elif kind == 1:
            for x in range(len(line) // 3):
                at = 3 * x
                r, g, b = r + row[at], g + row[at + 1], b + row[at + 2]
                line[at], line[at + 1], line[at + 2] = r, g, b
        elif kind == 3:
            for x in range(len(line) // 3):
                at = 3 * x
                r = (row[at] + ((r + above[at]) >> 1)) & 255
                g = (row[at + 1] + ((g + above[at + 1]) >> 1)) & 255
                b = (row[at + 2] + ((b + above[at + 2]) >> 1)) & 255
                line[at], line[at + 1], line[at + 2] = r, g, b
        elif kind == 4:
            for x in range(len(line) // 3):
                at = 3 * x
                up_r, up_g, up_b = above[at], above[at + 1], above[at + 2]
                r = (row[at] + _paeth(r, up_r, corner_r)) & 255
                g = (row[at + 1] + _paeth(g, up_g, corner_g)) & 255
                b = (row[at + 2] + _paeth(b, up_b, corner_b)) & 255
                line[at], line[at + 1], line[at + 2] = r, g, b
                corner_r, corner_g, corner_b = up_r, up_g, up_b
        else:
            return False
        above = line
    return True
