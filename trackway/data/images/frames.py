"""Decodes, crops and colours single frames. Each step releases the GIL, so threads scale."""

from collections.abc import Sequence

import cv2
import numpy as np
import simplejpeg

from trackway.data.config import Resize
from trackway.data.fields.cameras import Camera
from trackway.data.images import augment, depth, png
from trackway.data.images.area import crop_and_average
from trackway.data.images.resample import crop_and_resize

_JPEG_START = b"\xff\xd8"


def decode(encoded: np.ndarray, reduction: int = 1) -> np.ndarray | None:
    """A JPEG or a PNG as RGB [H, W, 3], or None if it is neither. A JPEG shrinks by `reduction`."""
    if encoded[:2].tobytes() != _JPEG_START:
        if (frame := png.decode(encoded)) is not None:
            return frame
        return cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB) if len(encoded) else None
    try:  # A quarter faster than OpenCV. Not strict, because cameras write harmless oddities.
        return simplejpeg.decode_jpeg(encoded, strict=False, **_least_size(encoded, reduction))
    except ValueError:
        return None


def decode_into(out: np.ndarray, encoded: np.ndarray, reduction: int = 1) -> bool:
    """Decode a JPEG that comes to exactly the size of `out` in place. Return false for anything else."""
    try:
        size = _least_size(encoded, reduction)
        return simplejpeg.decode_jpeg(encoded, buffer=out, strict=False, **size).shape == out.shape
    except ValueError:
        return False


def as_observed(stored: np.ndarray, camera: Camera) -> np.ndarray | None:
    """A frame of the stored size, of which a processor makes just what the loader makes of `stored`."""
    if camera.is_depth:
        return depth.decode(stored, camera.stored.dtype) if camera.stored.is_image else stored
    frame = decode(stored, camera.reduction)
    if frame is None or frame.shape[:2] != camera.decoded_size:
        return frame
    return frame.repeat(camera.reduction, axis=0).repeat(camera.reduction, axis=1)


def resize(frame: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """The resize that conversion applies: averaging when it shrinks, so nothing aliases."""
    height, width = size
    if frame.shape[:2] == (height, width):
        return frame
    shrinks = height <= frame.shape[0] and width <= frame.shape[1]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    return cv2.resize(frame, (width, height), interpolation=method)


def crop_into(
    out: np.ndarray,
    frame: np.ndarray,
    box: Sequence[int],
    colour: np.ndarray | None = None,
    method: Resize = "bilinear",
) -> None:
    height, width, top, left = box
    averages = method == "area" and (height > out.shape[0] or width > out.shape[1])
    resample = crop_and_average if averages else crop_and_resize
    resample(np.ascontiguousarray(frame), height, width, top, left, out)
    if colour is not None:
        cv2.transform(out, colour, dst=out)


def centre_view(
    frame: np.ndarray, size: Sequence[int], scale: float, method: Resize = "bilinear"
) -> np.ndarray:
    """What validation shows the model of a stored frame."""
    out = np.empty((*size, 3), np.uint8)
    crop_into(out, frame, augment.centre_box(scale, frame.shape), method=method)
    return out


def _least_size(encoded: np.ndarray, reduction: int) -> dict[str, int]:
    """simplejpeg takes no scale, but picks the smallest that gives this size."""
    if reduction == 1:
        return {}
    height, width = simplejpeg.decode_jpeg_header(encoded, strict=False)[:2]
    return {"min_height": -(-height // reduction), "min_width": -(-width // reduction)}
