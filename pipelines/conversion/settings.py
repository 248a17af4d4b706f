"""What a conversion stores. docs/converting.md describes each setting."""

import dataclasses
import fnmatch
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field as Range
from pydantic import PositiveFloat, PositiveInt

from pipelines.sources.reader import Request
from trackway.config import Config
from trackway.errors import TrackwayError

LANGUAGE = "language_instruction"


@dataclass(frozen=True)
class ImageSettings(Config):
    size: tuple[PositiveInt, PositiveInt] | None = None  # height, width
    color_order: Literal["rgb", "bgr"] | None = None  # of the source; the dataset is always RGB
    flip: Literal["none", "vertical", "horizontal", "rotate_180"] | None = None
    encoding: Literal["jpeg", "png", "numbers"] | None = None  # the last: it is no camera
    quality: Annotated[int, Range(ge=1, le=100)] | None = None
    float_max: Literal[1, 255] | None = None  # the value of white in float frames


@dataclass(frozen=True)
class Limits(Config):
    """Far above real data. They turn a corrupt size into a quick refusal."""

    episode_steps: PositiveInt = 10_000_000
    # A protobuf message, and so an RLDS episode, must stay under 2 GiB.
    episode_bytes: Annotated[int, Range(gt=0, lt=1 << 31)] = (1 << 31) - (1 << 20)
    fields: PositiveInt = 4096
    field_values: PositiveInt = 1 << 22
    image_side: PositiveInt = 16_384


@dataclass(frozen=True)
class Settings(Config):
    observation: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    rename: dict[str, str] = field(default_factory=dict)
    chunk: PositiveInt | None = None
    scales: tuple[PositiveInt, ...] = ()
    delta_fields: tuple[str, ...] = ()
    val_fraction: Annotated[float, Range(ge=0, lt=1)] = 0.0
    images: dict[str, ImageSettings] = field(default_factory=dict)  # by camera name or glob
    options: dict[str, Any] = field(default_factory=dict)  # the format's own
    limits: Limits = Limits()
    shard_bytes: PositiveInt | None = None
    fps: PositiveFloat | None = None

    @property
    def always_has_language(self) -> bool:
        """Whether `keep` asks for the instruction, which some episodes may lack."""
        return LANGUAGE in self.keep and LANGUAGE not in self.rename

    @property
    def request(self) -> Request:
        """What a reader is told. The instruction is no field for it to keep."""
        keep = tuple(key for key in self.keep if key != LANGUAGE or not self.always_has_language)
        return Request(self.observation, self.action, keep, self.exclude, self.fps)

    def __post_init__(self) -> None:
        if len(set(self.scales)) < len(self.scales):
            raise TrackwayError(f"`scales` repeats a value: {list(self.scales)}. Give each once.")

    def for_camera(self, name: str) -> ImageSettings:
        """Merge the entries that match a camera. Its exact name overrides any glob."""
        merged: dict[str, Any] = {}
        for pattern in sorted(self.images, key=lambda pattern: (pattern == name, pattern != "*")):
            if pattern == name or fnmatch.fnmatchcase(name, pattern):
                entry = dataclasses.asdict(self.images[pattern])
                merged |= {key: value for key, value in entry.items() if value is not None}
        return ImageSettings(**merged)


# These decide how the work is done and when it is refused, never what an episode holds.
FREE_TO_CHANGE = ("limits", "shard_bytes")
