"""What `trackway export` leaves for the readers, so that converting it gives the same episodes."""

from dataclasses import dataclass

from trackway.config import Config

EXPORT_FORMAT = "export"  # an RLDS export's, in its manifest

# The rest is of a LeRobot export.
LAYOUT_FILE, LAYOUT_VERSION = "meta/trackway.json", 1
FINAL_STEPS = "final_steps"  # a folder like `data`, with each episode's filler step as a row
HAS_FINAL_STEP = "has_final_step"  # a column of meta/episodes
DONE, TRUNCATED = "next.done", "next.truncated"


@dataclass(frozen=True)
class Placed(Config):
    """Where a step field went."""

    feature: str
    shape: tuple[int, ...]  # as it was stored


@dataclass(frozen=True)
class Layout(Config):
    """What LeRobot's own metadata cannot say."""

    steps: dict[str, Placed]  # by the key in RLDS
    episode: dict[str, str]  # columns of meta/episodes, with their dtypes
    joined: list[str]  # features that only repeat others
    has_instructions: bool
    has_timestamps: bool  # whether the step field `timestamp` is in seconds
