"""One task: read its episodes, and write their shards, index and statistics in a single pass."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from pipelines.conversion.fault import Fault
from pipelines.conversion.settings import Settings
from pipelines.conversion.source import Rejected, Source, refusal
from pipelines.conversion.steps import Steps
from pipelines.conversion.work import (
    Contents,
    Planned,
    Receipt,
    Receipts,
    Task,
    Work,
    Written,
    shard_name,
)
from pipelines.sources.formats import Format
from pipelines.sources.listing import absolute
from trackway.buckets import is_remote
from trackway.data.stats.statistics import Accumulator
from trackway.data.storage import records
from trackway.data.storage.examples import Column, encode_record
from trackway.data.storage.indexer import ShardIndexer, ShardStamp
from trackway.data.storage.pieces import Record
from trackway.data.storage.schema import OBSERVATION, OWN_METADATA
from trackway.errors import MachineFailure
from trackway.files import AnyPath, atomic_file
from trackway.transfers import StoreFailure

_RETRY_DELAYS = (0.1, 2.0)


@dataclass(frozen=True)
class Job:
    """All that a worker needs. Its size does not depend on the number of files."""

    root: str
    out: str
    format: Format
    settings: Settings
    contents: Contents
    skip_bad: bool
    cache: str = ""  # the launcher's folder of fetched ranges, which workers on its machine share


Assignment = tuple[Task, list[Planned]]


class _BadEpisodes(Exception):
    def __init__(self, faults: list[Fault]) -> None:
        super().__init__(refusal(faults))
        self.faults = faults


def assignments(out: str) -> Iterator[Assignment]:
    work = Work(absolute(out))
    plan, finished = work.read_plan(), work.finished()
    assert plan is not None
    episodes = {episode.id: episode for episode in plan.episodes}
    for task in plan.tasks:
        if task.number not in finished:
            yield task, [episodes[number] for number in task.episodes]


def with_retries(task: Callable[[], None], may_pass: Callable[[Exception], bool]) -> None:
    """Run a task again after each error that `may_pass`, until its tries are spent."""
    for delay in _RETRY_DELAYS:
        try:
            return task()
        except Exception as error:
            if not may_pass(error):
                raise
        time.sleep(delay)
    return task()


def run_task(work: Receipts, number: int, write: Callable[[], None]) -> None:
    """Unless it is finished already. Failures go into the work folder: runners bury exceptions in logs."""

    def unless_finished() -> None:
        if not work.is_stopped() and not work.is_finished(number):
            write()

    def may_pass(error: Exception) -> bool:  # A request to a store has had its tries.
        return isinstance(error, OSError | MemoryError) and not isinstance(error, StoreFailure)

    try:
        with_retries(unless_finished, may_pass)
    except _BadEpisodes as bad:
        work.stop(number, bad.faults)
    except (OSError, MemoryError) as error:
        _report(work, number, error)


def _report(work: Receipts, number: int, error: Exception) -> None:
    reason = str(error)
    if not isinstance(error, MachineFailure):  # which names its own remedy
        reason = f"{type(error).__name__}: {reason.rstrip('.')}. Repeat the command to resume."
    try:
        work.stop(number, error=reason)
    except OSError:  # OUT itself is full or out of reach, so only the runner can pass it on.
        raise error from None


class Worker:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._work = Work(absolute(job.out))
        self.source = Source(job.root, job.format, job.settings, job.cache)

    def run(self, task: Task, episodes: list[Planned]) -> None:
        """Safe to repeat."""
        run_task(self._work, task.number, lambda: self._write(task, episodes))

    def close(self) -> None:
        self.source.close()

    def _write(self, task: Task, episodes: list[Planned]) -> None:
        job, schema = self._job, self._job.contents.schema
        paths = {
            s: self._work.out / shard_name(job.format.name, s, i) for s, i in task.shards.items()
        }
        indexers = {split: ShardIndexer(schema) for split in paths}
        statistics = Accumulator()
        written: list[Written] = []
        rejected: dict[int, Fault] = {}
        with contextlib.ExitStack() as stack:
            files = {split: stack.enter_context(atomic_file(path)) for split, path in paths.items()}
            for episode in episodes:
                try:
                    if rejected and not job.skip_bad:
                        # The build must stop, and a quick look at the rest names their faults too.
                        self.source.steps(episode.file, episode.name, job.contents, preview=True)
                    else:
                        shard = files[episode.split], indexers[episode.split]
                        written.append(self._append(episode, *shard, statistics))
                except Rejected as rejection:
                    rejected[episode.id] = rejection.fault
            if rejected and not job.skip_bad:
                raise _BadEpisodes(list(rejected.values()))
            sizes = {split: file.tell() for split, file in files.items()}
        arrays = {f"statistics/{name}": array for name, array in statistics.export().items()}
        for split, indexer in indexers.items():
            arrays |= {f"index/{split}/{name}": array for name, array in indexer.arrays().items()}
        stamps = {s: stamp_written(path, len(indexers[s]), sizes[s]) for s, path in paths.items()}
        self._work.write_receipt(task.number, Receipt(stamps, written, rejected), arrays)

    def _append(
        self, episode: Planned, file: IO[bytes], indexer: ShardIndexer, statistics: Accumulator
    ) -> Written:
        """In a frame of its own, so that the episode is freed before the next is read."""
        contents = self._job.contents
        steps = self.source.steps(episode.file, episode.name, contents)
        record, offset = _record(episode, steps), file.tell() + records.HEADER_BYTES
        indexer.add(record, offset, records.write_record(file, record), episode.id)
        if episode.split == "train":
            self._measure(statistics, steps)
        ending = steps.length, steps.has_filler, steps.terminated
        also_unused = [name for name in steps.unused if name not in contents.unused_fields]
        remarks = steps.warnings, steps.conventions, also_unused
        return Written(episode.id, *ending, steps.digest, steps.fps, *remarks)

    def _measure(self, statistics: Accumulator, steps: Steps) -> None:
        numbers = steps.numbers
        statistics.add_episode(numbers, steps.has_filler)
        for name in steps.delta_fields:
            statistics.add_deltas(name, numbers[OBSERVATION + name], self._job.settings.scales)


def stamp_written(path: AnyPath, episodes: int, size: int) -> ShardStamp:
    """Asking a store for the time would take another request."""
    return (
        ShardStamp(path.name, episodes, size, 0)
        if is_remote(path)
        else ShardStamp.of(path, episodes)
    )


def serialize(episode: Planned, steps: Steps) -> bytes:
    return _record(episode, steps)[:]


def _record(episode: Planned, steps: Steps) -> Record:
    metadata: tuple[Column, ...] = (
        np.array([episode.id]),
        np.array([steps.has_filler]),
        [episode.file.encode()],
        [episode.name.encode()],
    )
    columns = {f"steps/{key}": (field, steps.columns[key]) for key, field in steps.fields.items()}
    columns |= steps.metadata
    columns |= {
        key: (f, value) for (key, f), value in zip(OWN_METADATA.items(), metadata, strict=True)
    }
    return encode_record(columns)
