"""A conversion from start to finish. `trackway convert` and `tfds build` both call `convert`."""

import contextlib
import dataclasses
import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipelines.conversion.build_flags import BuildFlags
from pipelines.conversion.claim import claim, look_at
from pipelines.conversion.fault import Fault
from pipelines.conversion.idle_settings import idle_settings
from pipelines.conversion.output import Snapshot, seconds_between_looks
from pipelines.conversion.resuming import make_plan
from pipelines.conversion.settings import Settings
from pipelines.conversion.source import Rejected, Source, refusal
from pipelines.conversion.work import JOB_FILE, Contents, Plan, Receipts, Task, Work
from pipelines.conversion.worker import Job
from pipelines.sources.doubles import report_unread
from pipelines.sources.formats import Format, detect
from pipelines.sources.listing import Listing, absolute
from pipelines.sources.range_cache import range_cache
from trackway.buckets import is_remote
from trackway.config import parse
from trackway.errors import TrackwayError
from trackway.files import AnyPath
from trackway.machine import usable_cores
from trackway.progress import watched_progress
from trackway.text import counted

if TYPE_CHECKING:
    from pipelines.conversion.pipeline import Launch

log = logging.getLogger("trackway.convert")

_WARNINGS_SHOWN = 5


def convert(
    source: Any,
    out: Any,
    settings: Settings | Mapping[str, Any] | None = None,
    *,
    format: str | Path | None = None,
    workers: int | None = None,
    skip_bad: bool = False,
    beam_options: Any = None,
    beam_runner: Any = None,
) -> dict[str, Any] | None:
    """Turn raw files into an RLDS dataset, as `trackway convert` does.

    Calling it again resumes an interrupted conversion, or appends the episodes that are new.

    Args:
        source: A raw file, or a folder that is searched to any depth. It may be in a bucket.
        out: The dataset's folder, on a disk or in a bucket.
        settings: What to store, as a dict such as
            `{"observation": ["state"], "fps": 20, "val_fraction": 0.05}`. Its keys are those of the
            command's `--config` file.
        format: A shipped format's name, or the path of your own `Reader`. By default it is
            detected.
        workers: How many tasks the default runner works on at once. By default, one for each core.
            On Dataflow, the most machines to use.
        skip_bad: Sets bad episodes aside and goes on. The manifest lists them under `rejected`.
        beam_options: A `PipelineOptions`, or a list of Beam's flags.
        beam_runner: A runner, in place of the one that the options name.

    Returns:
        The content of the dataset's `manifest.json`, or None after a Dataflow dry run. Its `splits`
        count the `episodes` and the `steps` of each split. Its `fps` is the steps in a second, if
        that is known.

    Raises:
        TrackwayError: The settings do not fit the source, an episode is bad, `out` holds something
            else, or the job stopped.

    Examples:
        >>> from pipelines.conversion import convert
        >>> manifest = convert("demos.hdf5", "data/states", {"exclude": ["wrist"], "fps": 20})
        >>> manifest["format"], manifest["splits"]
        ('robomimic_hdf5', {'train': {'episodes': 10, 'steps': 200}})
    """
    conversion = Conversion(source, out, settings, format, skip_bad)
    return conversion.run(open_launch(beam_options, beam_runner, workers), workers)


class Conversion:
    """A source whose format is known, and where it is to go."""

    def __init__(
        self,
        source: Any,
        out: Any,
        settings: Settings | Mapping[str, Any] | None,
        format: str | Path | None,
        skip_bad: bool,
        flags: BuildFlags | None = None,
    ) -> None:
        self.settings, self.out = parse(Settings, settings or {}), absolute(out)
        self._skip_bad, self._flags = skip_bad, flags or BuildFlags()
        self.listing = Listing(absolute(source), leave_out=self.out)
        self._format = Format.find(format) if format else detect(self.listing)
        self._format.options(self.settings.options)
        self._stamps = find_sources(self.listing, self._format)
        if self._format.is_shipped:  # A user's reader may open whatever lies beside its files.
            report_unread(self.listing, self._format.reader, self._format.name)

    def run(
        self, launch: "Launch", workers: int | None, record: AnyPath | None = None
    ) -> dict[str, Any] | None:
        """`record` is where a Dataflow job is noted, if not in OUT."""
        with quiet_root_logger():
            from pipelines.conversion.publish import link_version, publish

        launch.check_reach(str(self.listing.root), str(self.out))
        if launch.is_dry_run:
            self._build_graph(launch, workers)
            return None
        work = Work(self.out)
        with claim(work, launch.await_earlier_job) as seen, self._cache_cleared():
            plan, pending = self._plan(work, seen)
            self._execute(launch, work, plan, pending, workers, record)
            if recut := self._flags.split_large_shards(work, plan):
                work.write_plan(plan := recut)
                self._execute(launch, work, plan, _left(plan, work.finished()), workers, record)
            manifest = publish(work, plan, self._flags.as_dict())
            link_version(work.out)
        for warning in idle_settings(self.settings, plan.contents.schema, manifest["splits"]):
            log.warning("%s", warning)
        _warn(list(_episode_warnings(manifest)))
        return manifest

    def plan_only(self) -> tuple[Plan, list[Task]]:
        """The plan that `run` would make, and its unfinished tasks. OUT is read, and left as it is."""
        work = Work(self.out, is_read_only=True)
        with self._cache_cleared():
            return self._plan(work, look_at(work))

    def job(self, plan: Plan) -> Job:
        """What each worker is told."""
        root, contents = self.listing.root, self._with_first_names(plan)
        cache = range_cache().folder if is_remote(root) else ""
        return Job(
            str(root), str(self.out), self._format, self.settings, contents, self._skip_bad, cache
        )

    def _with_first_names(self, plan: Plan) -> Contents:
        """A dataset from before names were stored has the order of its first episode."""
        if not plan.contents.predates_timing:
            return plan.contents
        source = Source(str(self.listing.root), self._format, plan.settings)
        with contextlib.closing(source):
            for episode in plan.episodes:
                with contextlib.suppress(Rejected):
                    steps = source.steps(episode.file, episode.name, plan.contents, preview=True)
                    return dataclasses.replace(plan.contents, first_names=steps.names)
        return plan.contents

    def _plan(self, work: Work, seen: Snapshot) -> tuple[Plan, list[Task]]:
        source = self.listing, self._stamps, self._format
        plan, finished = make_plan(work, seen, *source, self.settings, self._skip_bad, self._flags)
        files = ((self.listing.locate(name).name, file) for name, file in plan.sources.items())
        _warn([f"{name}: {warning}" for name, file in files for warning in file.warnings])
        return plan, _left(plan, finished)

    def _build_graph(self, launch: "Launch", workers: int | None) -> None:
        plan, pending = self.plan_only()
        if not pending:
            log.info("Dry run: every episode is converted already, so there is no job to build.")
            return
        launch.run(self.job(plan), workers or 1, 0)
        log.info(
            "Dry run: built a job graph of %s, and ran nothing.", counted(len(pending), "task")
        )

    def _execute(
        self,
        launch: "Launch",
        work: Work,
        plan: Plan,
        pending: list[Task],
        workers: int | None,
        record: AnyPath | None,
    ) -> None:
        if not pending:
            return
        ids = {number for task in pending for number in task.episodes}
        size = sum(plan.contents.estimate_bytes(e) for e in plan.episodes if e.id in ids)
        workers = min(workers or usable_cores(), len(pending))
        episodes = {task.number: len(task.episodes) for task in plan.tasks}
        with watched_tasks(work, "Converting", episodes):
            launch.run(self.job(plan), workers, size, record or work.folder / JOB_FILE)
        check_finished(work, episodes)

    @contextlib.contextmanager
    def _cache_cleared(self) -> Iterator[None]:
        try:
            yield
        finally:
            if is_remote(self.listing.root) or is_remote(self.out):
                range_cache().clear()


def open_launch(options: Any, runner: Any, workers: int | None) -> "Launch":
    """Beam is imported only now, so that bad input is refused at once."""
    with quiet_root_logger():
        from pipelines.conversion.pipeline import Launch

    return Launch(options, runner, workers)


def find_sources(listing: Listing, source_format: Format) -> dict[str, str]:
    reader = source_format.reader
    if stamps := listing.sources(reader):
        return stamps
    raise TrackwayError(
        f"{listing.source} holds nothing in the format {source_format.name}, which looks for "
        f"{' or '.join([*reader.patterns, *reader.markers])}. Check the path and the format."
    )


@contextlib.contextmanager
def quiet_root_logger() -> Iterator[None]:
    """Importing Beam warns about BigQuery, and that would install a root handler for good."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def _left(plan: Plan, finished: Collection[int]) -> list[Task]:
    return [task for task in plan.tasks if task.number not in finished]


def _episode_warnings(manifest: Mapping[str, Any]) -> Iterator[str]:
    episodes = {episode["episode_id"]: episode for episode in manifest["episodes"]}
    for warning in manifest["warnings"]:
        where, ids = "The source", warning["episodes"]
        if ids:
            first = episodes[ids[0]]
            where = f"Episode {first['episode']}" + f" of {first['file']}" * (first["file"] != ".")
            where += f", and {len(ids) - 1} more" * (len(ids) > 1)
        yield f"{where}: {warning['text'].rstrip('.')}."


def _warn(warnings: list[str]) -> None:
    for warning in warnings[:_WARNINGS_SHOWN]:
        log.warning("%s", warning)
    if len(warnings) > _WARNINGS_SHOWN:
        log.warning("the manifest lists %d more.", len(warnings) - _WARNINGS_SHOWN)


def check_finished(work: Receipts, tasks: Collection[int]) -> None:
    """Raise whatever stopped any of these tasks."""
    stops = work.stops(seen := work.look())
    if faults := [Fault(**fault) for stop in stops for fault in stop["faults"]]:
        raise refusal(faults)
    if missing := set(tasks) - work.finished(seen):
        unknown = "the runner gave no reason. Repeat the command to resume."
        cause = stops[0]["error"] if stops else unknown
        raise TrackwayError(f"{counted(len(missing), 'task')} did not finish: {cause}")


def watched_tasks(
    work: Receipts, label: str, episodes: Mapping[int, int]
) -> contextlib.AbstractContextManager[None]:
    """Watch the receipts appear, which works wherever the tasks run. `episodes` counts each task's."""

    def done() -> int:
        return sum(episodes.get(number, 0) for number in work.finished())

    interval = seconds_between_looks(work.out, len(episodes))
    return watched_progress(label, sum(episodes.values()), done, "episode", interval)
