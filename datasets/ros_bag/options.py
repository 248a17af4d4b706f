"""The format's settings. docs/ros.md describes each."""

from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from pipelines.sources import Reader


@dataclass(frozen=True)
class BagOptions(Reader.Options):
    """How a recording is sampled, cut into episodes and opened."""

    clock: Literal["receive", "header"] = "receive"
    max_age: PositiveFloat | dict[str, PositiveFloat] | None = None  # seconds, or by topic
    action_lead: NonNegativeFloat = 0.0  # seconds
    gap: PositiveFloat | None = None  # seconds
    marker: str | None = None
    stop_words: tuple[str, ...] = ("stop", "end", "done")
    max_seconds: PositiveFloat | None = None
    trajectory_point: Literal["first", "last"] = "last"
    definitions: tuple[str, ...] = ()  # .msg files, or folders of them
    join_parts: bool | None = None  # of numbered files that no metadata.yaml lists
    salvage: bool = False
