"""Which checkpoint a run goes on from, and whether its settings allow it."""

import dataclasses
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from trackway import checkpoints
from trackway.config import describe, differences, with_later_defaults
from trackway.errors import TrackwayError
from trackway.files import AnyPath, NewerFormat, read_json
from trackway.policies.weights import check_readable

log = logging.getLogger("trackway.train")

RUN_VERSION = 1
DAMAGED_SUFFIX = ".damaged"


class RunConfig(Protocol):
    """What a run needs of its trainer's settings, which are a dataclass and are saved whole."""

    @property
    def steps(self) -> int: ...
    @property
    def total_steps(self) -> int: ...
    @property
    def keep_checkpoints(self) -> int | None: ...
    @property
    def tensorboard(self) -> bool: ...
    @property
    def curves(self) -> bool: ...
    @property
    def project(self) -> str | None: ...
    @property
    def debug(self) -> bool: ...

    def may_change(self, key: str) -> bool:
        """Whether a resumed run may give another value to this dotted key."""


@dataclasses.dataclass(frozen=True)
class ResumePoint:
    checkpoint: Path | None  # None in a new run
    damaged: tuple[Path, ...] = ()  # newer ones, which were passed over


def newest_whole(place: AnyPath, newest_first: Iterable[Path]) -> ResumePoint:
    faults: dict[Path, TrackwayError] = {}
    for checkpoint in newest_first:
        try:
            _check_whole(checkpoint)
        except NewerFormat:
            raise
        except TrackwayError as fault:
            faults[checkpoint] = fault
            continue
        for path, cause in faults.items():
            log.warning(
                "Checkpoint %s of %s is damaged, so the run goes back to step %s. %s",
                *(path.name, place, checkpoint.name, cause),
            )
        return ResumePoint(checkpoint, tuple(faults))
    for cause in faults.values():
        raise TrackwayError(
            f"Every checkpoint of {place} is damaged. {cause} To start again, choose another --name."
        )
    return ResumePoint(None)


def name_when_set_aside(checkpoint: AnyPath) -> str:
    """One that is free, and that no run takes for a checkpoint's."""
    name = checkpoint.name + DAMAGED_SUFFIX
    while checkpoint.with_name(name).exists():
        name += DAMAGED_SUFFIX
    return name


def check_same_config(place: AnyPath, checkpoint: Path, config: RunConfig) -> None:
    before: Any = with_later_defaults(read_json(checkpoint / checkpoints.CONFIG_FILE), config)
    for key, old, new in differences(before, describe(config)):
        if not config.may_change(key):
            raise TrackwayError(
                f"{place} was trained with {key}={old}, and this asks for {key}={new}. "
                "Restore the setting to resume, or choose another --name."
            )
    if config.steps != before["steps"] and config.total_steps < int(checkpoint.name):
        raise TrackwayError(
            f"{place} is already at step {checkpoint.name}, past steps={config.steps}. "
            "Raise `steps`, or choose another --name."
        )
    has_schedule = "optimizer" in before or before.get("schedule") == "cosine"
    if config.steps != before["steps"] and has_schedule:
        log.warning(
            "`steps` was %d, so the learning rate now follows another curve.", before["steps"]
        )


def _check_whole(checkpoint: Path) -> None:
    has_checksums = checkpoints.verify_checksums(checkpoint)
    checkpoints.read_saved_spec(checkpoint)
    checkpoints.read_statistics(checkpoint)
    read_json(checkpoint / checkpoints.PROGRESS_FILE, RUN_VERSION)
    if not has_checksums:
        read_json(checkpoint / checkpoints.CONFIG_FILE)
        check_readable(checkpoint / checkpoints.STATE_FOLDER)
