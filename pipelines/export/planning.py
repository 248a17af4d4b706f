"""Decides whether an earlier run's plan still holds, and cuts the surveyed episodes into parts."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from pipelines.conversion.output import Snapshot
from pipelines.export.survey import Survey
from pipelines.export.work import Part, Plan, Work, has_output
from pipelines.export.writer import Writer
from trackway.config import differences, to_json_data
from trackway.errors import TrackwayError

_FRESH_START = "Export into a new folder, or delete this one."

# Enough parts for a workstation's cores, and no file above LeRobot's own 100 MB.
_PARTS_WANTED = 16
_LEAST_PART_BYTES, _MOST_PART_BYTES = 8 << 20, 100 * 10**6


def resumed(work: Work, seen: Snapshot, plan: Plan, writer: Writer) -> Plan:
    """The plan of an earlier run that asked for the same, or else `plan`, written afresh."""
    if old := work.read_plan() if work.has_plan(seen) else None:
        difference = next(_differences(old, plan), None)
        if difference is None:
            _refuse_additions(work, seen, old, writer)
            return old
        if has_output(seen):
            raise TrackwayError(f"{work.out} was exported {difference}. {_FRESH_START}")
        work.discard()  # With nothing written, anything is free to change.
    work.write_plan(plan)
    return plan


def with_parts(work: Work, plan: Plan, survey: Survey, writer: Writer) -> Plan:
    """Workers play no part in this, so any number of them write the same files."""
    surveys = range(len(plan.shards))
    total = sum(int(Survey.read_episodes(work, n)["kept_bytes"].sum()) for n in surveys)
    usual = min(max(total // _PARTS_WANTED, _LEAST_PART_BYTES), _MOST_PART_BYTES)
    cut = _cut(work, plan, plan.settings.shard_bytes or usual, writer.most_rows)
    parts = [dataclasses.replace(part, files=writer.files(part)) for part in cut]
    return dataclasses.replace(
        plan, parts=parts, instructions=list(survey.instructions), frame_shapes=survey.frame_shapes
    )


def _cut(work: Work, plan: Plan, most_bytes: int, most_rows: float) -> Iterator[Part]:
    part = None
    for number, shard in enumerate(plan.shards):
        entries = Survey.read_episodes(work, number)[["rows", "has_filler", "kept_bytes"]]
        for at, (rows, has_filler, size) in enumerate(entries.tolist()):
            if part is None:
                part = Part(len(plan.shards), shard.split, 0, 0, 0)
            elif (
                part.split != shard.split
                or part.size + size > most_bytes
                or part.rows + rows > most_rows
            ):
                yield part
                place = part.place + 1 if part.split == shard.split else 0
                firsts = part.first_episode + part.episodes, part.first_row + part.rows
                part = Part(part.number + 1, shard.split, place, *firsts)
            start = part.runs.pop()[1] if part.runs and part.runs[-1][0] == number else at
            part.runs.append((number, start, at + 1))
            part = dataclasses.replace(
                part,
                episodes=part.episodes + 1,
                rows=part.rows + rows,
                fillers=part.fillers + has_filler,
                size=part.size + size,
            )
    if part:
        yield part


def _differences(old: Plan, new: Plan) -> Iterator[str]:
    def shown(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    before, now = (
        to_json_data(plan.settings) | {"shard_bytes": None, "fps": plan.contents.fps}
        for plan in (old, new)
    )
    for key, was, asked in differences(before, now):
        yield f"with {key}={shown(was)}, and this asks for {key}={shown(asked)}"
    if old.shards != new.shards:
        other = f"another dataset, {old.dataset}"
        yield f"from {other if old.dataset != new.dataset else 'this dataset before it changed'}"
    for number in sorted({*old.edits.episodes, *new.edits.episodes}):
        if old.edits[number] != new.edits[number]:
            was, asked = (shown(plan.edits[number].as_json()) for plan in (old, new))
            yield f"with other edits: episode {number} had {was}, and now has {asked}"


def _refuse_additions(work: Work, seen: Snapshot, plan: Plan, writer: Writer) -> None:
    """Publishing again would hide episodes that another tool has added."""
    planned = {name for part in plan.parts for name in part.files.values()}
    for name in sorted(seen.files.keys() - planned):
        if name.startswith(writer.folders) and "/." not in name:
            raise TrackwayError(
                f"{work.out} holds {name}, which this export did not write. Export into a new folder."
            )
