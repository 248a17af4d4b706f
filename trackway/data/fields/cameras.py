"""Which stored fields are colour or depth cameras, and how far JPEGs may shrink as they decode."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trackway.config import Config
from trackway.data.config import DataConfig
from trackway.data.storage.schema import Field
from trackway.errors import TrackwayError

_REDUCTIONS = (8, 4, 2)  # those for which a JPEG decoder has a quicker transform
_JPEG_BLOCK = 8
_MILLIMETRE = 0.001


@dataclass(frozen=True)
class Camera(Config):
    """Where one dataset keeps a declared camera."""

    key: str
    stored: Field
    reduction: int = 1  # Decoding averages squares of this side into one pixel.
    depth_unit: float | None = None  # metres in one stored unit; None for colour

    @property
    def is_depth(self) -> bool:
        return self.depth_unit is not None

    @property
    def decoded_size(self) -> tuple[int, int] | None:
        """The height and width in which crops are taken. None where the frames differ in size."""
        height, width = self.stored.shape[:2]
        if -1 in (height, width):
            return None
        return height // self.reduction, width // self.reduction


def describe_camera(
    config: DataConfig, name: str, key: str, stored: Field, depth_units: Mapping[str, float]
) -> Camera | None:
    """The camera `name` of `config.images`, or None if `stored` holds neither colour nor depth."""
    if stored.is_image and stored.dtype == "uint8":
        return Camera(key, stored, choose_reduction(config, stored, config.images[name]))
    is_plane = len(stored.shape) >= 2 and stored.shape[2:] in ((), (1,))
    if not (is_plane and (stored.is_image or stored.is_numeric)):
        return None
    dtype = np.dtype(stored.dtype)
    if dtype.itemsize == 1:  # Grey levels, labels or flags.
        return None
    # The usual units are those of ROS, and of most sensors' own drivers.
    usual = 1.0 if dtype.kind == "f" else _MILLIMETRE
    return Camera(key, stored, depth_unit=depth_units.get(name, usual))


def check_cameras(config: DataConfig, cameras: Mapping[str, Mapping[str, Camera]]) -> None:
    """`cameras` holds those that each dataset has."""
    for name in config.images:
        kinds = {
            by_name[name].is_depth: dataset
            for dataset, by_name in cameras.items()
            if name in by_name
        }
        if len(kinds) > 1:
            raise TrackwayError(
                f"Camera '{name}' is depth in dataset '{kinds[True]}' and colour in "
                f"'{kinds[False]}'. Give them different names, with each dataset's own `images`."
            )
    if not config.images:  # The settings below then do nothing, and the loader says so.
        return
    for dataset, by_name in cameras.items():
        depths = [name for name, camera in by_name.items() if camera.is_depth]
        if unknown := config.datasets[dataset].depth_units.keys() - depths:
            raise TrackwayError(
                f"Dataset '{dataset}': `depth_units` names '{min(unknown)}', which is none of its "
                f"depth cameras in `images`. Those are: {', '.join(depths) or 'none'}."
            )
    same_as = config.augment.same_as
    for name, other in same_as.items():
        if not {name, other} <= config.images.keys() or other in same_as:
            raise TrackwayError(
                f"`augment.same_as` cannot give '{name}' the draws of '{other}'. Name two cameras "
                f"of `images` ({', '.join(config.images)}), the second with draws of its own."
            )


def picture_box(frame_size: Any, size: Any, xp: Any = np) -> Any:
    """The (height, width, top, left) within `size` of a frame that keeps its aspect ratio.

    It rounds down in float64, as openpi does, so even the longer side may fall a pixel short.
    """
    frame, outer = (xp.astype(xp.asarray(sides), xp.float64) for sides in (frame_size, size))
    ratios = frame / outer
    inner = xp.maximum(xp.floor(frame / xp.maximum(ratios[0], ratios[1])), 1.0)
    return xp.astype(xp.concatenate([inner, (outer - inner) / 2], axis=0), xp.int32)


def choose_reduction(config: DataConfig, stored: Field, size: tuple[int, int]) -> int:
    """The largest at which even the smallest crop has as many pixels as `size` asks for.

    It is one number for all crops, so that training, validation and acting see equally sharp frames.
    """
    if not config.reduced_decoding or stored.encoding != "jpeg":
        return 1
    if config.pads_frames and -1 not in stored.shape[:2]:
        size = tuple(picture_box(stored.shape[:2], size)[:2].tolist())
    scale, (narrowest, widest) = config.augment.scale_range[0], config.augment.aspect_ratio_range
    shares = scale / math.sqrt(max(widest, 1)), scale * math.sqrt(min(narrowest, 1))
    # A mean of means is blurrier than one mean, unless the first is much the finer.
    margin = 2 if config.resize == "area" else 1
    for reduction in _REDUCTIONS:
        if all(
            side >= _JPEG_BLOCK
            and side % reduction == 0
            and round(share * side / reduction) >= margin * needed
            for side, share, needed in zip(stored.shape[:2], shares, size, strict=True)
        ):
            return reduction
    return 1
