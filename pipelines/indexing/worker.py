"""One task: read a shard once, and leave a receipt with its index and its statistics."""

import dataclasses
import logging
from pathlib import Path

from pipelines.conversion.worker import with_retries
from pipelines.indexing.dataset import Task, shard_version
from pipelines.indexing.measuring import Measures, ShardMeasurer
from pipelines.indexing.read_ahead import ReadAhead
from pipelines.indexing.work import Arrays, Work
from trackway.buckets import as_path
from trackway.data.storage.indexer import ShardIndexer
from trackway.data.storage.scan import CannotIndex, scan_shard
from trackway.data.storage.schema import Schema
from trackway.data.storage.stores import default_store, locate_folder
from trackway.errors import TrackwayError

log = logging.getLogger("trackway.index")


@dataclasses.dataclass(frozen=True)
class Job:
    """All that a worker needs. Its size does not depend on the number of shards."""

    dataset: str
    out: str
    schema: Schema
    measures: Measures


class Worker:
    """Runs tasks one after another, with one listing of the dataset."""

    def __init__(self, job: Job) -> None:
        self._job, self._work = job, Work(as_path(job.out))
        self._folder = locate_folder(job.dataset)

    def run(self, task: Task) -> None:
        """Safe to repeat. Failures go into the work folder: runners bury exceptions in logs."""

        def unless_stopped() -> None:
            if self._work.stop_reason() is None:
                self._work.write_receipt(task.key, self._read(task))

        try:
            # Our errors are final: a bucket's client has retried already, and damage was seen twice.
            with_retries(unless_stopped, lambda error: not isinstance(error, TrackwayError))
        except Exception as error:  # Each store's client has its own kinds.
            self._report(task, error)

    def _read(self, task: Task) -> Arrays:
        try:
            return self._scan(task)
        except OSError:
            raise
        except TrackwayError:  # A byte that was changed on its way here is no fault of the shard.
            return self._scan(task)
        finally:  # Neither a result nor a fault says anything of a shard that was being written.
            if shard_version(self._folder / task.stamp.name) != task.version:
                raise TrackwayError(
                    f"{self._folder / task.stamp.name} changed while it was being indexed. "
                    "Repeat the command once nothing is writing to the dataset."
                )

    def _scan(self, task: Task) -> Arrays:
        store = default_store(self._folder)
        if not isinstance(self._folder, Path):
            store = ReadAhead(store, task.stamp)
        indexer = ShardIndexer(self._job.schema)
        measurer = ShardMeasurer(self._job.schema, self._job.measures)
        # Episodes count from 0, so that the receipt outlasts a change to an earlier shard.
        for record in scan_shard(self._folder, store, task.stamp, indexer, 0):
            if task.is_measured:
                measurer.add(record, indexer.latest)
        return indexer.arrays() | measurer.arrays()

    def _report(self, task: Task, error: Exception) -> None:
        if isinstance(error, CannotIndex):
            reason = f"{error}. If TFDS reads this dataset, load it with the `stream` feed."
        elif isinstance(error, TrackwayError) and not isinstance(error, OSError):
            reason = str(error)
        else:
            reason = (
                f"Indexing stopped at {task.stamp.name}, which says nothing about its contents "
                f"({type(error).__name__}: {str(error).rstrip('.')}). Repeat the command to resume."
            )
        try:
            self._work.stop(reason)
        except Exception:  # OUT itself is full or out of reach.
            log.error("%s", reason)
