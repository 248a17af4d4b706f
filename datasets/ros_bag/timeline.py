"""Finds a recording's episodes: the stretches in which every chosen value is fresh."""

import bisect
import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pipelines.sources import BadSource
from trackway.text import counted

from . import clocks, markers
from .fields import Choice, matching_topics, unknown_topic
from .holding import Presence
from .options import BagOptions
from .part import EARLIEST, LATEST, SECOND
from .recording import Recording
from .streams import Camera, Numbers, Stream, Text, nanoseconds, open_stream

_PAUSES_SHOWN = 4
_NOTABLE_SHARE = 0.1  # of a recording, left out at one of its ends
_NOTABLE_HOLD = 1.9  # steps
_NOTABLE_FRAMES = 10_000  # in an episode
_SLOW_START = SECOND // 2  # Topics that resume together do not do so in the same nanosecond.

# In nanoseconds. A stretch includes its ends, and a hole does not.
Stretch = tuple[int, int]
Hole = tuple[int, int]


class Steps(NamedTuple):
    """An episode, as a range of the steps of one stretch."""

    start: int  # of the stretch that they are in
    numbers: range


class Timeline:
    """The `episodes` of a choice of fields, and `warnings` about what they leave out."""

    def __init__(
        self, recording: Recording, choice: Choice, fps: float, options: BagOptions
    ) -> None:
        self._fps, self._options = fps, options
        self._series = {stream: stream.series(paths) for stream, paths in choice.paths.items()}
        self._check_ages(recording)
        marker = self._open_marker(recording)
        breaks = list(markers.breaks(marker, options.stop_words)) if marker else []
        self.warnings: list[str] = []
        self.origin, finish = recording.start, recording.end
        everything = [p for presences in self._series.values() for p in presences.values()]
        if options.clock == "header":
            self.warnings += clocks.check_stamps(self._series, [marker] if marker else [])
            self.origin, finish = min(p.first for p in everything), max(p.last for p in everything)

        # Commands say how long the robot was being driven.
        drivers = [s for s in self._series if s.is_action]
        drivers = drivers or [s for s in self._series if not isinstance(s, Text)]
        driving = [p for stream in drivers for p in self._series[stream].values()]
        start, end = max(p.first for p in everything), max(p.last for p in driving)
        if options.gap:
            breaks += _silences(driving, nanoseconds(options.gap))
        takes = _without([(start, end)], breaks)
        stale = {
            (stream, path): list(_stale(stream, presence))
            for stream, presences in self._series.items()
            for path, presence in presences.items()
        }
        stretches = _without(takes, (hole for holes in stale.values() for hole in holes))
        if not stretches:
            raise BadSource(self._why_empty(bool(marker) and start <= end and not takes))
        self.episodes = [steps for stretch in stretches for steps in self._steps(stretch)]
        self.warnings[:0] = self._dropouts(stale, takes)
        self.warnings += self._lost_ends(start, end, finish, drivers[0].is_action)
        self.warnings += self._slow_topics()
        self.warnings += self._long_episodes()
        self.warnings += self._idle_options()

    def grid(self, steps: Steps) -> np.ndarray:
        numbers = np.arange(steps.numbers.start, steps.numbers.stop)
        return steps.start + np.rint(numbers * SECOND / self._fps).astype(np.int64)

    def _steps(self, stretch: Stretch) -> Iterator[Steps]:
        start, end = stretch
        count = int((end - start + 1) * self._fps / SECOND) + 1
        count -= self.grid(Steps(start, range(count - 1, count)))[0] > end
        seconds = self._options.max_seconds
        most = max(1, round(seconds * self._fps)) if seconds else count
        return (Steps(start, range(n, min(n + most, count))) for n in range(0, count, most))

    def _check_ages(self, recording: Recording) -> None:
        known = {"*", *(topic.strip("/") for topic in recording.topics)}
        for topic in self._options.max_age if isinstance(self._options.max_age, dict) else ():
            if topic.strip("/") not in known:
                raise unknown_topic(recording, topic, "max_age")

    def _open_marker(self, recording: Recording) -> Stream | None:
        if (pattern := self._options.marker) is None:
            return None
        if len(topics := matching_topics(recording, pattern, "marker")) != 1:
            raise unknown_topic(recording, pattern, "marker")
        return open_stream(recording, topics[0], self._options, is_action=False)

    def _seconds(self, time: int) -> str:
        return f"{(time - self.origin) / SECOND:.2f} s"

    def _label(self, stream: Stream, paths: list[str]) -> str:
        if not isinstance(stream, Numbers) or len(paths) == len(self._series[stream]):
            return stream.topic
        joints = dict.fromkeys(stream.values[path].joint or path for path in paths)
        return f"{stream.topic} ({', '.join(joints)})"

    def _why_empty(self, is_the_marker: bool) -> str:
        if is_the_marker:
            return f"{self._options.marker} begins no episode while the chosen topics speak. Check `marker`"
        spans: dict[tuple[Stream, int, int], list[str]] = collections.defaultdict(list)
        for stream, presences in self._series.items():
            for path, presence in presences.items():
                spans[stream, presence.first, presence.last].append(path)
        described = "; ".join(
            f"{self._label(stream, paths)} from {self._seconds(first)} to {self._seconds(last)}"
            for (stream, first, last), paths in spans.items()
        )
        return (
            f"The chosen topics are never all fresh at once: {described}. "
            "Choose fewer, or raise the option `max_age`"
        )

    def _dropouts(
        self, stale: dict[tuple[Stream, str], list[Hole]], takes: list[Stretch]
    ) -> Iterator[str]:
        """One warning for each topic, or for each set of its joints that fall silent together."""
        together = collections.defaultdict(list)
        for (stream, path), holes in stale.items():
            if costly := tuple(hole for hole in holes if _costs_steps(hole, takes)):
                together[stream, stream.age_limit(self._series[stream][path]), costly].append(path)
        for (stream, limit, costly), paths in together.items():
            longest = sorted(costly, key=lambda hole: hole[0] - hole[1])[:_PAUSES_SHOWN]
            pauses = [
                f"for {((takes[-1][1] if end == LATEST else end) - start + limit) / SECOND:.3g} s from "
                f"{self._seconds(start - limit)}{' to the end' * (end == LATEST)}"
                for start, end in sorted(longest)
            ]
            more = len(costly) - len(longest)
            yield (
                f"{self._label(stream, paths)} is silent {', '.join(pauses)}"
                + f", and {counted(more, 'shorter time')}" * bool(more)
                + f". An episode ends once its value is {limit / SECOND:.3g} s old. To hold it longer, "
                f"pass --config.options.max_age.{stream.topic}=SECONDS."
            )

    def _lost_ends(self, start: int, end: int, finish: int, has_actions: bool) -> Iterator[str]:
        notable = max(SECOND, _NOTABLE_SHARE * (finish - self.origin))
        if start - self.origin > notable:
            for stream, presences in self._series.items():
                if late := [
                    path for path, presence in presences.items() if presence.first == start
                ]:
                    yield (
                        f"Its first {self._seconds(start)} are not stored: they precede the first "
                        f"message of {self._label(stream, late)}."
                    )
        if finish - end > notable:
            last = "command" if has_actions else "message of a chosen topic"
            yield f"Its last {(finish - end) / SECOND:.2f} s are not stored: they follow the last {last}."

    def _slow_topics(self) -> Iterator[str]:
        for stream, presences in self._series.items():
            interval = min(presence.interval for presence in presences.values()) / SECOND
            if interval * self._fps > _NOTABLE_HOLD and not (
                stream.is_action or isinstance(stream, Text)
            ):
                yield (
                    f"{stream.topic} comes at {1 / interval:.3g} Hz, so at {self._fps:g} fps each of its "
                    f"values is repeated for {interval * self._fps:.0f} steps."
                )

    def _idle_options(self) -> Iterator[str]:
        options, stored = self._options, {stream.topic.strip("/") for stream in self._series}
        for topic in options.max_age if isinstance(options.max_age, dict) else ():
            if topic.strip("/") not in {"*", *stored}:
                yield f"`max_age` names {topic}, which is not stored, and so does nothing."
        if options.action_lead and not any(stream.is_action for stream in self._series):
            yield "`action_lead` does nothing without an action. Name one with --action."
        if options.stop_words != BagOptions.stop_words and options.marker is None:
            yield "`stop_words` does nothing without the option `marker`."

    def _long_episodes(self) -> Iterator[str]:
        steps = max(len(episode.numbers) for episode in self.episodes)
        frames = steps * sum(isinstance(stream, Camera) for stream in self._series)
        if frames > _NOTABLE_FRAMES and not self._options.max_seconds:
            yield (
                f"An episode has {frames:,} frames, which a worker holds in memory and which must fit "
                "one record. To cut it, set the option `max_seconds`, `gap` or `marker`."
            )


def _stale(stream: Stream, presence: Presence) -> Iterator[Hole]:
    limit = stream.age_limit(presence)
    for before, after in [*presence.pauses, (presence.last, LATEST)]:
        if after - before > limit:
            yield before + limit, after


def _silences(presences: list[Presence], gap: int) -> list[Hole]:
    """Where none of them speaks for longer than `gap`."""
    speaking: list[Hole] = []
    for presence in presences:
        ends = [time for pause in presence.pauses if pause[1] - pause[0] > gap for time in pause]
        ends = [presence.first, *ends, presence.last]
        speaking += zip(ends[::2], ends[1::2], strict=True)
    return [
        (start, end) for start, end in _without([(EARLIEST, LATEST)], speaking) if end - start > gap
    ]


def _without(stretches: list[Stretch], holes: Iterable[Hole]) -> list[Stretch]:
    pending, left = collections.deque(sorted(set(holes))), []
    resumes = EARLIEST
    for start, end in stretches:
        start = max(start, resumes)
        while pending and pending[0][0] < end:
            before, after = pending.popleft()
            if start <= before:
                left.append((start, before))
            resumes = max(resumes, after)
            start = max(start, after)
        if start <= end:
            left.append((start, end))
    return left


def _costs_steps(hole: Hole, takes: list[Stretch]) -> bool:
    """A silence between two takes is expected."""
    for number in range(bisect.bisect(takes, hole[0], key=lambda take: take[1]), len(takes)):
        start, end = takes[number]
        if start >= hole[1]:
            break
        if start <= hole[0] or end < hole[1] or hole[1] - start > _SLOW_START:
            return True
    return False
