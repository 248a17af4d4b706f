"""Decodes, crops and colours single frames. OpenCV releases the GIL, so threads scale."""

import threading
from collections.abc import Hashable, Sequence

import cv2
import numpy as np

from trackway.data import augment

_DECODE_FLAGS = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION


def decode(encoded: np.ndarray) -> np.ndarray | None:
    """A JPEG or a PNG as RGB [H, W, 3], or None if it is neither."""
    return cv2.imdecode(encoded, _DECODE_FLAGS) if len(encoded) else None


def resize(frame: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """The resize that conversion applies: averaging when it shrinks, so nothing aliases."""
    height, width = size
    if frame.shape[:2] == (height, width):
        return frame
    shrinks = height <= frame.shape[0] and width <= frame.shape[1]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    return cv2.resize(frame, (width, height), interpolation=method)


def crop_into(
    out: np.ndarray, frame: np.ndarray, box: Sequence[int], colour: np.ndarray | None = None
) -> None:
    height, width, top, left = box
    region = frame[top : top + height, left : left + width]
    cv2.resize(region, (out.shape[1], out.shape[0]), dst=out, interpolation=cv2.INTER_LINEAR)
    if colour is not None:
        cv2.transform(out, colour, dst=out)


def centre_view(frame: np.ndarray, size: Sequence[int], scale: float) -> np.ndarray:
    """What validation shows the model of a stored frame."""
    out = np.empty((*size, 3), np.uint8)
    crop_into(out, frame, augment.pixel_boxes(augment.centre_crops(scale, 1), frame.shape[:2])[0])
    return out


class FrameCache:
    """Keeps the first frames that fit. Every epoch visits every frame, so eviction gains nothing."""

    # The key, the dict slot and the array object.
    _OVERHEAD = 400

    def __init__(self, budget: int) -> None:
        self.free = budget
        self._frames: dict[Hashable, np.ndarray] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> np.ndarray | None:
        return self._frames.get(key)

    def offer(self, key: Hashable, frame: np.ndarray) -> None:
        cost = frame.nbytes + self._OVERHEAD
        if cost <= self.free:
            with self._lock:
                if cost <= self.free and key not in self._frames:
                    self._frames[key] = frame
                    self.free -= cost
