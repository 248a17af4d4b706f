"""A worker that converts a few episodes and measures itself. A rehearsal runs it as a program.

It reads a `Trial` from standard input, and writes a `Measured` into the trial's folder.
"""

import dataclasses
import json
import resource
import sys
import time
from pathlib import Path

from pipelines.conversion.fault import Fault
from pipelines.conversion.run import quiet_root_logger
from pipelines.conversion.work import Planned, Task, Work
from pipelines.conversion.worker import Job, Worker
from pipelines.sources.range_cache import range_cache
from trackway.config import Config, parse, to_json_data
from trackway.errors import TrackwayError, run_command
from trackway.files import make_folder, write_json

RESULT_FILE = "measured.json"


@dataclasses.dataclass(frozen=True)
class Trial(Config):
    """A job whose `out` is a temporary folder, and the runs of neighbouring episodes to convert."""

    job: Job
    runs: list[list[Planned]]


@dataclasses.dataclass(frozen=True)
class Measured(Config):
    """Totals over a trial's runs."""

    written: list[int]  # episode ids
    faults: list[Fault]
    output_bytes: int
    largest_episode_bytes: int
    seconds: float
    source_requests: int
    source_bytes: int
    idle_memory: int
    peak_memory: int


def measure(trial: Trial) -> Measured:
    """Convert each run as a task of its own."""
    with quiet_root_logger():
        import pipelines.conversion.pipeline  # noqa: F401 (A real worker holds Beam too.)

    work = Work(Path(trial.job.out))
    make_folder(work.folder)
    trial.job.format.reader  # noqa: B018 (It imports the reader.)
    idle = _peak_memory()
    # A worker loads its libraries and compiled code once, however many tasks follow.
    _convert(trial.job, work, len(trial.runs), trial.runs[0][:1])
    start = time.perf_counter()
    counts = [_convert(trial.job, work, *numbered) for numbered in enumerate(trial.runs)]
    seconds = time.perf_counter() - start
    receipts = work.read_receipts(range(len(trial.runs)))
    sizes = {key: size for n in receipts for key, size in work.record_sizes(n).items()}
    return Measured(
        written=list(sizes),
        faults=[fault for receipt in receipts.values() for fault in receipt.rejected.values()],
        output_bytes=sum(sizes.values()),
        largest_episode_bytes=max(sizes.values(), default=0),
        seconds=seconds,
        source_requests=sum(requests for requests, _ in counts),
        source_bytes=sum(size for _, size in counts),
        idle_memory=idle,
        peak_memory=_peak_memory(),
    )


def _convert(job: Job, work: Work, number: int, episodes: list[Planned]) -> tuple[int, int]:
    """Return the requests and the bytes that it took from the source, with nothing cached."""
    range_cache().clear()
    shards = dict.fromkeys((episode.split for episode in episodes), number)
    worker = Worker(job)
    worker.run(Task(number, shards, [episode.id for episode in episodes]), episodes)
    worker.close()
    for stop in work.stops():
        raise TrackwayError(stop["error"])
    fs = getattr(worker.source.root, "fs", None)
    return (fs.requests, fs.fetched_bytes) if fs else (0, 0)


def _peak_memory() -> int:
    if sys.platform == "linux":  # There `getrusage` starts from the parent's peak.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    """The program."""
    trial = parse(Trial, json.load(sys.stdin))
    result = Path(trial.job.out, RESULT_FILE)
    run_command(lambda: write_json(result, to_json_data(measure(trial))))
