"""Frames that a source holds as the bytes of image files."""

from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from pipelines.sources.reader import BadSource, Column, Frames

# How each kind of file begins or ends.
JPEG, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
PNG, PNG_END = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"
_TIFFS = b"II*\0", b"MM\0*"

_LEAST_ENCODED_BYTES = 64


def decode_unchanged(frame: bytes) -> np.ndarray:
    """With the file's own depth and channels. Colours come in OpenCV's order, blue first."""
    pixels = cv2.imdecode(np.frombuffer(frame, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise BadSource("A frame cannot be decoded. Repair or remove the episode")
    return pixels


def encoded_frames(column: Column) -> Frames | None:
    """The images in a column of strings or of rows of bytes, if that is what it holds."""
    count, shape, dtype = column.shape[0], column.shape[1:], np.dtype(column.dtype)
    is_strings = dtype.kind in "SOV" and shape in ((), (1,)) and dtype.names is None
    is_rows = dtype.kind in "ui" and dtype.itemsize == 1 and shape >= (_LEAST_ENCODED_BYTES,)
    if not count or not (is_strings or is_rows):
        return None

    def cells(start: int, stop: int) -> list[bytes]:
        block = np.asarray(column[start:stop])
        if block.dtype != object:  # As an item, a string would lose its last zeros.
            return [block[row : row + 1].tobytes() for row in range(len(block))]
        return [_as_bytes(cell) for cell in block.ravel()]

    def read() -> Iterator[bytes]:
        # One at a time, because a final observation may be padded to another width.
        return (cell for row in range(count) for cell in cells(row, row + 1))

    # A camera that started late has an empty first frame, which must be refused as such.
    samples = (cell for row in (0, count - 1) for cell in cells(row, row + 1))
    sample = next((cell for cell in samples if cell.strip(b"\0")), b"")
    return Frames(count, read) if sample.startswith((JPEG, PNG, *_TIFFS)) else None


def _as_bytes(cell: Any) -> bytes:
    if isinstance(cell, dict):  # as Hugging Face's Parquet files hold an image
        cell = cell.get("bytes")
    if isinstance(cell, np.ndarray) and cell.dtype.itemsize == 1:
        return cell.tobytes()
    return bytes(cell) if isinstance(cell, bytes | bytearray) else b""
