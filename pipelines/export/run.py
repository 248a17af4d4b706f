"""An export from start to finish. `trackway export` calls `export`."""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping
from typing import Any

from pipelines.conversion import timing
from pipelines.conversion.claim import claim, look_at
from pipelines.conversion.output import remove_all
from pipelines.conversion.run import check_finished, open_launch, watched_tasks
from pipelines.conversion.work import JOB_FILE
from pipelines.export import planning
from pipelines.export.contents import choose_contents
from pipelines.export.settings import ExportSettings
from pipelines.export.source import list_shards
from pipelines.export.survey import Survey
from pipelines.export.work import Plan, Work
from pipelines.export.writer import Writer, open_writer
from pipelines.indexing.dataset import address_of
from pipelines.sources.listing import absolute
from pipelines.sources.range_cache import range_cache
from trackway.buckets import is_remote
from trackway.config import parse
from trackway.data.storage.edits import Edits, read_edits
from trackway.data.storage.schema import RATE_TOLERANCE, find_dataset
from trackway.data.storage.stores import locate_folder
from trackway.errors import TrackwayError
from trackway.machine import usable_cores
from trackway.text import counted, first_few

log = logging.getLogger("trackway.export")

_FAULTS_SHOWN, _IDS_SHOWN = 3, 50
# What a job weighs where threads or processes are chosen, in the bytes of a conversion. Bytes are
# copied and encoded outside the GIL, but each episode holds it for a while.
_BYTE_WEIGHT, _EPISODE_WEIGHT = 1 / 32, 2 << 10


@dataclasses.dataclass(frozen=True)
class Exported:
    """What `export` wrote.

    Attributes:
        splits: The `episodes` and the `steps` of each split. For LeRobot the steps are its frames,
            which leave out fillers.
        fps: The steps in a second, or None if an RLDS export has no rate.
        episodes: How many of the dataset's episodes were `left_out`, `trimmed` and `reworded`.
        left_out: The fields that were not exported, each with the reason.
        remarks: How fields were laid out, such as what LeRobot's `observation.state` joins.

    Examples:
        >>> import json, pathlib
        >>> from pipelines.export import export
        >>> edits = {"episodes": {"0": {"keep": [2, 12]}, "1": {"exclude": True}}}
        >>> _ = pathlib.Path("trims.json").write_text(json.dumps(edits))
        >>> exported = export("data/demos", "exports/trimmed", {"format": "rlds"}, edits="trims.json")
        >>> exported.episodes
        {'left_out': 1, 'trimmed': 1, 'reworded': 0}
        >>> exported.fps, exported.left_out
        (20.0, [])
    """

    splits: dict[str, dict[str, int]]
    fps: float | None
    episodes: dict[str, int]
    left_out: list[str]
    remarks: list[str]


def export(
    dataset: str | os.PathLike[str],
    out: str | os.PathLike[str],
    settings: ExportSettings | Mapping[str, Any],
    *,
    edits: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    beam_options: Any = None,
    beam_runner: Any = None,
) -> Exported | None:
    """Write an RLDS dataset as LeRobot v3 or as RLDS, as `trackway export` does.

    Calling it again resumes, and replaces missing or damaged files.

    Args:
        dataset: The dataset's folder, on a disk or in a bucket. It is only read.
        out: A new or empty folder, or that of the same export. It may be in a bucket.
        settings: The command's other flags as a dict, such as `{"format": "lerobot", "fps": 20}`.
            `format` is required, and is `"lerobot"` or `"rlds"`.
        edits: The edits file to apply. Without it, no edits are applied.
        workers: How many tasks the default runner works on at once. By default, one for each core.
            On Dataflow, the most machines to use.
        beam_options: A `PipelineOptions`, or a list of Beam's flags.
        beam_runner: A runner, in place of the one that the options name.

    Returns:
        An `Exported`, which counts what was written and lists what was not. None after a Dataflow
        dry run.

    Raises:
        TrackwayError: The settings do not fit the dataset, an episode is bad, `out` holds something
            else, or the job stopped. The next call does not write the finished parts again.

    Examples:
        >>> from pipelines.export import export
        >>> settings = {"format": "lerobot", "splits": ["train"], "task": "stack the blocks"}
        >>> export("data/demos", "exports/demos", settings).splits
        {'train': {'episodes': 7, 'steps': 140}}
    """
    plan, work = _plan(dataset, parse(ExportSettings, settings), edits), Work(absolute(out))
    writer = open_writer(plan)
    if f"{address_of(work.out)}/".startswith(f"{plan.dataset}/"):
        raise TrackwayError(
            f"{work.out} is the dataset's own folder, or lies in it. Export into a new folder."
        )
    look_at(work)
    job = _Job(plan.dataset, work, beam_options, beam_runner, workers)
    if job.launch.is_dry_run:
        job.start(plan.tasks, 1, 0)
        log.info("Dry run: built the job graph, and ran nothing.")
        return None

    with claim(work, job.launch.await_earlier_job) as seen:
        plan = planning.resumed(work, seen, plan, writer)
        finished = set(work.sound_receipts())
        if is_remote(work.out):
            range_cache().clear()
        survey = _survey(job, plan, finished)
        if not plan.parts:
            plan = planning.with_parts(work, plan, survey, writer)
            _refuse_nothing(work, plan)
            work.write_plan(plan)
        if pending := [part for part in plan.parts if part.number not in finished]:
            remove_all([work.out / name for name in writer.markers])  # It is whole no longer.
            episodes = {part.number: part.episodes for part in plan.parts}
            job.run("Exporting", episodes, finished, sum(part.size for part in pending))
        writer = open_writer(plan)  # The plan now has its parts and its tasks.
        writer.publish(work)
    return _outcome(plan, survey, writer)


def _outcome(plan: Plan, survey: Survey, writer: Writer) -> Exported:
    splits = {}
    for name, totals in plan.split_totals().items():
        fillers = totals["fillers"] if plan.settings.format == "rlds" else 0
        splits[name] = {"episodes": totals["episodes"], "steps": totals["rows"] + fillers}
    left_out = sum(s.stamp.episodes for s in plan.shards) - sum(p.episodes for p in plan.parts)
    episodes = {"left_out": left_out} | {how: survey.counts[how] for how in ("trimmed", "reworded")}
    fields = plan.contents.left_out + writer.left_out
    return Exported(splits, plan.contents.fps, episodes, fields, writer.remarks)


def _plan(dataset: Any, settings: ExportSettings, edits_name: Any) -> Plan:
    folder = find_dataset(locate_folder(str(dataset)))
    shards = list_shards(folder, settings.splits)
    edits = Edits(read_edits(edits_name, folder, "--edits").episodes)
    if (labels := (*settings.labels, *settings.exclude_labels)) and not edits_name:
        raise TrackwayError("Labels are kept in an edits file. Name it with --edits.")
    edits.check_labels(labels)
    contents = choose_contents(folder, settings, edits)
    fps, recorded = contents.fps, contents.recorded_fps
    if fps and recorded and abs(fps / recorded - 1) > RATE_TOLERANCE:
        log.warning("%s.", timing.overruled(fps, recorded))
    return Plan(address_of(folder), shards, settings, edits, contents)


class _Job:
    """Runs a round of tasks on Beam."""

    def __init__(
        self, dataset: str, work: Work, options: Any, runner: Any, workers: int | None
    ) -> None:
        self.work, self._workers, self._places = work, workers, (dataset, str(work.out))
        self.launch = open_launch(options, runner, workers)
        self.launch.check_reach(*self._places)

    def run(self, label: str, episodes: Mapping[int, int], finished: set[int], size: int) -> None:
        """`episodes` counts those of each task in the round, and `size` is the bytes left to do."""
        if pending := episodes.keys() - finished:
            workers = min(self._workers or usable_cores(), len(pending))
            weight = size * _BYTE_WEIGHT + sum(episodes[n] for n in pending) * _EPISODE_WEIGHT
            with watched_tasks(self.work, label, episodes):
                self.start(range(min(pending), max(pending) + 1), workers, weight)
            check_finished(self.work, episodes)

    def start(self, tasks: range, workers: int, weight: float) -> None:
        from pipelines.export.pipeline import build

        steps, record = functools.partial(build, *self._places, tasks), self.work.folder / JOB_FILE
        self.launch.execute(steps, workers, weight, *self._places, record=record)


def _survey(job: _Job, plan: Plan, finished: set[int]) -> Survey:
    episodes = {number: shard.stamp.episodes for number, shard in enumerate(plan.shards)}
    size = sum(shard.stamp.size for n, shard in enumerate(plan.shards) if n not in finished)
    job.run("Reading", episodes, finished, size)
    receipts = job.work.read_receipts(list(episodes)).values()
    if faults := {n: fault for receipt in receipts for n, fault in receipt.rejected.items()}:
        job.work.discard()  # The remedy changes the edits or the settings.
        shown = [f"Episode {n}: {faults[n].reason.rstrip('.')}." for n in faults][:_FAULTS_SHOWN]
        if len(faults) > _FAULTS_SHOWN:
            shown.append(f"The bad episodes are {first_few(list(map(str, faults)), _IDS_SHOWN)}.")
        raise TrackwayError(" ".join(shown))
    survey = Survey.of_all(job.work, len(plan.shards))
    for text, ids in survey.warnings.items():
        log.warning("Episode%s %s: %s.", "s" * (len(ids) > 1), first_few([*map(str, ids)], 5), text)
    if survey.counts["reworded"] and (stale := plan.contents.stale_language()):
        log.warning(
            "The edits reword %s, and do not change %s. To leave that out, pass --exclude.",
            *(counted(survey.counts["reworded"], "episode"), ", ".join(stale)),
        )
    return survey


def _refuse_nothing(work: Work, plan: Plan) -> None:
    if not plan.parts:
        work.discard()
        raise TrackwayError(
            f"No episode of {plan.dataset} is left to export. Check the edits, the labels and "
            "--last-action."
        )
