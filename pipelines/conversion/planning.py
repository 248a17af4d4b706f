"""Decides what is left to do: lists the source, keeps what is done, and cuts the rest into tasks."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import logging
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipelines.conversion.build_flags import BuildFlags
from pipelines.conversion.selection import SettingMismatch
from pipelines.conversion.settings import LANGUAGE, Settings
from pipelines.conversion.source import Rejected, Source, refusal
from pipelines.conversion.steps import Steps
from pipelines.conversion.work import Contents, Plan, Planned, Receipt, SourceFile, Task, Written
from pipelines.conversion.worker import serialize
from pipelines.sources.reader import Entry
from trackway.data.storage import records
from trackway.data.storage.schema import OWN_METADATA, TEXT, Field, Schema
from trackway.errors import TrackwayError
from trackway.text import counted

log = logging.getLogger("trackway.convert")

FRESH_START = "Convert into a new folder, or delete this one."

_EPISODES_PREVIEWED, _EPISODES_COMPARED = 5, 3
_PREVIEW_ATTEMPTS = 200
# Enough tasks for a workstation's cores, in shards that are neither tiny nor huge.
_TASKS_WANTED = 32
_LEAST_SHARD_BYTES, _MOST_SHARD_BYTES = 2 << 20, 128 << 20
# Errors that a file, a store or a missing package gives. Release 0.1.0 blamed them all on the data.
_DOUBTFUL = re.compile(
    r"\(\w*(OS|IO|Http|Client\w*|Connect\w*|Timeout|NotFound|Import|Operational|Process)Error: "
)


class Survey(NamedTuple):
    sources: dict[str, SourceFile]
    episodes: list[Planned]
    next_id: int


def survey(
    source: Source, stamps: Mapping[str, str], settings: Settings, old: Plan | None
) -> Survey:
    """List every episode. Known ones keep their id and split, and unchanged files stay shut."""
    known: dict[str, dict[str, Planned]] = collections.defaultdict(dict)
    for episode in old.episodes if old else ():
        known[episode.file][episode.name] = episode
    first_new = next_id = old.next_id if old else 0
    sources: dict[str, SourceFile] = {}
    episodes: list[Planned] = []
    has_own_val = False
    for file, stamp in stamps.items():
        before = old.sources.get(file) if old else None
        if before and before.stamp == stamp and not before.fault:
            sources[file] = before
            episodes += known[file].values()
            continue
        try:
            entries, warnings = source.entries(file)
        except Rejected as rejected:
            sources[file] = SourceFile(stamp, [], rejected.fault)
            continue
        moved = _moved(entries, known[file], settings)
        sources[file] = SourceFile(stamp, [*warnings, *moved])
        for entry in entries:
            if not re.fullmatch(r"\w+", entry.split, re.ASCII) or entry.split == "all":
                raise TrackwayError(
                    f"TFDS cannot name a split '{entry.split}'. Rename it in {file}."
                )
            has_own_val |= entry.split == "val"
            planned = known[file].get(str(entry.name))
            if planned is None:
                steps = None if entry.steps is None else int(entry.steps)
                planned = Planned(next_id, file, str(entry.name), entry.split, steps)
                next_id += 1
            episodes.append(planned)
    episodes.sort(key=lambda episode: episode.id)
    if settings.val_fraction and has_own_val:
        raise TrackwayError("The source has its own validation split. Drop --val-fraction.")
    return Survey(sources, _hold_out(episodes, first_new, settings.val_fraction), next_id)


def _moved(entries: Sequence[Entry], known: Mapping[str, Planned], settings: Settings) -> list[str]:
    """A warning, if a file has put known episodes into other splits."""
    held_out = ("train", "val") if settings.val_fraction else None
    moved = [
        (entry, before)
        for entry in entries
        if (before := known.get(str(entry.name))) and before.split != entry.split
        if (entry.split, before.split) != held_out
    ]
    return [
        f"It has moved {counted(len(moved), 'episode')} to another split, such as {entry.name} from "
        f"{before.split} to {entry.split}. They stay where they were converted. To follow the "
        "source, convert into a new folder."
        for entry, before in moved[:1]
    ]


def beside_changed_parts(old: Plan, listed: Survey) -> set[str]:
    """Files whose episodes may have changed with a neighbour: a part that has none to itself."""
    folders = set()
    for one, other in ((old, listed), (listed, old)):
        owners = {episode.file for episode in one.episodes}
        for name, file in one.sources.items():
            if name not in owners and not file.fault and file != other.sources.get(name):
                folders.add(posixpath.dirname(name))
    return {name for name in old.sources if posixpath.dirname(name) in folders}


def check_unchanged(
    source: Source, old: Plan, listed: Survey, written: Mapping[int, Written]
) -> None:
    """Refuse a source whose converted episodes are gone or differ. Only changed files are read."""
    present = {episode.id for episode in listed.episodes}
    or_else = ", or an earlier version read it wrongly" * old.contents.predates_timing
    for episode in old.episodes:
        if episode.id not in written:
            continue
        where = f"Episode {episode.name} of {'the source' if episode.file == '.' else episode.file}"
        if episode.id not in present:
            raise TrackwayError(
                f"{where} was converted into this folder, but the source no longer has it. "
                + FRESH_START
            )
        if listed.sources[episode.file].stamp != old.sources[episode.file].stamp:
            try:
                steps = source.steps(episode.file, episode.name, old.contents, preview=True)
            except Rejected as rejected:
                raise TrackwayError(
                    f"{where} has changed: {rejected.fault} {FRESH_START}"
                ) from None
            before = written[episode.id]
            if (steps.length, steps.terminated, steps.digest) != (
                before.steps,
                before.terminated,
                before.digest,
            ):
                raise TrackwayError(
                    f"{where} has changed since it was converted{or_else}. {FRESH_START}"
                )


def check_same_records(source: Source, old: Plan, checksums: Mapping[int, int]) -> None:
    """An edit to a reader shows in most episodes, so a few are compared down to the last frame."""
    converted = [episode for episode in old.episodes if episode.id in checksums]
    for episode in converted[:_EPISODES_COMPARED]:
        try:
            record = serialize(episode, source.steps(episode.file, episode.name, old.contents))
        except Rejected as rejected:
            raise TrackwayError(f"The reader has changed: {rejected.fault} {FRESH_START}") from None
        if records.checksum(record) != checksums[episode.id]:
            raise TrackwayError(
                f"The reader has changed, and no longer gives episode {episode.name} of "
                f"{episode.file} as it was converted. {FRESH_START}"
            )


def cleared_of_blame(
    source: Source, old: Plan, listed: Survey, receipts: Mapping[int, Receipt]
) -> set[int]:
    """Episodes that were set aside for what may have been the machine's failure, and now read well."""
    faults = {n: fault for receipt in receipts.values() for n, fault in receipt.rejected.items()}
    written = {entry.id for receipt in receipts.values() for entry in receipt.written}
    doubtful = {n for n in faults.keys() - written if _DOUBTFUL.search(faults[n].reason)}
    cleared = set()
    for episode in listed.episodes:
        if episode.id in doubtful:
            with contextlib.suppress(Rejected):
                source.steps(episode.file, episode.name, old.contents)
                cleared.add(episode.id)
    return cleared


def preview_contents(source: Source, episodes: Sequence[Planned]) -> Contents:
    """Learn the fields from the first few episodes. The majority wins, should one of them be odd."""
    previews: list[Steps] = []
    rejections = []
    for episode in episodes[:_PREVIEW_ATTEMPTS]:
        try:
            previews.append(source.steps(episode.file, episode.name, None, preview=True))
            previews[-1].forget_values()
        except Rejected as rejected:
            rejections.append(rejected)
        mismatches = sum(isinstance(r.cause, SettingMismatch) for r in rejections)
        if _EPISODES_PREVIEWED in (len(previews), mismatches):
            break
    if not previews:
        raise TrackwayError(str(rejections[0].fault))
    for pattern in set.intersection(*(steps.idle_exclusions for steps in previews)):
        log.warning("`exclude` names '%s', which the first episodes do not have.", pattern)
    layouts = [_layout(steps) for steps in previews]
    usual = max(layouts, key=layouts.count)
    alike = [steps for steps, layout in zip(previews, layouts, strict=True) if layout == usual]
    fields = {key: _widest([steps.fields[key] for steps in alike]) for key in usual[0]}
    if _has_language(source, previews, episodes):
        fields[LANGUAGE] = TEXT
    metadata = {key: field for key, (field, _) in alike[0].metadata.items()}
    total_steps = sum(steps.length for steps in alike)
    return Contents(
        Schema(dict(sorted(fields.items())), metadata | OWN_METADATA),
        alike[0].action_fields,
        alike[0].delta_fields,
        alike[0].unused,
        sum(steps.size for steps in alike) / total_steps,
        total_steps // len(alike),
        {key: names for steps in reversed(alike) for key, names in steps.names.items()},
    )


def _has_language(source: Source, previews: Sequence[Steps], episodes: Sequence[Planned]) -> bool:
    """People often begin to label their episodes after a while, so the last one counts too."""
    if any(LANGUAGE in steps.fields for steps in previews):
        return True
    if len(previews) == len(episodes):
        return False
    try:
        return LANGUAGE in source.steps(episodes[-1].file, episodes[-1].name, None, True).fields
    except Rejected:
        return False


def _layout(steps: Steps) -> tuple:
    """All that episodes must share. The types of their numbers may differ."""
    fields = {
        key: field.shape if field.is_numeric else field for key, field in steps.fields.items()
    }
    fields.pop(LANGUAGE, None)
    return fields, {key: field for key, (field, _) in steps.metadata.items()}, steps.action_fields


def _widest(fields: Sequence[Field]) -> Field:
    if not fields[0].is_numeric:
        return fields[0]
    return Field.tensor(fields[0].shape, np.result_type(*(field.dtype for field in fields)))


def refuse_bad_files(listed: Survey, skip_bad: bool) -> None:
    faults = [file.fault for file in listed.sources.values() if file.fault]
    if faults and not listed.episodes:
        raise TrackwayError(str(faults[0]))
    if not listed.episodes:
        raise TrackwayError("The source holds no episodes. Check the path and the format.")
    if faults and not skip_bad:
        raise refusal(faults)


def schedule(
    listed: Survey,
    contents: Contents,
    settings: Settings,
    old: Plan | None,
    receipts: Mapping[int, Receipt],
    flags: BuildFlags | None = None,
    cleared: Collection[int] = (),
) -> list[Task]:
    """Keep the old tasks, whose shard numbers are taken, and add tasks for what they lack.

    `cleared` are rejected episodes that have since been read without a fault.
    """
    episodes = {episode.id: episode for episode in listed.episodes}
    tasks, covered = [], set()
    for task in old.tasks if old else ():
        assert old is not None
        ids = [number for number in task.episodes if number in episodes]
        if receipt := receipts.get(task.number):
            # A rejected episode gets another try once its file or the limits have changed.
            again = {
                number
                for number in receipt.rejected.keys() & ids
                if number in cleared
                or old.settings.limits != settings.limits
                or old.sources[episodes[number].file] != listed.sources[episodes[number].file]
            }
            ids = [number for number in ids if number not in again]
        covered.update(ids)
        tasks.append(dataclasses.replace(task, episodes=ids))
    shards = collections.Counter(split for task in tasks for split in task.shards)
    left = [episode for episode in listed.episodes if episode.id not in covered]
    for batch in _cut(left, contents, settings, flags or BuildFlags()):
        splits = sorted({episode.split for episode in batch})
        tasks.append(Task(len(tasks), {s: shards[s] for s in splits}, [e.id for e in batch]))
        shards.update(splits)
    return tasks


def _cut(
    episodes: Sequence[Planned], contents: Contents, settings: Settings, flags: BuildFlags
) -> Iterator[list[Planned]]:
    """Runs of neighbours, so that a task reads its file front to back. Workers play no part."""
    sizes = [contents.estimate_bytes(episode) for episode in episodes]
    total = sum(sizes)
    target = settings.shard_bytes or min(
        max(total / _TASKS_WANTED, _LEAST_SHARD_BYTES), _MOST_SHARD_BYTES
    )
    if episodes and flags.cuts_shards:
        yield from flags.cut(
            episodes, dict(zip((e.id for e in episodes), sizes, strict=True)), target
        )
        return
    # Cut at multiples of one size, so that no short task is left over to idle a worker.
    share = total / max(1, round(total / target))
    middles = np.cumsum(sizes) - np.array(sizes) / 2
    for _, run in itertools.groupby(
        zip(middles // share, episodes, strict=True), lambda pair: pair[0]
    ):
        yield [episode for _, episode in run]


def _hold_out(episodes: list[Planned], first_new: int, fraction: float) -> list[Planned]:
    """Move new episodes to `val` by a hash of their names, so that no other episode matters."""
    draws = {
        episode.id: int.from_bytes(
            hashlib.sha256(f"{episode.file}\0{episode.name}".encode()).digest()[:8]
        )
        / 2**64
        for episode in episodes
        if fraction and episode.id >= first_new and episode.split == "train"
    }
    held = {number for number, draw in draws.items() if draw < fraction}
    if draws and first_new == 0:  # In a small first build, chance could leave a split empty.
        if not held:
            held.add(min(draws, key=draws.__getitem__))
        if len(held) == len(draws):
            held.remove(max(draws, key=draws.__getitem__))
    return [dataclasses.replace(e, split="val") if e.id in held else e for e in episodes]
