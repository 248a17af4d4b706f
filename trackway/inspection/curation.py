"""Turns findings into edits, and joins them to those that a person has made."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from trackway.data.storage.edits import Edit, Edits
from trackway.inspection import idle
from trackway.inspection.findings import KINDS, Case, Finding, Sighting, redundant_copies
from trackway.inspection.reading import Episode


def active_steps(episode: Episode, sightings: Sequence[Sighting]) -> range | None:
    """The stored steps to keep, with one idle step at each cut. None where nothing is to be cut.

    It is empty if the episode never moves.
    """
    steps = {kind: step for kind, _, step, _ in sightings if step is not None}
    whole = range(episode.start, episode.start + episode.length)
    start, last = steps.get("idle_start", whole.start), steps.get("idle_end", whole.stop - 1)
    if "idle_end" in steps and idle.ending_matters(episode, last - episode.start):
        last = whole[-1]
    if "idle_start" in steps and start >= last - episode.has_filler:
        return range(0)
    return None if (kept := range(start, last + 1)) == whole or not whole else kept


def taken_along(applied: Edits, edits: Edits) -> Edits:
    """Both files' edits. Where they disagree about an episode, `edits` wins."""
    both = {}
    for number, theirs in applied.episodes.items():
        ours = edits[number]
        both[number] = Edit(
            exclude=theirs.exclude if ours.exclude is None else ours.exclude,
            keep=ours.keep or theirs.keep,
            instruction=theirs.instruction if ours.instruction is None else ours.instruction,
            labels=tuple(dict.fromkeys((*ours.labels, *theirs.labels))),
            note="; ".join(filter(None, (ours.note, theirs.note * (theirs.note not in ours.note)))),
        )
    return edits.updated(both)


def with_findings(edits: Edits, findings: Sequence[Finding], active: Mapping[int, range]) -> Edits:
    """`active` is `active_steps` by episode.

    A finding's label records that it has been acted on, so that what a person undid stays undone.
    """
    cases: dict[int, list[tuple[Finding, Case]]] = collections.defaultdict(list)
    for finding in findings:
        if finding.singles_out and not finding.copies:
            for case in finding.cases:
                if _is_news(edits[case.episode_id], finding.kind, case):
                    cases[case.episode_id].append((finding, case))
    # Where nothing ever moves, the state is not what shows the motion.
    moves = any(active.values()) or not any(f.is_universal for f in findings if KINDS[f.kind].trims)
    edits = edits.updated(
        {
            number: _joined(edits[number], news, active.get(number), moves)
            for number, news in cases.items()
        }
    )
    excluded = {number for number, edit in edits.episodes.items() if edit.exclude}
    return edits.updated(
        {
            copy: _marked(edits[copy], {"duplicate": [f"duplicate: of episode {kept}"]}, True)
            for copy, kept in redundant_copies(findings, excluded).items()
            if "duplicate" not in edits[copy].labels
        }
    )


def _is_news(edit: Edit, kind: str, case: Case) -> bool:
    """Neither acted on before, nor cured by the edit."""
    if kind in edit.labels or (kind == "blank_instruction" and (edit.instruction or "").strip()):
        return False
    return edit.keep is None or case.step is None or edit.keep[0] <= case.step < edit.keep[1]


def _joined(
    edit: Edit, news: Sequence[tuple[Finding, Case]], active: range | None, moves: bool
) -> Edit:
    reasons: dict[str, list[str]] = collections.defaultdict(list)
    for finding, case in news:
        where = f" in {finding.field}" * bool(finding.field)
        when = f" at step {case.step}" * (case.step is not None)
        reasons[finding.kind].append(
            f"{finding.kind}{where}{when}" + f": {case.note}" * bool(case.note)
        )
    trims = {kind for kind in KINDS if KINDS[kind].trims}
    excludes = not trims.issuperset(reasons)
    if trims & reasons.keys() and edit.keep is None and trims.isdisjoint(edit.labels):
        if active:
            edit = dataclasses.replace(edit, keep=(active.start, active.stop))
        excludes |= active is not None and not active and moves
    return _marked(edit, reasons, excludes)


def _marked(edit: Edit, reasons: Mapping[str, Sequence[str]], excludes: bool) -> Edit:
    notes = [edit.note, *(note for notes in reasons.values() for note in notes)]
    return dataclasses.replace(
        edit,
        exclude=True if excludes and edit.exclude is None else edit.exclude,
        labels=(*edit.labels, *reasons),
        note="; ".join(filter(None, notes)),
    )
