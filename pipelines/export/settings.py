"""What an export writes. docs/exporting.md describes each setting."""

from dataclasses import dataclass
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from trackway.config import Config, changed_settings

_FOR_LEROBOT = ("state", "environment_state", "action", "task", "video")


@dataclass(frozen=True)
class ExportSettings(Config):
    format: Literal["lerobot", "rlds"]
    splits: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    exclude_labels: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()  # fields, as in a conversion
    fps: PositiveFloat | None = None
    language: str | None = None
    last_action: Literal["recorded", "real", "filler"] = "recorded"
    state: tuple[str, ...] = ()
    environment_state: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    task: str = ""  # where a step has no instruction
    video: bool = False
    shard_bytes: PositiveInt | None = None

    def __post_init__(self) -> None:
        idle = [name for name in changed_settings(self) if name in _FOR_LEROBOT]
        if idle and self.format != "lerobot":
            raise ValueError(
                f"--{idle[0].replace('_', '-')} is for LeRobot, and RLDS keeps each field as it is. "
                "Drop it."
            )
