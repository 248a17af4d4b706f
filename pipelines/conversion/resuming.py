"""Makes the plan for a run, from the source and from what an earlier run left in OUT."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from pipelines.conversion import planning
from pipelines.conversion.build_flags import BuildFlags
from pipelines.conversion.output import Snapshot
from pipelines.conversion.settings import FREE_TO_CHANGE, Settings
from pipelines.conversion.source import Source
from pipelines.conversion.work import Plan, Work
from pipelines.sources.doubles import distinct_sources
from pipelines.sources.formats import Format
from pipelines.sources.listing import Listing
from trackway.config import differences, to_json_data
from trackway.data.storage.schema import INFO_FILE
from trackway.errors import TrackwayError
from trackway.files import fingerprint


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


def make_plan(
    work: Work,
    seen: Snapshot,
    listing: Listing,
    stamps: Mapping[str, str],
    source_format: Format,
    settings: Settings,
    skip_bad: bool,
    flags: BuildFlags,
) -> tuple[Plan, set[int]]:
    """Write the plan, and return it with the tasks that are finished already."""
    reader = reader_fingerprint(source_format)
    old, receipts = work.read_plan() if work.has_plan(seen) else None, work.sound_receipts(seen)
    written = {entry.id: entry for receipt in receipts.values() for entry in receipt.written}
    if old and not written and INFO_FILE not in seen.files:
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
        listed = listed._replace(episodes=flags.first_episodes(listed.episodes))
        cleared = planning.cleared_of_blame(source, old, listed, receipts) if old else set()
        contents = old.contents if old else planning.preview_contents(source, listed.episodes)
    tasks = planning.schedule(listed, contents, settings, old, receipts, flags, cleared)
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
    return plan, set(receipts)


def _to_read_again(old: Plan, names: Iterable[str]) -> Plan:
    """These files must still give the episodes that they gave."""
    stale = {name: dataclasses.replace(old.sources[name], stamp="") for name in names}
    return dataclasses.replace(old, sources=old.sources | stale)
