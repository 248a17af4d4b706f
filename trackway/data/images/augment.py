"""Turns uniform draws into crops and colour changes, the same way for every feed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trackway.data.config import AugmentConfig, DataConfig
from trackway.data.sampling import mixing

DRAWS = 8  # for each sample and camera: four for the crop, four for the colour
# Where a batch keeps a crop for the accelerator. The key says how to resize, so no caller can forget.
BOX_KEYS = {"bilinear": "box", "area": "area_box"}

_LUMA = np.tile(np.array([0.299, 0.587, 0.114], np.float32), (3, 1))
_IDENTITY = np.eye(3, dtype=np.float32)
_GREY = np.full((3, 3), 1 / 3, np.float32)
_ABOUT_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]], np.float32) / math.sqrt(3)


def draw(config: DataConfig, camera: str, part: str, keys: Any, xp: Any = np) -> tuple[Any, Any]:
    """A camera's crops, and its colour matrices or None, for one part of the rows with `keys`."""
    settings, goal = config.augment, config.goal
    apart = part == "goal" and goal is not None and not goal.aligned
    leader = settings.same_as.get(camera, camera)
    camera_keys = mixing.fold(keys, np.array([mixing.make_key(leader, apart)]))
    draws = mixing.uniform(camera_keys[:, None], np.arange(DRAWS), xp)
    colours = colour_matrices(settings, draws, xp) if settings.changes_colour else None
    return random_crops(settings, draws, xp), colours


def for_device(
    config: DataConfig, crops: Any, colours: Any, size: Sequence[int], xp: Any = np
) -> dict[str, Any]:
    """What `augment_batch` needs to crop and colour frames of `size`."""
    box = {BOX_KEYS[config.resize]: pixel_boxes(crops, size, xp)}
    return box | {"colour": colours} if config.augment.changes_colour else box


def random_crops(config: AugmentConfig, draws: Any, xp: Any = np) -> Any:
    """[B, 4]: the height and width as shares of the frame's, and the position in what is left."""
    scale = _between(config.scale_range, draws[:, 0])
    low, high = (math.log(ratio) for ratio in config.aspect_ratio_range)
    stretch = xp.exp(_between((low, high), draws[:, 1]) / 2)
    height, width = xp.minimum(scale / stretch, 1.0), xp.minimum(scale * stretch, 1.0)
    return xp.stack([height, width, draws[:, 2], draws[:, 3]], axis=1)


def centre_crops(scale: float, count: int) -> np.ndarray:
    return np.tile(np.array([scale, scale, 0.5, 0.5], np.float32), (count, 1))


def centre_box(scale: float, frame_shape: Sequence[int]) -> list[int]:
    return pixel_boxes(centre_crops(scale, 1), frame_shape[:2])[0].tolist()


def pixel_boxes(crops: Any, frame_size: Any, xp: Any = np) -> Any:
    """Crops [..., 4] as whole pixels (height, width, top, left) of a frame."""
    frame = xp.astype(xp.asarray(frame_size), xp.float32)
    size = xp.maximum(xp.floor(crops[..., :2] * frame + 0.5), 1.0)
    corner = xp.minimum(xp.floor(crops[..., 2:] * (frame - size + 1)), frame - size)
    return xp.astype(xp.concatenate([size, corner], axis=-1), xp.int32)


def colour_matrices(config: AugmentConfig, draws: Any, xp: Any = np) -> Any:
    """[B, 3, 4]: hue, saturation, contrast and brightness as one affine map of 0-255 RGB.

    Contrast turns about mid-grey, not the frame's mean, so a whole history changes alike.
    """
    turn, saturation, contrast, brightness = (
        _between(limits, draws[:, index])[:, None, None]
        for index, limits in enumerate(
            [
                (-2 * math.pi * config.hue, 2 * math.pi * config.hue),
                config.saturation_range,
                config.contrast_range,
                (-255 * config.brightness, 255 * config.brightness),
            ],
            start=4,
        )
    )
    hue = xp.cos(turn) * (_IDENTITY - _GREY) + xp.sin(turn) * _ABOUT_GREY + _GREY
    matrix = contrast * ((saturation * (_IDENTITY - _LUMA) + _LUMA) @ hue)
    shift = (127.5 * (1 - contrast) + brightness) * np.ones((3, 1), np.float32)
    return xp.concatenate([matrix, shift], axis=2)


def _between(limits: tuple[float, float], draw: Any) -> Any:
    return draw * (limits[1] - limits[0]) + limits[0]
