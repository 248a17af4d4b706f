"""A run's folder: its settings, statistics, metrics and checkpoints."""

import contextlib
import logging
import shutil
import tempfile
import urllib.parse
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from trackway import buckets
from trackway import checkpoints as saved
from trackway.config import describe, differences, parse, to_json_data
from trackway.data.config import Order
from trackway.data.pins import Pin
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.edits import Edits
from trackway.errors import TrackwayError
from trackway.files import PARTIAL_SUFFIX, AnyPath, atomic_file, exclusive, read_json, write_json
from trackway.policies.weights import restore_tree, save_tree
from train.distributed import devices, hosts
from train.runs.curves import Curves
from train.runs.dashboards import TensorBoard, WeightsAndBiases
from train.runs.metrics import METRICS_FILE, Metrics
from train.runs.mirror import Mirror
from train.runs.provenance import record_start
from train.runs.resuming import (
    RUN_VERSION,
    RunConfig,
    check_same_config,
    name_when_set_aside,
    newest_whole,
)

log = logging.getLogger("trackway.train")

C = TypeVar("C", bound=RunConfig)


class Run(Generic[C]):
    """Making one only reads and checks. Nothing is written before `start`, nor by other processes.

    Attributes:
        open_window: Metrics that are not yet logged, as JSON data. Checkpoints keep them, so that
            a resumed run logs what an unbroken one would.
    """

    def __init__(self, place: AnyPath, config: C) -> None:
        place = buckets.as_path(place)
        self.place, self.config = place, config
        self._mirror: Mirror | None = None
        if isinstance(place, Path) and not config.debug:
            self.folder = place  # always on the local disk
        else:
            self.folder = Path(tempfile.mkdtemp(prefix="trackway-run-")) / (place.name or "run")
            self.folder.mkdir()
            self._cleanup = self._remove_when_done()
            self._mirror = None if config.debug else Mirror(place, self.folder)
        point = newest_whole(place, self._newest_first())
        self.latest, self._damaged = point.checkpoint, point.damaged
        self.start_step = int(self.latest.name) if self.latest else 0
        if len(set(hosts.gather(self.start_step % (1 << 31)).tolist())) > 1:
            raise TrackwayError(
                f"The processes find different checkpoints in {place}. "
                "Give a --path that all of them share, such as a bucket."
            )
        self._progress: dict[str, Any] = {"id": uuid.uuid4().hex}
        self._outputs: list[Any] = []
        self._edits: dict[str, Edits] = {}
        if self.latest:
            check_same_config(place, self.latest, config)
            self._progress = read_json(self.latest / saved.PROGRESS_FILE, RUN_VERSION)
        elif self._holds_other_files():
            raise TrackwayError(
                f"{place} holds files, but no run. Choose another --name or --path."
            )
        self.open_window: Mapping[str, Any] = self._progress.pop("window", {})
        devices.warn_of_unused_gpus()

    def saved_statistics(self) -> dict[str, Statistics] | None:
        """A resumed run normalises as it always has."""
        return saved.read_statistics(self.latest) if self.latest else None

    def pin(self, purpose: str) -> Pin:
        """What the run's loader for this purpose began with. All of its loaders share their shards."""
        pins = self._progress.get("pins", {})
        if purpose in pins:
            return parse(Pin, pins[purpose])
        # A run from before pins drew in the global order, which was then the only one.
        order: Order | None = "global" if self.latest else None
        if pins:
            first = parse(Pin, next(iter(pins.values())))
            return Pin(first.datasets, order, streams=first.streams)
        return Pin(order=order, selections=dict(self._progress.get("data", {})))

    def keep_pin(self, purpose: str, pin: Pin) -> None:
        self._progress.setdefault("pins", {})[purpose] = to_json_data(pin)

    def keep_edits(self, edits: Mapping[str, Edits]) -> None:
        """The run gets a copy of each dataset's, since people go on editing while it trains."""
        for name, read in edits.items():
            if self._edits.setdefault(name, read).episodes != read.episodes:
                raise TrackwayError(
                    f"The edits of '{name}' changed while the run was opening its data. "
                    "Repeat the command."
                )

    def has_streamed(self) -> bool:
        """Whether it began on the `stream` feed, as remote data with no index does."""
        if pins := self._progress.get("pins"):
            return any(pin.get("streams") for pin in pins.values())
        if not self.latest:
            return False
        datasets = read_json(self.latest / saved.CONFIG_FILE).get("data", {}).get("datasets", {})
        return any(buckets.is_remote(d["path"]) for d in datasets.values() if d.get("weight", 1))

    def check_same_data(self, fingerprints: Mapping[str, str]) -> None:
        """A fingerprint may go on, after spaces, with other forms that a run may have saved it in."""
        before = self._progress.setdefault("data", fingerprints)
        for name, old, new in differences(before, fingerprints):
            if old and new and old.split()[0] in new.split():
                continue
            if (copy := self.place / _edits_file(name)).exists():
                raise TrackwayError(
                    f"The input '{name}' or its edits have changed since {self.place} began, so the "
                    f"run cannot resume. Give it the edits that it began with, as in "
                    f"--config.data.datasets.{name}.edits={copy}, or choose another --name."
                )
            if name in self._edits:
                raise TrackwayError(
                    f"{self.place} began without edits of '{name}', and with them its data is not the "
                    "same. Drop `edits` to resume, or choose another --name."
                )
            raise TrackwayError(
                f"The input '{name}' has changed since {self.place} began, so the run cannot "
                "resume. Restore it, or choose another --name."
            )

    def restore(self, state: Any) -> Any:
        """The latest checkpoint's training state, or `state` itself in a new run."""
        return restore_tree(self.latest / saved.STATE_FOLDER, state) if self.latest else state

    @contextlib.contextmanager
    def start(self, statistics: Mapping[str, Statistics]) -> Iterator[None]:
        hosts.gather(0)  # All have read what they need.
        with contextlib.ExitStack() as stack:
            if hosts.is_first():
                self._open(stack, statistics)
            yield

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for output in self._outputs if values else ():
            output.log(step, values)
        if self._mirror and hosts.is_first():
            self._mirror.copy_files(at_once=False)

    @contextlib.contextmanager
    def showing_media(self, step: int) -> Iterator[None]:
        """Send Weights & Biases the pictures and videos that the block writes into the folder."""
        before = self._media()
        yield
        written = [path for path, stamp in self._media().items() if stamp != before.get(path)]
        for output in self._outputs if written else ():
            if isinstance(output, WeightsAndBiases):
                output.log_media(step, written)

    def save(self, step: int, state: Any, save_policy: Callable[[Path], None]) -> None:
        """The folder gets its name only once it is whole."""
        is_saved = self.latest and int(self.latest.name) >= step
        if is_saved or self.config.debug or not hosts.is_first():
            return
        folder = self.folder / saved.CHECKPOINTS_FOLDER / str(step)
        partial = folder.with_name(f".{step}{PARTIAL_SUFFIX}")
        partial.mkdir(parents=True)
        save_policy(partial)
        save_tree(partial / saved.STATE_FOLDER, state)
        write_json(partial / saved.CONFIG_FILE, describe(self.config))
        progress = {"step": step} | ({"window": self.open_window} if self.open_window else {})
        write_json(partial / saved.PROGRESS_FILE, self._progress | progress, RUN_VERSION)
        saved.write_checksums(partial)
        self.latest, keep = partial.rename(folder), self.config.keep_checkpoints
        saved.write_statistics(self.folder, saved.read_statistics(folder))  # Running ones change.
        if self._mirror:
            self._mirror.copy_checkpoint(folder, keep)
            keep = 1
        for old in saved.list_checkpoints(self.folder)[:-keep] if keep else ():
            if not (self._mirror and self._mirror.is_waiting(old)):
                shutil.rmtree(old.rename(old.with_name(f".{old.name}{PARTIAL_SUFFIX}")))

    def _media(self) -> dict[Path, tuple[int, int]]:
        paths = sorted([*self.folder.glob("*.png"), *self.folder.glob("*.mp4")])
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}

    def _remove_when_done(self) -> weakref.finalize:
        return weakref.finalize(self, shutil.rmtree, self.folder.parent, ignore_errors=True)

    @contextlib.contextmanager
    def _mirrored(self, mirror: Mirror) -> Iterator[None]:
        """However the run ends, its temporary folder stays unless the bucket has all of it."""
        mirror.begin()
        self._cleanup.detach()
        is_failing = True
        try:
            mirror.copy_files()
            yield
            is_failing = False
        finally:
            mirror.finish(is_failing)
            if mirror.has_everything:
                self._cleanup = self._remove_when_done()

    def _newest_first(self) -> Iterator[Path]:
        yield from reversed(saved.list_checkpoints(self.folder))
        if self._mirror:
            yield from self._mirror.earlier_checkpoints()

    def _open(self, stack: contextlib.ExitStack, statistics: Mapping[str, Statistics]) -> None:
        folder, config = self.folder, self.config
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(exclusive(folder))
        newest_at_first = next(iter(self._damaged), self.latest)
        if newest_at_first != next(reversed(saved.list_checkpoints(folder)), None):
            raise TrackwayError(f"Another process has just saved to {folder}. Repeat the command.")
        for damaged in self._damaged:
            kept = damaged.rename(damaged.with_name(name_when_set_aside(damaged)))
            name = self._mirror.set_aside(damaged.name) if self._mirror else kept.name
            log.info("Checkpoint %s is kept as %s.", damaged.name, name)
        for partial in (folder / saved.CHECKPOINTS_FOLDER).glob(f"*{PARTIAL_SUFFIX}"):
            shutil.rmtree(partial)
        metrics = Metrics(folder / METRICS_FILE, self.start_step)
        self._outputs = [metrics]
        write_json(folder / saved.CONFIG_FILE, describe(config))
        saved.write_statistics(folder, statistics)
        for name, edits in self._edits.items():
            with atomic_file(folder / _edits_file(name)) as file:
                file.write(edits.as_text().encode())
        record_start(folder, self.start_step)
        if self._mirror:
            stack.enter_context(self._mirrored(self._mirror))

        def add(output: Any) -> None:
            self._outputs.append(stack.enter_context(contextlib.closing(output)))

        if config.curves and not config.debug:
            add(Curves(folder, self.place.name, metrics))
        if config.tensorboard:
            add(TensorBoard(folder, self.start_step))
        if config.project and not config.debug:
            identity = config.project, self.place.name, self._progress["id"]
            add(WeightsAndBiases(folder, *identity, describe(config)))
        log.info("Devices: %s.", devices.describe_devices())
        if self.latest:
            log.info("Resuming %s from step %d.", self.place, self.start_step)

    def _holds_other_files(self) -> bool:
        if self._mirror:
            return self._mirror.holds_other_files
        if not self.folder.exists() or (self.folder / METRICS_FILE).exists():
            return False
        return not self.folder.is_dir() or any(self.folder.iterdir())


def _edits_file(dataset: str) -> str:
    return f"edits-{urllib.parse.quote(dataset, safe='')}.json"
