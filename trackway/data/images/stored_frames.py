"""An episode's images as they are stored, read and decoded only when they are asked for."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np

from trackway.data.images import depth, frames
from trackway.data.storage.schema import Field
from trackway.errors import TrackwayError

_FRAMES_READ_AT_ONCE = 32


class Frames:
    """One camera of one episode, which acts as a read-only array [T, H, W, C] of the stored dtype.

    `frames[t]`, `frames[10:20]` and `frames[[0, -1]]` decode only those steps, and `np.asarray`
    decodes all. No decoded frame is kept.
    """

    def __init__(
        self, field: Field, length: int, read: Callable[[np.ndarray], list[np.ndarray]], where: str
    ) -> None:
        """`read` gives the encoded frames of some steps, and `where` names them in an error."""
        self._field, self._length, self._read, self._where = field, length, read, where
        self.dtype, self.ndim = np.dtype(field.dtype), 1 + len(field.shape)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """A size that the dataset leaves open is taken from the first frame."""
        if -1 in self._field.shape and len(self):
            return len(self), *self[0].shape
        return len(self), *(max(size, 0) for size in self._field.shape)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, at: Any) -> np.ndarray:
        first, *rest = at if isinstance(at, tuple) and at else (at,)
        if first is Ellipsis or first is None:
            return np.asarray(self)[at]
        steps = np.arange(len(self))[first]
        decoded = self._stacked(steps.ravel())
        if isinstance(first, slice):
            return decoded[:, *rest]
        if not rest:
            return decoded.reshape(*steps.shape, *decoded.shape[1:])
        return decoded[np.arange(steps.size).reshape(steps.shape), *rest]

    def __iter__(self) -> Iterator[np.ndarray]:
        return self._decoded(np.arange(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("Frames are stored encoded, so an array of them is always a copy.")
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<{len(self)} frames of {self._field}>"

    def _stacked(self, steps: np.ndarray) -> np.ndarray:
        out = None
        for row, frame in enumerate(self._decoded(steps)):
            if out is None:
                out = np.empty((len(steps), *frame.shape), self.dtype)
            if frame.shape != out.shape[1:]:
                raise TrackwayError(
                    f"The frames of {self._where} differ in size. Take one at a time."
                )
            out[row] = frame
        return np.empty((0, *self.shape[1:]), self.dtype) if out is None else out

    def _decoded(self, steps: np.ndarray) -> Iterator[np.ndarray]:
        for first in range(0, len(steps), _FRAMES_READ_AT_ONCE):
            some = steps[first : first + _FRAMES_READ_AT_ONCE]
            for step, encoded in zip(some, self._read(some), strict=True):
                if (frame := decode_as_stored(encoded, self._field)) is None:
                    raise TrackwayError(
                        f"Frame {step} of {self._where} is not an image of {self._field}. "
                        "Check the dataset with `trackway inspect`."
                    )
                yield frame


def decode_as_stored(encoded: np.ndarray, field: Field) -> np.ndarray | None:
    """An image in its field's shape and dtype, or None if it is no such image."""
    channels, pixels = (*field.shape[2:], 1)[0], None
    if field.dtype == "uint8" and channels == 3:
        pixels = frames.decode(encoded)
    elif field.dtype != "uint8" and channels == 1:
        pixels = depth.decode(encoded, field.dtype)
    elif len(encoded):
        is_grey = channels == 1
        flags = cv2.IMREAD_GRAYSCALE | cv2.IMREAD_IGNORE_ORIENTATION
        pixels = cv2.imdecode(encoded, flags if is_grey else cv2.IMREAD_UNCHANGED)
        if pixels is not None and pixels.ndim == 3:  # OpenCV puts blue first.
            pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    if pixels is None or pixels.dtype != field.dtype:
        return None
    pixels = np.atleast_3d(pixels) if len(field.shape) == 3 else pixels
    sizes = zip(field.shape, pixels.shape, strict=False)
    fits = pixels.ndim == len(field.shape) and all(size in (-1, actual) for size, actual in sizes)
    return pixels if fits else None
