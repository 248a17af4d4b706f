"""An indexing job from start to finish. `trackway index` calls `index`."""

import dataclasses
import functools
import logging
import os
from typing import TYPE_CHECKING, Any

from pipelines.conversion.dataflow_record import JobRecord
from pipelines.conversion.output import seconds_between_looks
from pipelines.conversion.run import open_launch
from pipelines.indexing.claim import Claim, locate_out
from pipelines.indexing.dataset import Dataset, Task, address_of
from pipelines.indexing.publish import publish, published_files, read_statistics
from pipelines.indexing.work import Record, Work
from pipelines.indexing.worker import Job
from trackway.data.stats.statistics import STATISTICS_FILE
from trackway.data.storage.index import index_name
from trackway.data.storage.stores import locate_folder
from trackway.errors import TrackwayError
from trackway.machine import usable_cores
from trackway.progress import watched_progress
from trackway.text import counted

if TYPE_CHECKING:
    from pipelines.conversion.pipeline import Launch

log = logging.getLogger("trackway.index")

# Receipts spare a later run the shards that have not changed. They stay if they are this small.
_KEPT_SHARE, _ALWAYS_KEPT_BYTES = 0.01, 1 << 20


@dataclasses.dataclass(frozen=True)
class Indexed:
    """What `index` did.

    Attributes:
        config: The dataset's entry for a loader's `datasets`. It has the `path`, and the `index`
            and the `split` where they are not the defaults.
        splits: The `episodes` and the `steps` of each split. Final observations count as steps.
        shards: How many shards the dataset has.
        shards_read: How many of them this call had to read.

    Examples:
        >>> from pipelines.indexing import index
        >>> indexed = index("data/demos", out="indexes/demos")
        >>> sorted(indexed.config), indexed.splits["train"]
        (['index', 'path'], {'episodes': 7, 'steps': 140})
        >>> again = index("data/demos", out="indexes/demos")
        >>> again.shards, again.shards_read
        (2, 0)
    """

    config: dict[str, str]
    splits: dict[str, dict[str, int]]
    shards: int
    shards_read: int


def index(
    dataset: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    beam_options: Any = None,
    beam_runner: Any = None,
) -> Indexed | None:
    """Index an RLDS dataset that another tool wrote, as `trackway index` does.

    It indexes every split, and measures the statistics of `train`. Calling it again resumes,
    follows changed or added shards, and replaces damaged files. It first waits for any Dataflow job
    that an earlier call left running.

    Args:
        dataset: The dataset's folder, on a disk or in a bucket.
        out: The folder for `index-<split>.zip` and `statistics.json`. By default, the dataset's
            own.
        workers: How many shards the default runner reads at once. By default, one for each core. On
            Dataflow, the most machines to use. Other runners ignore it.
        beam_options: A `PipelineOptions`, or a list of Beam's flags.
        beam_runner: A runner, in place of the one that the options name.

    Returns:
        An `Indexed`, which says what was read and how to load it. None after a Dataflow dry run.

    Raises:
        TrackwayError: `out` cannot be written or is another dataset's, a shard is damaged, or the
            job stopped. The next call does not read the finished shards again.

    Examples:
        >>> import trackway
        >>> from pipelines.indexing import index
        >>> indexed = index("data/demos", out="indexes/demos")
        >>> trackway.load({"datasets": {"demos": indexed.config}}).sizes
        {'demos': 140}
    """
    source = Dataset(str(dataset))
    work = Work(locate_out(source, None if out is None else str(out)))
    job = Job(source.address, address_of(work.out), source.schema, source.measures)
    tasks = [task for split in source.tasks.values() for task in split]

    # Beam takes seconds to import, so without options to check it waits until there is work.
    make_launch = functools.partial(_launch, job, beam_options, beam_runner, workers)
    launch = make_launch() if beam_options or beam_runner else None
    if launch and launch.is_dry_run:
        _execute(launch, job, work, tasks, workers)
        log.info(
            "Dry run: built a job graph for %s, and ran nothing.", counted(len(tasks), "shard")
        )
        return None

    if JobRecord(work.job_file).read():
        (launch or make_launch()).await_earlier_job(work.job_file)
    claim = Claim(source, work)
    with claim.taken():
        if read_statistics(work.out / STATISTICS_FILE) is None:
            log.warning(
                "%s is another tool's and stays as it is, so loaders will measure the dataset "
                "themselves. To store its statistics, give --out a new folder.",
                work.out / STATISTICS_FILE,
            )
        stale = [split for split in source.tasks if _is_stale(source, work, claim.record, split)]
        pending = _unfinished(work, [task for split in stale for task in source.tasks[split]])
        if pending:
            _read_shards(launch or make_launch(), job, work, pending, workers)
        claim.confirm()
        for split in stale:
            claim.record.splits[split] = publish(source, work, split)
            work.write_record(claim.record)
        _clear_up(work, tasks)

    config = {"path": job.dataset} | ({} if job.out == job.dataset else {"index": job.out})
    config |= {} if source.measured_split == "train" else {"split": source.measured_split}
    totals = {
        split: {name: claim.record.splits[split][name] for name in ("episodes", "steps")}
        for split in source.tasks
    }
    return Indexed(config, totals, len(tasks), len(pending))


def _launch(job: Job, options: Any, runner: Any, workers: int | None) -> "Launch":
    launch = open_launch(options, runner, workers)
    launch.check_reach(job.dataset, job.out)
    return launch


def _execute(
    launch: "Launch", job: Job, work: Work, tasks: list[Task], workers: int | None
) -> None:
    from pipelines.indexing.pipeline import build

    workers = min(workers or usable_cores(), len(tasks))
    size = sum(task.stamp.size for task in tasks)
    steps = functools.partial(build, job)
    launch.execute(steps, workers, size, job.dataset, job.out, record=work.job_file)


def _is_stale(dataset: Dataset, work: Work, record: Record, split: str) -> bool:
    """The index is read whole, because a loader may have found damage in any page of it."""
    entry = record.splits.get(split, {})
    if entry.get("key") != dataset.split_key(split):
        return True
    if entry.get("files") != published_files(dataset, work, split):
        return True
    if dataset.is_indexed_by(locate_folder(str(work.out)) / index_name(split), split):
        return False
    # Shards have changed on a file system whose times do not show it, so no receipt can be trusted.
    work.remove_receipts([task.key for task in dataset.tasks[split]])
    return True


def _unfinished(work: Work, tasks: list[Task]) -> list[Task]:
    """Those with no sound receipt. A damaged one is removed."""
    keys = sorted(work.finished() & {task.key for task in tasks})
    sound = {key for key, arrays in zip(keys, work.read_receipts(keys), strict=True) if arrays}
    work.remove_receipts(set(keys) - sound)
    return [task for task in tasks if task.key not in sound]


def _read_shards(
    launch: "Launch", job: Job, work: Work, tasks: list[Task], workers: int | None
) -> None:
    keys = {task.key for task in tasks}
    work.write_plan(tasks)
    interval = seconds_between_looks(work.out, len(tasks))
    with watched_progress(
        "Indexing", len(keys), lambda: len(keys & work.finished()), "shard", interval
    ):
        _execute(launch, job, work, tasks, workers)
    if missing := keys - work.finished():
        raise TrackwayError(
            work.stop_reason()
            or f"The job ended with {counted(len(missing), 'shard')} left and no reason recorded. "
            f"Check that its workers can write to {work.out}, and repeat the command to resume."
        )


def _clear_up(work: Work, tasks: list[Task]) -> None:
    work.tidy()
    work.remove_receipts(work.finished() - {task.key for task in tasks})
    limit = max(_ALWAYS_KEPT_BYTES, _KEPT_SHARE * sum(task.stamp.size for task in tasks))
    if work.receipt_bytes() > limit:
        work.remove_receipts(work.finished())
