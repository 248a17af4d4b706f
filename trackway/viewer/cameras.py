"""Frames that a browser can draw. Stored JPEGs and PNGs pass as they are, and depth gets colours."""

import math

import cv2
import numpy as np

from trackway.data.images import depth
from trackway.data.storage.schema import Field, Schema
from trackway.viewer.episode import ViewedEpisode

_LEAST_SIDE = 16  # of a tensor that is taken for a picture, and not for a matrix
_USUAL_PIXELS = 640 * 480
# The page asks for frames in chunks of steps. The first must come at once, and each is one request.
_PIXELS_IN_A_CHUNK, _MOST_STEPS_IN_A_CHUNK, _COST_OF_ENCODING = 4_000_000, 32, 3
_FRAMES_MEASURED, _PIXELS_MEASURED = 5, 20_000
_COLOURS = cv2.COLORMAP_TURBO

Scale = tuple[float, float]


def camera_keys(schema: Schema) -> list[str]:
    """Colour comes before depth."""
    keys = [key for key, field in schema.steps.items() if field.is_image or _is_picture(field)]
    return sorted(keys, key=lambda key: (is_depth(schema.steps[key]), key))


def is_depth(field: Field) -> bool:
    return field.dtype != "uint8" and field.shape[2:] in ((), (1,))


def chunk_steps(schema: Schema) -> int:
    cost = 1
    for field in (schema.steps[key] for key in camera_keys(schema)):
        pixels = _USUAL_PIXELS if -1 in field.shape[:2] else math.prod(field.shape[:2])
        cost += pixels * (1 if _is_drawable(field) else _COST_OF_ENCODING)
    return min(max(_PIXELS_IN_A_CHUNK // cost, 1), _MOST_STEPS_IN_A_CHUNK)


def depth_colours() -> list[list[int]]:
    """The scale's RGB colours, from near to far."""
    levels = np.linspace(0, 255, 16).astype(np.uint8)
    return cv2.applyColorMap(levels[None], _COLOURS)[0, :, ::-1].tolist()


def depth_scale(episode: ViewedEpisode, key: str) -> Scale:
    """The stored values at the two ends of the colours, from frames all through the episode."""
    steps = np.unique(np.linspace(0, episode.length - 1, _FRAMES_MEASURED).astype(int))
    samples = [np.empty(0)]
    for frame in episode.frames(key, steps) if episode.length else ():
        if (values := _depths(frame, episode.schema.steps[key])) is not None:
            measured = values[_is_measured(values)]
            samples.append(measured[:: len(measured) // _PIXELS_MEASURED + 1])
    if not len(sample := np.concatenate(samples)):
        return 0.0, 1.0
    near, far = np.quantile(sample, [0.01, 0.99]).tolist()
    return near, far


def read_chunk(episode: ViewedEpisode, steps: range, scales: dict[str, Scale]) -> bytes:
    """The size of each frame as a little-endian uint32, then the frames, one camera after another.

    A depth frame that cannot be decoded has no bytes.
    """
    keys = camera_keys(episode.schema)
    _held = episode.hold(keys, steps)
    images = [
        _drawable(frame, episode.schema.steps[key], scales.get(key))
        for key in keys
        for frame in episode.frames(key, np.array(steps))
    ]
    return b"".join([np.array([*map(len, images)], "<u4").tobytes(), *images])


def _is_picture(field: Field) -> bool:
    if not field.is_numeric or len(field.shape) < 2 or min(field.shape[:2]) < _LEAST_SIDE:
        return False
    return field.shape[2:] in ((), (1,)) or (field.shape[2:] == (3,) and field.dtype == "uint8")


def _is_drawable(field: Field) -> bool:
    return field.is_image and not is_depth(field)


def _drawable(frame: np.ndarray, field: Field, scale: Scale | None) -> bytes:
    if _is_drawable(field):
        return frame.tobytes()
    if scale is None:
        pixels = np.atleast_3d(frame.reshape(field.shape))[..., ::-1].astype(np.uint8)
    elif (values := _depths(frame, field)) is None:
        return b""
    else:
        pixels = _coloured(values, *scale)
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 92])[1].tobytes()


def _depths(frame: np.ndarray, field: Field) -> np.ndarray | None:
    values = depth.decode(frame, field.dtype) if field.is_image else frame.reshape(field.shape[:2])
    with np.errstate(over="ignore"):
        return None if values is None else values.astype(np.float32)


def _is_measured(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values != 0)


def _coloured(values: np.ndarray, near: float, far: float) -> np.ndarray:
    """BGR, and black where nothing was measured."""
    is_measured = _is_measured(values)
    shares = (np.where(is_measured, values, near).clip(near, far) - near) / ((far - near) or 1)
    pixels = cv2.applyColorMap((255 * shares).astype(np.uint8), _COLOURS)
    return cv2.bitwise_and(pixels, pixels, mask=is_measured.view(np.uint8))
