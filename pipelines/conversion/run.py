"""A conversion from start to finish. `trackway convert` and `tfds build` both call `convert`."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pipelines.conversion import planning
from pipelines.conversion.fault import Fault
from pipelines.conversion.idle_settings import idle_settings
from pipelines.conversion.settings import FREE_TO_CHANGE, Settings
from pipelines.conversion.source import Rejected, Source, refusal
from pipelines.conversion.work import WORK_FOLDER, Contents, Plan, Work
from pipelines.conversion.worker import Job
from pipelines.sources.doubles import distinct_sources, report_unread
from pipelines.sources.formats import Format, detect
from pipelines.sources.listing import Listing, absolute
from trackway.config import differences, parse, to_json_data
from trackway.data.storage.schema import INFO_FILE
from trackway.errors import TrackwayError
from trackway.files import PARTIAL_SUFFIX, exclusive, fingerprint
from trackway.machine import usable_cores
from trackway.progress import watched_progress
from trackway.text import counted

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
    """Convert, resume or append. Return the manifest, or None after a Dataflow dry run."""
    settings = parse(Settings, settings or {})
    work = Work(absolute(out))
    listing = Listing(absolute(source), leave_out=work.out)
    source_format = Format.find(format) if format else detect(listing)
    source_format.options(settings.options)
    stamps = find_sources(listing, source_format)
    if source_format.is_shipped:  # A user's reader may open whatever lies beside its files.
        report_unread(listing, source_format.reader, source_format.name)

    # Imported only now, so that bad input is refused at once.
    with quiet_root_logger():
        from pipelines.conversion.pipeline import Launch
        from pipelines.conversion.publish import link_version, publish

    launch = Launch(beam_options, beam_runner)
    launch.check_reach(str(listing.root), str(work.out))
    with _claim(work):
        plan = _plan(work, listing, stamps, source_format, settings, skip_bad)
        finished = work.finished()
        pending = [task for task in plan.tasks if task.number not in finished]
        if pending:
            contents = _with_first_names(plan, listing, source_format)
            job = Job(str(listing.root), str(work.out), source_format, settings, contents, skip_bad)
            ids = {number for task in pending for number in task.episodes}
            size = sum(plan.contents.estimate_bytes(e) for e in plan.episodes if e.id in ids)
            with _progress(work, plan):
                launch.run(job, min(workers or usable_cores(), len(pending)), size)
            if launch.is_dry_run:
                log.info(
                    "Dry run: built a job graph of %s, and ran nothing.",
                    counted(len(pending), "task"),
                )
                return None
            _check_finished(work, plan)
        elif launch.is_dry_run:
            log.info("Dry run: every episode is converted already, so there is no job to build.")
        manifest = publish(work, plan)
        link_version(work.out)
        for warning in idle_settings(settings, plan.contents.schema, manifest["splits"]):
            log.warning("%s", warning)
        _warn(list(_episode_warnings(manifest)))
        return manifest


def find_sources(listing: Listing, source_format: Format) -> dict[str, str]:
    reader = source_format.reader
    if stamps := listing.sources(reader):
        return stamps
    raise TrackwayError(
        f"{listing.source} holds nothing in the format {source_format.name}, which looks for "
        f"{' or '.join([*reader.patterns, *reader.markers])}. Check the path and the format."
    )


def reader_fingerprint(source_format: Format) -> str:
    return "" if source_format.is_shipped else fingerprint(source_format.modules)


def check_same_settings(out: Any, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    for key, before, now in differences(old, new):
        supplies_a_rate = key == "fps" and before is None
        if key.split(".")[0] not in FREE_TO_CHANGE and not supplies_a_rate:
            raise TrackwayError(
                f"{out} was converted with {key}={before}, and this asks for {key}={now}. "
                + planning.FRESH_START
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


@contextlib.contextmanager
def _claim(work: Work) -> Iterator[None]:
    """Take OUT for this run. If nothing gets finished, leave nothing behind."""
    out = work.out
    existed = out.exists()
    if existed and not out.is_dir():
        raise TrackwayError(f"{out} is a file. Give a folder to convert into.")
    if (
        existed
        and not work.plan_file.exists()
        and (
            work.finished()
            or any(p.suffix != PARTIAL_SUFFIX and p != work.folder for p in out.iterdir())
        )
    ):
        raise TrackwayError(
            f"{out} holds files, but no {WORK_FOLDER}/plan.json to resume from. Convert into a new folder."
        )
    out.mkdir(parents=True, exist_ok=True)
    with exclusive(out) if isinstance(out, Path) else contextlib.nullcontext():
        work.tidy()
        try:
            yield
        except (TrackwayError, OSError):
            work.tidy()
            if not work.finished() and not (out / INFO_FILE).exists():
                work.discard()
                if not existed and out.exists() and not any(out.iterdir()):
                    out.rmdir()
            raise


def _plan(
    work: Work,
    listing: Listing,
    stamps: Mapping[str, str],
    source_format: Format,
    settings: Settings,
    skip_bad: bool,
) -> Plan:
    reader = reader_fingerprint(source_format)
    old, receipts = work.read_plan(), work.sound_receipts()
    written = {entry.id: entry for receipt in receipts.values() for entry in receipt.written}
    if old and not written and not (work.out / INFO_FILE).exists():
        work.discard()  # With nothing worth keeping, the settings are free to change.
        old, receipts = None, {}
    stamps = distinct_sources(listing, stamps, old.sources if old else ())
    versions = listing.versions(stamps)
    if old:
        check_same_settings(
            work.out,
            {"format": old.format, **to_json_data(old.settings)},
            {"format": source_format.name, **to_json_data(settings)},
        )
        stale = [
            name
            for name in old.sources
            if old.reader != reader or old.versions.get(name) != versions.get(name)
        ]
        old = _to_read_again(old, stale)

    with contextlib.closing(Source(str(listing.root), source_format, settings)) as source:
        source.read_for(old.contents if old else None)
        listed = planning.survey(source, stamps, settings, old)
        if old and (neighbours := planning.beside_changed_parts(old, listed)):
            old = _to_read_again(old, neighbours)
            listed = planning.survey(source, stamps, settings, old)
        if old:
            planning.check_unchanged(source, old, listed, written)
            if old.reader != reader and written:
                first = next(number for number, receipt in receipts.items() if receipt.written)
                planning.check_same_records(source, old, work.checksums(first))
        planning.refuse_bad_files(listed, skip_bad)
        contents = old.contents if old else planning.preview_contents(source, listed.episodes)
    tasks = planning.schedule(listed, contents, settings, old, receipts)
    plan = Plan(
        source_format.name,
        reader,
        settings,
        contents,
        listed.sources,
        listed.episodes,
        tasks,
        listed.next_id,
        versions,
    )
    work.write_plan(plan)

    _warn([f"{listing.locate(n).name}: {w}" for n, f in listed.sources.items() for w in f.warnings])
    return plan


def _with_first_names(plan: Plan, listing: Listing, source_format: Format) -> Contents:
    """A dataset from before names were stored has the order of its first episode."""
    if not plan.contents.predates_timing:
        return plan.contents
    with contextlib.closing(Source(str(listing.root), source_format, plan.settings)) as source:
        for episode in plan.episodes:
            with contextlib.suppress(Rejected):
                steps = source.steps(episode.file, episode.name, plan.contents, preview=True)
                return dataclasses.replace(plan.contents, first_names=steps.names)
    return plan.contents


def _to_read_again(old: Plan, names: Iterable[str]) -> Plan:
    """These files must still give the episodes that they gave."""
    stale = {name: dataclasses.replace(old.sources[name], stamp="") for name in names}
    return dataclasses.replace(old, sources=old.sources | stale)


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


def _check_finished(work: Work, plan: Plan) -> None:
    stops = work.stops()
    if faults := [Fault(**fault) for stop in stops for fault in stop["faults"]]:
        raise refusal(faults)
    if missing := {task.number for task in plan.tasks} - work.finished():
        cause = stops[0]["error"] if stops else "the runner gave no reason"
        raise TrackwayError(
            f"{len(missing)} tasks did not finish ({cause}). Repeat the command to resume."
        )


def _progress(work: Work, plan: Plan) -> contextlib.AbstractContextManager[None]:
    """Watch the receipts appear, which works wherever the tasks run."""

    def done() -> int:
        finished = work.finished()
        return sum(len(task.episodes) for task in plan.tasks if task.number in finished)

    # Each look lists every receipt, so a long job looks less often.
    interval = (0.25 if isinstance(work.out, Path) else 10) + len(plan.tasks) / 1000
    return watched_progress("Converting", len(plan.episodes), done, "episode", interval)
