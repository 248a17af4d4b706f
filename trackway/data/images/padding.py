"""Gives a frame its size without stretching it: the picture lies in the middle, between zeros."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from trackway.data.fields.cameras import picture_box


@contextlib.contextmanager
def picture_in(out: np.ndarray, frame: np.ndarray) -> Iterator[np.ndarray]:
    """A contiguous array to fill with a crop of `frame`. It ends up in `out`, between the bars."""
    height, width, top, left = _box(frame.shape[:2], out.shape[:2])
    out[:top], out[top + height :] = 0, 0
    rows = out[top : top + height]
    if width == out.shape[1]:
        yield rows
        return
    picture = np.empty((height, width, out.shape[2]), out.dtype)
    yield picture
    rows[:, :left], rows[:, left : left + width], rows[:, left + width :] = 0, picture, 0


@functools.lru_cache(maxsize=256)
def _box(frame_size: tuple[int, int], size: tuple[int, int]) -> list[int]:
    return picture_box(frame_size, size).tolist()
