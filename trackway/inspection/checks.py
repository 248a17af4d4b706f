"""Runs every check on one episode at a time, and gathers what they see into findings."""

import collections
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trackway.data.stats.statistics import Statistics, degenerate_columns
from trackway.data.storage.schema import Schema
from trackway.inspection import cameras, idle, motion
from trackway.inspection.clocks import timestamp_gaps
from trackway.inspection.copies import copied_actions
from trackway.inspection.findings import KINDS, Case, Finding, Sighting, as_ranges
from trackway.inspection.jumps import jumps
from trackway.inspection.lag import Lag
from trackway.inspection.reading import Episode, Unread, language_key
from trackway.inspection.signals import Signals, Usual, clock_keys
from trackway.inspection.stuck import Streams
from trackway.text import counted

_SHORT_SHARE = 0.1
# These come from how a dataset was recorded, and some of its episodes move too little to show it.
_SYSTEMATIC, _SYSTEMATIC_SHARE = ("timestamp_gap", "action_equals_state", "lag"), 0.8


class Habits(NamedTuple):
    """What a sample shows of a dataset, besides each column's `Usual`."""

    fps: float | None = None
    wide: Signals | None = None  # a few columns of the widest fields, which `streams` watches too
    streams: Streams | None = None
    lag: Lag | None = None
    hold_reward: float | None = None  # the mean one, if episodes often end in a rewarded hold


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
        habits: Habits | None = None,
    ) -> None:
        """`usual` is for the state, and then for the actions. `length` is the median episode's."""
        self._usual_length, self._habits, self._clocks = (
            length,
            habits or Habits(),
            clock_keys(schema),
        )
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
        return self._habits.lag.as_json(*self._usual) if self._habits.lag else None

    def ends_in_rewarded_hold(self, episode: Episode) -> bool:
        sightings = self._idle_ends(*(signals.of(episode) for signals in self._usual))
        return any(
            kind == "idle_end" and idle.is_rewarded_hold(episode, step or 0)
            for kind, _, step, _ in sightings
        )

    def add(self, episode: Episode) -> list[Sighting]:
        """As `look`, with duplicates, and keeps what it saw for `findings`."""
        self._examined[episode.split].append(episode.id)
        seen = [*self.look(episode), *self._duplicate(episode)]
        for kind, field, step, note in seen:
            case = Case(episode.id, episode.split, episode.source, step, note)
            self._finding(kind, field).cases.append(case)
        return seen

    def add_unread(self, unread: Unread) -> None:
        finding = self._finding("damaged" if unread.is_damaged else "unreadable", None)
        finding.cases += [Case(number, unread.split, "", None, "") for number in unread.ids]
        if unread.reason not in (reasons := finding.summary.splitlines()):
            finding.summary = "\n".join([*reasons, unread.reason])

    def findings(self, split: str, statistics: Statistics) -> list[Finding]:
        """`statistics` are those of `split`."""
        total = sum(map(len, self._examined.values()))
        for finding in self._findings.values():
            least = total * (_SYSTEMATIC_SHARE if finding.kind in _SYSTEMATIC else 1)
            finding.is_universal = (
                finding.kind not in ("unreadable", "damaged") and len(finding.episodes) >= least > 1
            )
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
        (observed, of_state), (acted, of_actions) = self._usual.items()
        state, actions = observed.of(episode), acted.of(episode)
        yield from motion.non_finite(self._schema, episode)
        yield from motion.outliers(observed, of_state, state)
        yield from motion.outliers(acted, of_actions, actions)
        for key in self._clocks:
            yield from timestamp_gaps(key, episode)
        yield from self._motion(episode, state, actions)
        usual, moving = (of_state, state) if observed.keys else (of_actions, actions)
        if episode.frames:
            counts = usual.is_smooth if usual.is_smooth.any() else usual.span > 0
            scaled = moving[:, counts] / usual.span[counts]
            for key, frames in episode.frames.items():
                yield from cameras.check_camera(key, self._schema.steps[key], frames, scaled)
        if self._language and not "".join(episode.texts[self._language]).replace("\0", "").strip():
            yield Sighting("blank_instruction", self._language, None, "")
        yield from _misplaced_flags(episode)

    def _motion(
        self, episode: Episode, state: np.ndarray, actions: np.ndarray
    ) -> Iterator[Sighting]:
        """One fault can look like another, so each is reported as its likeliest cause alone."""
        (observed, of_state), (acted, _) = self._usual.items()
        _, wide, streams, lag, hold_reward = self._habits
        stalls = (
            list(streams.stalls([state, wide.of(episode), actions])) if streams and wide else []
        )
        is_stale = np.zeros(state.shape, bool)
        for _, steps, columns in stalls:
            is_stale[steps, columns[columns < state.shape[1]]] = True
        resets = list(jumps(observed, of_state, state, is_stale))
        stalls = [stall for stall in stalls if all(stall.steps.stop != r.step for r in resets)]
        copies = list(copied_actions(observed, acted, state, actions))
        yield from (*resets, *copies, *(stall.sighting for stall in stalls))
        idle_ends = list(self._idle_ends(state, actions))
        if lag and not (resets or stalls or copies):
            steps = {kind: step for kind, _, step, _ in idle_ends}
            active = slice(steps.get("idle_start"), steps.get("idle_end"))
            yield from lag.look(state[active], actions[active])
        for seen in idle_ends:
            if seen.kind == "idle_end":
                if any(stall.steps.stop == len(actions) for stall in stalls):
                    continue
                if hold_reward is not None and idle.is_rewarded_hold(
                    episode, seen.step or 0, hold_reward
                ):
                    continue
            yield seen

    def _idle_ends(self, state: np.ndarray, actions: np.ndarray) -> Iterator[Sighting]:
        (observed, of_state), (_, of_actions) = self._usual.items()
        usual, moving = (of_state, state) if observed.keys else (of_actions, actions)
        if not len(actions):
            return
        # A gripper that opens is no rest, also if only its command shows it, or it is seldom used.
        commands = actions[:, of_actions.step == 0][
            np.minimum(np.arange(len(moving)), len(actions) - 1)
        ]
        switches = np.hstack([moving[:, usual.span == 0], commands])
        yield from idle.idle_start(usual, moving, actions, switches, self._habits.fps)
        yield from idle.idle_end(usual, moving, switches, self._habits.fps)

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
