"""Decodes and crops depth frames. Every value that comes out is one that was measured.

Resizing takes the nearest pixel: a mean across an edge or a hole is a surface that is not there.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from trackway.data.images import augment


def decode(encoded: np.ndarray, dtype: str) -> np.ndarray | None:
    """A PNG's stored values [H, W], or None if it does not hold one channel of `dtype`."""
    pixels = cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED) if len(encoded) else None
    if pixels is None:
        return None
    if dtype == "float32" and pixels.shape[2:] == (4,) and pixels.dtype == np.uint8:
        # TFDS keeps each float's four bytes as an RGBA pixel.
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA).view("<f4")[..., 0]
    return pixels if pixels.ndim == 2 and pixels.dtype == dtype else None


def resize(frame: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """The resize that conversion applies, to float32 [H, W]."""
    with np.errstate(over="ignore"):
        values = frame.astype(np.float32)
    return cv2.resize(values, (size[1], size[0]), interpolation=cv2.INTER_NEAREST_EXACT)


def nearest(start: Any, length: Any, count: Any, xp: Any = np) -> Any:
    """The pixel under each of `count` centres. In integers, so that every feed breaks ties alike."""
    return start + length * (2 * xp.astype(xp.arange(0, count), xp.int32) + 1) // (2 * count)


def crop(frame: np.ndarray, box: Sequence[int], size: Sequence[int], unit: float) -> np.ndarray:
    """Stored values [H, W] as float32 metres [*size, 1], with 0 where they are missing."""
    height, width, top, left = box
    values = frame.take(nearest(top, height, size[0]), 0).take(nearest(left, width, size[1]), 1)
    with np.errstate(over="ignore", invalid="ignore"):  # What is not finite is masked below.
        metres = values.astype(np.float32) * np.float32(unit)
    metres[~((metres > 0) & (metres < np.inf))] = 0
    return metres[..., None]


def centre_view(frame: np.ndarray, size: Sequence[int], scale: float, unit: float) -> np.ndarray:
    """What validation shows the model of a stored frame."""
    return crop(frame, augment.centre_box(scale, frame.shape), size, unit)


def put(part: dict[str, Any], camera: str, metres: Any) -> None:
    """Give a part of a batch a camera's `depth`, and the `depth_mask` of its measured pixels."""
    part.setdefault("depth", {})[camera] = metres
    part.setdefault("depth_mask", {})[camera] = metres > 0
