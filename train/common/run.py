"""A run's folder: its settings, statistics, metrics and checkpoints."""

import contextlib
import fnmatch
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trackway.config import describe, differences
from trackway.data.mixture import Mixture
from trackway.data.statistics import Statistics
from trackway.errors import TrackwayError
from trackway.files import PARTIAL_SUFFIX, exclusive, read_json, write_json
from trackway.policies import checkpoint as saved
from trackway.policies.weights import restore_tree, save_tree
from train.common.config import FREE_TO_CHANGE, TrainConfig
from train.common.metrics import Metrics

log = logging.getLogger("trackway.train")

RUN_VERSION = 1
_PROGRESS_FILE = "progress.json"
_STATE_FOLDER = "train_state"


class Run:
    """Making one only reads and checks. Nothing is written before `start`."""

    def __init__(self, folder: Path, config: TrainConfig) -> None:
        self.folder, self.config = folder, config
        checkpoints = saved.list_checkpoints(folder)
        self.latest = checkpoints[-1] if checkpoints else None
        self.start_step = int(self.latest.name) if self.latest else 0
        self._fingerprints: dict[str, str] = {}
        if self.latest:
            self._check_same_config(self.latest)
        elif (
            folder.exists() and not (folder / "metrics.csv").exists() and self._holds_other_files()
        ):
            raise TrackwayError(
                f"{folder} holds files, but no run. Choose another --name or --path."
            )

    def saved_statistics(self) -> dict[str, Statistics] | None:
        """A resumed run normalises as it always has."""
        return saved.read_statistics(self.latest) if self.latest else None

    @contextlib.contextmanager
    def start(self, data: Mixture) -> Iterator[Metrics]:
        self._fingerprints = data.fingerprints
        if self.latest:
            before = read_json(self.latest / _PROGRESS_FILE, RUN_VERSION)["data"]
            for name, _, _ in differences(before, data.fingerprints):
                raise TrackwayError(
                    f"Dataset '{name}' has changed since {self.folder} began, so the run cannot "
                    "resume. Restore the data, or choose another --name."
                )
        self.folder.mkdir(parents=True, exist_ok=True)
        with exclusive(self.folder):
            if self.latest != next(reversed(saved.list_checkpoints(self.folder)), None):
                raise TrackwayError(
                    f"Another process has just saved to {self.folder}. Repeat the command."
                )
            for partial in (self.folder / saved.CHECKPOINTS_FOLDER).glob(f"*{PARTIAL_SUFFIX}"):
                shutil.rmtree(partial)
            metrics = Metrics(self.folder / "metrics.csv", self.start_step)
            write_json(self.folder / saved.CONFIG_FILE, describe(self.config))
            saved.write_statistics(self.folder, data.statistics)
            if self.latest:
                log.info("Resuming %s from step %d.", self.folder, self.start_step)
            yield metrics

    def restore(self, state: Any) -> Any:
        """The latest checkpoint's training state, or `state` itself in a new run."""
        return restore_tree(self.latest / _STATE_FOLDER, state) if self.latest else state

    def save(self, step: int, state: Any, save_policy: Callable[[Path], None]) -> None:
        """The folder gets its name only once it is whole."""
        folder = self.folder / saved.CHECKPOINTS_FOLDER / str(step)
        partial = folder.with_name(f".{step}{PARTIAL_SUFFIX}")
        partial.mkdir(parents=True)
        save_policy(partial)
        save_tree(partial / _STATE_FOLDER, state)
        write_json(partial / saved.CONFIG_FILE, describe(self.config))
        write_json(
            partial / _PROGRESS_FILE, {"step": step, "data": self._fingerprints}, RUN_VERSION
        )
        self.latest = partial.rename(folder)
        if keep := self.config.keep_checkpoints:
            for old in saved.list_checkpoints(self.folder)[:-keep]:
                shutil.rmtree(old.rename(old.with_name(f".{old.name}{PARTIAL_SUFFIX}")))

    def _holds_other_files(self) -> bool:
        return not self.folder.is_dir() or any(self.folder.iterdir())

    def _check_same_config(self, checkpoint: Path) -> None:
        before = read_json(checkpoint / saved.CONFIG_FILE)
        for key, old, new in differences(before, describe(self.config)):
            if not any(fnmatch.fnmatchcase(key, free) for free in FREE_TO_CHANGE):
                raise TrackwayError(
                    f"{self.folder} was trained with {key}={old}, and this asks for {key}={new}. "
                    "Restore the setting to resume, or choose another --name."
                )
        if self.config.steps < self.start_step:
            raise TrackwayError(
                f"{self.folder} is already at step {self.start_step}, past steps={self.config.steps}. "
                "Raise `steps`, or choose another --name."
            )
        if self.config.steps != before["steps"]:
            log.warning(
                "`steps` was %d, so the learning rate now follows another curve.", before["steps"]
            )
