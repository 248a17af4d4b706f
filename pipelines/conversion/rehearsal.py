"""Converts a few episodes, and scales what they cost to the whole job."""

import collections
import dataclasses
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipelines.conversion import trial
from pipelines.conversion.fault import Fault
from pipelines.conversion.run import Conversion
from pipelines.conversion.settings import Settings
from pipelines.conversion.work import Plan, Planned, Task
from pipelines.sources.listing import Listing
from trackway.buckets import is_remote
from trackway.config import parse, to_json_data
from trackway.errors import TrackwayError
from trackway.files import read_json
from trackway.text import counted, in_bytes

_TASKS_SAMPLED = 4
# Small episodes share their requests and a task's fixed costs, so several are taken together.
_BYTES_IN_A_RUN = 8 << 20
# Beside its shards a task writes a receipt. It looks for a stop and for that receipt, which the
# launcher then fetches.
_TASK_WRITES, _TASK_READS = 1, 3
_JOB_WRITES, _JOB_READS = 5, 8  # the plan and the metadata, without the indexes; the listings


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What `rehearse` expects a conversion to take. Printing it gives a summary.

    It leaves out the episodes that are converted already.

    Attributes:
        episodes: How many episodes are to be converted.
        tasks: How many tasks they make. No more workers than this can be kept busy.
        rehearsed: How many episodes the estimate rests on.
        output_bytes: The size of the shards.
        worker_hours: The work, on cores like this machine's that read the source as fast as it
            does. Starting the workers and uploading the shards are not counted.
        worker_memory_bytes: The peak memory of one worker process.
        idle_memory_bytes: The part of that memory which a worker holds before its first task.
        largest_episode_bytes: The stored size of the largest rehearsed episode.
        source_requests: The workers' requests to the source. It is 0 for a local source.
        source_bytes: What those requests fetch.
        output_writes: The requests that write to `out`. It is 0 for a local folder.
        output_reads: The requests that read or list `out`.
        faults: What is wrong with each rehearsed episode that is bad.

    Examples:
        >>> from pipelines.conversion import rehearse
        >>> estimate = rehearse("demos.hdf5", "data/planned")
        >>> estimate.episodes, estimate.tasks, estimate.source_requests
        (10, 1, 0)
        >>> estimate.worker_hours < 1 and not estimate.faults
        True
    """

    episodes: int = 0
    tasks: int = 0
    rehearsed: int = 0
    output_bytes: int = 0
    worker_hours: float = 0.0
    worker_memory_bytes: int = 0
    idle_memory_bytes: int = 0
    largest_episode_bytes: int = 0
    source_requests: int = 0
    source_bytes: int = 0
    output_writes: int = 0
    output_reads: int = 0
    faults: Sequence[Fault] = ()

    def __str__(self) -> str:
        if not self.episodes:
            return "Every episode is converted already, so there is nothing to rehearse."
        requests = [
            *[f"{self.source_requests:,} to the source, for {in_bytes(self.source_bytes)}"]
            * bool(self.source_requests),
            *[f"{self.output_writes:,} writes and {self.output_reads:,} reads in OUT"]
            * bool(self.output_writes),
        ]
        hours = np.format_float_positional(self.worker_hours, 2, fractional=False, trim="-")
        lines = [
            f"Rehearsed {self.rehearsed:,} of {counted(self.episodes, 'episode')}, and wrote "
            f"nothing. The whole job has {counted(self.tasks, 'task')}. Expect:",
            f"  Output size    {in_bytes(self.output_bytes)}",
            f"  Worker-hours   {hours}, on cores like this machine's",
            f"  Worker memory  {in_bytes(self.worker_memory_bytes)}: {in_bytes(self.idle_memory_bytes)} "
            f"when idle, and episodes of up to {in_bytes(self.largest_episode_bytes)}",
            f"  Requests       {'; '.join(requests) or 'none, since both folders are local'}",
        ]
        if self.faults:
            lines.append(f"Of those, {len(self.faults)} would stop a job without --skip-bad:")
            lines += [f"  {fault}" for fault in self.faults[:5]]
        return "\n".join(lines)


def rehearse(
    source: Any,
    out: Any,
    settings: Settings | Mapping[str, Any] | None = None,
    *,
    format: str | Path | None = None,
    skip_bad: bool = False,
) -> Estimate:
    """Estimate what a conversion will take, as `trackway convert --rehearse` does.

    It plans the whole job, and converts a few episodes from all over it in a worker process.

    Args:
        source: A raw file or a folder, as for `convert`.
        out: The dataset's folder. It is read, to leave out the episodes that it has, and is never
            written.
        settings: As for `convert`.
        format: As for `convert`.
        skip_bad: As for `convert`.

    Returns:
        An `Estimate` of the output's bytes, the worker-hours, a worker's memory and the requests.

    Raises:
        TrackwayError: `convert` would refuse to start, or every rehearsed episode is bad.

    Examples:
        >>> from pipelines.conversion import rehearse
        >>> print(rehearse("demos.hdf5", "data/planned"))
        Rehearsed 10 of 10 episodes, and wrote nothing. The whole job has 1 task. Expect:
          Output size    ... kB
          Worker-hours   ..., on cores like this machine's
          Worker memory  ...
          Requests       none, since both folders are local
    """
    conversion = Conversion(source, out, settings, format, skip_bad)
    plan, pending = conversion.plan_only()
    if not (weights := _weights(plan, pending, conversion.listing)):
        return Estimate()
    runs = _sample(plan, pending, weights)
    with tempfile.TemporaryDirectory(prefix="trackway-rehearsal-") as folder:
        job = dataclasses.replace(conversion.job(plan), out=folder, skip_bad=True, cache="")
        measured = _measure(trial.Trial(job, runs))
    if not measured.written:
        raise TrackwayError(f"Every rehearsed episode is bad. The first: {measured.faults[0]}")
    scale = sum(weights.values()) / sum(weights[key] for key in measured.written)
    writes = sum(len(task.shards) + _TASK_WRITES for task in pending) + _JOB_WRITES
    writes += len({episode.split for episode in plan.episodes})
    reads = _TASK_READS * len(pending) + len(plan.tasks) - len(pending) + _JOB_READS
    return Estimate(
        episodes=len(weights),
        tasks=len(pending),
        rehearsed=sum(map(len, runs)),
        output_bytes=round(scale * measured.output_bytes),
        worker_hours=scale * measured.seconds / 3600,
        worker_memory_bytes=measured.peak_memory,
        idle_memory_bytes=measured.idle_memory,
        largest_episode_bytes=measured.largest_episode_bytes,
        source_requests=round(scale * measured.source_requests),
        source_bytes=round(scale * measured.source_bytes),
        output_writes=writes * is_remote(conversion.out),
        output_reads=reads * is_remote(conversion.out),
        faults=measured.faults,
    )


def _weights(plan: Plan, pending: Sequence[Task], listing: Listing) -> dict[int, float]:
    """How large each unconverted episode is beside the others: by its steps, or else by its file."""
    ids = {key for task in pending for key in task.episodes}
    episodes = [episode for episode in plan.episodes if episode.id in ids]
    if all(episode.steps for episode in episodes):
        return {episode.id: episode.steps or 0 for episode in episodes}
    counts = collections.Counter(episode.file for episode in plan.episodes)
    shares = {file: max(1, listing.size_of(file)) / count for file, count in counts.items()}
    return {episode.id: shares[episode.file] for episode in episodes}


def _sample(
    plan: Plan, pending: Sequence[Task], weights: Mapping[int, float]
) -> list[list[Planned]]:
    """The start of a few evenly spaced tasks, and the largest episode, which sets the memory."""
    episodes = {episode.id: episode for episode in plan.episodes}
    tasks = [task for task in pending if task.episodes]
    runs = []
    for place in np.unique(np.linspace(0, len(tasks) - 1, _TASKS_SAMPLED).round().astype(int)):
        members = [episodes[key] for key in tasks[place].episodes]
        totals = np.cumsum([plan.contents.estimate_bytes(episode) for episode in members])
        runs.append(members[: np.searchsorted(totals, _BYTES_IN_A_RUN) + 1])
    largest = episodes[max(weights, key=weights.__getitem__)]
    is_covered = any(weights[e.id] == weights[largest.id] for run in runs for e in run)
    return runs if is_covered else [*runs, [largest]]


def _measure(request: trial.Trial) -> trial.Measured:
    """In a new process, whose memory is a worker's and not the launcher's."""
    done = subprocess.run(
        [sys.executable, "-P", "-c", f"from {trial.__name__} import main; main()"],
        input=json.dumps(to_json_data(request)),
        stderr=subprocess.PIPE,
        text=True,
    )
    if done.returncode < 0:
        raise TrackwayError(
            f"The rehearsal's worker died (signal {-done.returncode}), perhaps for lack of memory. "
            "Rehearse on a larger machine, or make the episodes smaller."
        )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
        raise TrackwayError(f"The rehearsal stopped: {cause}")
    return parse(trial.Measured, read_json(Path(request.job.out, trial.RESULT_FILE)))
