"""Runs every check on one episode at a time, and gathers what they see into findings."""

import collections
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trackway.data.stats.statistics import Statistics, degenerate_columns
from trackway.data.storage.schema import Schema
from trackway.inspection import cameras, motion
from trackway.inspection.clocks import timestamp_gaps
from trackway.inspection.dynamics import Dynamics
from trackway.inspection.findings import KINDS, Case, Finding, Sighting, as_ranges
from trackway.inspection.reading import Episode, Unread, language_key, tidy
from trackway.inspection.signals import Signals, Usual, clock_keys
from trackway.text import counted

_SHORT_SHARE = 0.1


def content_digest(schema: Schema, episode: Episode) -> bytes | None:
    """The same for duplicates, and None if there is nothing to compare.

    It is of observations and actions alone, as a copy often has another name or instruction.
    """
    language = language_key(schema)
    texts = {k: repr(text).encode() for k, text in episode.texts.items() if k != language}
    parts = [
        np.ascontiguousarray(column)
        for key, column in (episode.numbers | texts | episode.undecoded).items()
        if key.split("/")[0] in ("observation", "action")
    ]
    for frames in episode.frames.values():
        parts += [frames[step] for step in cameras.evenly(len(frames), 3)]
    if not (parts and episode.length):
        return None
    digest = hashlib.blake2b(str(episode.length).encode(), digest_size=16)
    for part in parts:
        digest.update(part.tobytes())
    return digest.digest()


class Checks:
    def __init__(
        self,
        schema: Schema,
        usual: Mapping[Signals, Usual],
        length: float,
        dynamics: Dynamics | None = None,
        extremes: Mapping[str, tuple[float, float]] = {},
    ) -> None:
        """`usual` is for the state first, and the actions last. `length` is the median episode's.

        `extremes` are the usual ones of each wide field.
        """
        self._usual_length, self._clocks = length, clock_keys(schema)
        self._dynamics, self._extremes = dynamics or Dynamics(usual), extremes
        self._schema, self._usual, self._language = schema, usual, language_key(schema)
        self._findings: dict[tuple[str, str | None], Finding] = {}
        self._examined: dict[str, list[int]] = collections.defaultdict(list)
        self._originals: dict[bytes, tuple[str, int]] = {}
        self._copies: dict[tuple[str, str], list[int]] = collections.defaultdict(list)

    def look(self, episode: Episode) -> list[Sighting]:
        """Everything but duplicates, at stored steps. It keeps nothing of the episode."""
        with np.errstate(invalid="ignore", over="ignore"):
            return [
                seen if seen.step is None else seen._replace(step=episode.start + seen.step)
                for seen in self._look(episode)
            ]

    @property
    def lag(self) -> dict[str, Any] | None:
        """The dataset's usual one, if its state follows any of its commands."""
        observed, *_, acted = self._usual
        return self._dynamics.lag.as_json(observed, acted) if self._dynamics.lag else None

    def add(self, episode: Episode) -> list[Sighting]:
        """As `look`, with duplicates, and keeps what it saw for `findings`."""
        self._examined[episode.split].append(episode.id)
        seen = [*self.look(episode), *self._duplicate(episode)]
        for kind, field, step, note in seen:
            case = Case(episode.id, episode.split, episode.source, step, note)
            self._finding(kind, field).cases.append(case)
        return seen

    def add_unread(self, unread: Unread) -> None:
        finding = self._finding(unread.kind, None)
        finding.cases += [Case(number, unread.split, "", None, "") for number in unread.ids]
        if unread.reason not in (reasons := finding.summary.splitlines()):
            finding.summary = "\n".join([*reasons, unread.reason])

    def findings(self, split: str, statistics: Statistics) -> list[Finding]:
        """`statistics` are those of `split`."""
        total = sum(map(len, self._examined.values()))
        for finding in self._findings.values():
            if share := KINDS[finding.kind].universal_share:
                finding.is_universal = len(finding.episodes) >= share * total > 1
            notes = {case.note for case in finding.cases}
            if finding.kind == "flags" and len(notes) == 1:
                finding.summary = f"{finding.field} {notes.pop()}."
                finding.cases = [case._replace(note="") for case in finding.cases]
        if self._copies:
            self._finding("duplicate", None).summary = "\n".join(self._describe_copies())
        everyone = [Case(number, split, "", None, "") for number in self._examined[split]]
        for key, entry in statistics.items():
            lines = [
                f"{key}{f'[{as_ranges(columns)}]' * (len(entry['mean']) > 1)} is {how}."
                for how, columns in degenerate_columns(entry).items()
            ]
            if lines and key != "reward":  # Demonstrations seldom have one.
                self._findings["constant", key] = Finding(
                    "constant", key, everyone, "\n".join(lines)
                )
        order = list(KINDS)
        return sorted(self._findings.values(), key=lambda f: (order.index(f.kind), f.field or ""))

    def _finding(self, kind: str, field: str | None) -> Finding:
        return self._findings.setdefault((kind, field), Finding(kind, field))

    def _look(self, episode: Episode) -> Iterator[Sighting]:
        if episode.length < max(1, _SHORT_SHARE * self._usual_length):
            note = f"{counted(episode.length, 'step')}, where the median is {self._usual_length:g}"
            yield Sighting("short", None, None, note)
        if not episode.length:
            return
        (observed, of_state), *_, (acted, of_actions) = self._usual.items()
        parts = [signals.of(episode) for signals in self._usual]
        yield from motion.non_finite(self._schema, episode)
        yield from motion.outliers(observed, of_state, parts[0])
        yield from motion.outliers(acted, of_actions, parts[-1])
        for key, usual in self._extremes.items():
            yield from motion.wide_outliers(key, usual, episode.real(key))
        for key in self._clocks:
            yield from timestamp_gaps(key, episode)
        yield from self._dynamics.look(episode, parts)
        for key, frames in episode.frames.items():
            field = self._schema.steps[key]
            yield from cameras.check_camera(key, field, frames, self._dynamics.motion(parts))
        if self._language and not tidy("".join(episode.texts[self._language])):
            yield Sighting("blank_instruction", self._language, None, "")
        yield from _misplaced_flags(episode)

    def _duplicate(self, episode: Episode) -> Iterator[Sighting]:
        if (digest := content_digest(self._schema, episode)) is None:
            return
        split, number = self._originals.setdefault(digest, (episode.split, episode.id))
        if (split, number) != (episode.split, episode.id):
            self._copies[split, episode.split].append(number)
            self._finding("duplicate", None).copies.setdefault(number, []).append(episode.id)
            yield Sighting("duplicate", None, None, f"the same as episode {number} of {split}")

    def _describe_copies(self) -> Iterator[str]:
        for (first, second), originals in self._copies.items():
            sizes = {len(self._examined[first]), len(self._examined[second]), len(originals)}
            count = counted(len(originals), "episode")
            if first == second:
                yield f"{first} repeats {count} of its own."
            elif len(sizes) == 1 and len(set(originals)) == len(originals):
                yield f"{first} and {second} are the same {count}."
            else:
                yield f"{second} repeats {count} of {first}."


def _misplaced_flags(episode: Episode) -> Iterator[Sighting]:
    for key, place in (("is_first", 0), ("is_last", episode.length - 1)):
        steps = (
            np.flatnonzero(episode.numbers[key][:, 0]).tolist()
            if key in episode.numbers
            else [place]
        )
        if not steps:
            yield Sighting("flags", key, None, "is never set")
        elif wrong := [step for step in steps if step != place]:
            yield Sighting("flags", key, wrong[0], "is set inside the episode")
