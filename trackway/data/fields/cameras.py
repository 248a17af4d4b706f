"""Which stored fields can be cameras, and how far their frames may shrink as they are decoded."""

import math
from dataclasses import dataclass

from trackway.config import Config
from trackway.data.config import DataConfig
from trackway.data.storage.schema import Field

_REDUCTIONS = (8, 4, 2)  # those for which a JPEG decoder has a quicker transform
_JPEG_BLOCK = 8


@dataclass(frozen=True)
class Camera(Config):
    """Where one dataset keeps a declared camera."""

    key: str
    stored: Field
    reduction: int = 1  # Decoding averages squares of this side into one pixel.

    @property
    def decoded_size(self) -> tuple[int, int] | None:
        """The height and width in which crops are taken. None where the frames differ in size."""
        height, width = self.stored.shape[:2]
        if -1 in (height, width):
            return None
        return height // self.reduction, width // self.reduction


def choose_reduction(config: DataConfig, stored: Field, size: tuple[int, int]) -> int:
    """The largest at which even the smallest crop has as many pixels as `size` asks for.

    It is one number for all crops, so that training, validation and acting see equally sharp frames.
    """
    if not config.reduced_decoding or stored.encoding != "jpeg":
        return 1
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
