"""One chosen topic: when its values were heard, and what they are at each step of a grid."""

import collections
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pipelines.sources import BadSource, Frames

from . import images, repairs
from .definitions import Decoder
from .holding import Held, Presence
from .layouts import Layout, Layouts, Value
from .options import BagOptions
from .part import SECOND, Batch
from .recording import Recording

TEXT = "std_msgs/msg/String"
FOREVER = 2**60

# The least that a default age limit can be. A controller goes on with its last command, and
# people pause between commands, whereas a sensor that pauses has failed.
_OBSERVATION_AGE, _ACTION_AGE, _INTERVALS_OF_AGE = 0.5, 1.5, 3
_MOST_NAMED_VALUES = 4096
_POINT_CLOUD = "sensor_msgs/msg/PointCloud2"


def nanoseconds(seconds: float) -> int:
    return min(round(seconds * SECOND), FOREVER)


class Stream:
    """A topic whose every message replaces the one before. Only those that steps hold are read."""

    def __init__(
        self, recording: Recording, decoder: Decoder, options: BagOptions, is_action: bool
    ) -> None:
        self._recording, self._decoder, self._options = recording, decoder, options
        self.topic, self.type, self.is_action = decoder.topic.name, decoder.topic.type, is_action
        self.warnings: list[str] = []
        self._first = recording.first_payload(self.topic)
        self._lead = nanoseconds(options.action_lead) * is_action
        self.uses_stamps = (
            options.clock == "header"
            and decoder.has_header
            and bool(self._stamps([self._first])[0])
        )
        # For each batch: its receive times' range, its stamps' range, and how far they lag.
        self._ranges: list[tuple[int, int, int, int]] = []
        self.delays: list[tuple[int, int, int]] = []  # least, median, most

        ages = options.max_age
        if isinstance(ages, dict):
            by_topic = {name.strip("/"): age for name, age in ages.items()}
            ages = by_topic.get(self.topic.strip("/"), by_topic.get("*"))
        self._max_age = ages or (options.gap if is_action else None)
        self._least_age = nanoseconds(
            self._max_age or (_ACTION_AGE if is_action else _OBSERVATION_AGE)
        )
        self._shortest_pause = min(self._least_age, nanoseconds(options.gap or FOREVER))

    def age_limit(self, presence: Presence) -> int:
        return max(self._least_age, 0 if self._max_age else _INTERVALS_OF_AGE * presence.interval)

    def series(self, paths: Sequence[str]) -> dict[str, Presence]:
        """What must be fresh for `paths` to be known: by joint, or as "" for the whole topic."""
        return {"": self._presence}

    def messages(self) -> Iterator[tuple[int, Any]]:
        """Every message, decoded, with its time."""
        for times, places in self._all_batches():
            yield from zip(
                times.tolist(), map(self._decoder.decode, self._payloads(places)), strict=True
            )

    @functools.cached_property
    def _presence(self) -> Presence:
        presence = Presence(self._shortest_pause)
        for times, _ in self._all_batches():
            presence.add(times)
        return presence

    def _all_batches(self) -> Iterator[Batch]:
        for received, places in self._recording.index(self.topic):
            times = self._times(received, places)
            if self.uses_stamps:
                self._ranges.append((received[0], received[-1], times.min(), times.max()))
                lag = received - times - self._lead
                self.delays.append((int(lag.min()), int(np.median(lag)), int(lag.max())))
            yield times, places

    def _batches(self, grid: np.ndarray, paths: Sequence[str]) -> Iterator[Batch]:
        """The messages that a step of the grid may hold."""
        start = int(grid[0]) - max(map(self.age_limit, self.series(paths).values()))
        first, last = start + self._lead, int(grid[-1]) + self._lead
        if self.uses_stamps:
            near = [r for r in self._ranges if r[2] <= grid[-1] and start <= r[3]]
            first, last = int(near[0][0]), int(near[-1][1])
        for received, places in self._recording.index(self.topic, first, last):
            yield self._times(received, places), places

    def _times(self, received: np.ndarray, places: np.ndarray) -> np.ndarray:
        if not self.uses_stamps:
            return received - self._lead
        stamps = self._stamps([data[:12] for data in self._payloads(places)])
        if not stamps.all():
            raise BadSource(f"Some header stamps of {self.topic} are zero. Use the clock 'receive'")
        return stamps - self._lead

    def _stamps(self, payloads: list[bytes]) -> np.ndarray:
        """A stamp follows four bytes: ROS 1's sequence number, or the byte order of CDR."""
        heads = np.frombuffer(b"".join(data[:12] for data in payloads), "<u4").reshape(-1, 3)
        is_big_endian = (heads[:, :1] & 0xFF00 == 0) & (not self._decoder.is_ros1)
        heads = np.where(is_big_endian, heads.byteswap(), heads).astype(np.int64)
        return heads[:, 1] * SECOND + heads[:, 2]

    def _payloads(self, places: np.ndarray) -> Iterator[bytes]:
        return self._recording.payloads(self.topic, places)

    def _held(self, grid: np.ndarray, paths: Sequence[str] = ()) -> tuple[np.ndarray, np.ndarray]:
        """The places of the messages in use, and for how many steps each is held."""
        held = Held(grid, 2, np.int64)
        for times, places in self._batches(grid, paths):
            held.offer(times, places)
        places = held.values()
        starts = np.flatnonzero(np.diff(places, axis=0, prepend=-1).any(axis=1))
        return places[starts], np.diff(starts, append=len(grid))


class Text(Stream):
    """A topic of strings, which stay true until the next."""

    def age_limit(self, presence: Presence) -> int:
        return super().age_limit(presence) if self._max_age else FOREVER

    def read(self, grid: np.ndarray) -> np.ndarray:
        places, repeats = self._held(grid)
        texts = [self._decoder.decode(data).data for data in self._payloads(places)]
        return np.array(texts, object).repeat(repeats)


class Camera(Stream):
    """A topic of raw or compressed images."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if doubt := images.doubt(self._decoder.decode(self._first)):
            self.warnings.append(
                f"{self.topic} {doubt}. If it looks wrong, pass --color-order bgr."
            )

    def read(self, grid: np.ndarray) -> Frames:
        def frames() -> Iterator[np.ndarray | bytes]:
            places, repeats = self._held(grid)
            for data, count in zip(self._payloads(places), repeats.tolist(), strict=True):
                yield from [images.frame(self._decoder.decode(data))] * count

        return Frames(len(grid), frames)


class Numbers(Stream):
    """Any other topic, as its numbers by path."""

    def __init__(self, layouts: Layouts, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._layouts, self._sample = layouts, layouts.of(self._first)
        self.unmeasured = list(self._sample.texts)  # paths that no setting can store

    @property
    def values(self) -> dict[str, Value]:
        return self._sample.values

    def read(
        self, grid: np.ndarray, paths: Sequence[str]
    ) -> tuple[dict[str, np.ndarray], list[str]]:
        """A float64 column for each path, and any warnings."""
        needed = repairs.with_companions(paths, self.values, self.type)
        columns = dict(zip(needed, self._read(grid, needed).T, strict=True))
        warnings = repairs.repair(columns, self.values, self.type)
        return columns, [f"{self.topic}: {warning}" for warning in warnings]

    def _read(self, grid: np.ndarray, paths: tuple[str, ...]) -> np.ndarray:
        places, repeats = self._held(grid, paths)
        numbers = np.empty((len(places), len(paths)))
        for layout, positions, rows in self._layouts.group(self._payloads(places)):
            if layout is not self._sample:
                self._check_alike(layout, paths)
            numbers[positions] = layout.read(rows, paths)
        return numbers.repeat(repeats, axis=0)

    def _check_alike(self, layout: Layout, paths: tuple[str, ...]) -> None:
        """A list that is taken whole must keep its length."""
        lost, taken = [path for path in paths if path not in layout.values], set(paths)
        for path in lost or layout.values.keys() - self.values.keys():
            segments = path.split("/")
            depth = next(
                (n for n, segment in enumerate(segments) if segment.isdigit()), len(segments)
            )
            stem = "/".join(segments[:depth])
            members = [other for other in self.values if other.startswith(f"{stem}/")]
            if lost or (members and members[-1] in taken and members[0] in taken):
                raise self._changing_length(stem, "Name parts of it that every message has")

    def _changing_length(self, array: str, remedy: str) -> BadSource:
        return BadSource(
            f"{self.topic}/{array} changes its length from message to message, and steps need one "
            f"shape. {remedy}"
        )


class Joints(Numbers):
    """Messages that name their values. Each may name others, so every joint is a series of its own."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lengths: dict[str, set[int]] = collections.defaultdict(set)  # of unnamed arrays

    @property
    def values(self) -> dict[str, Value]:
        return self._survey[0]

    def series(self, paths: Sequence[str]) -> dict[str, Presence]:
        needed = repairs.with_companions(paths, self.values, self.type)
        return {path: self._survey[1][path] for path in needed}

    @functools.cached_property
    def _survey(self) -> tuple[dict[str, Value], dict[str, Presence]]:
        values: dict[str, Value] = {}
        presences: dict[str, Presence] = {}
        points = 0
        # Values that every message so far has measured share one record.
        always = Presence(self._shortest_pause)
        for times, places in self._all_batches():
            measured: dict[str, np.ndarray] = {}
            for layout, positions, rows in self._layouts.group(self._payloads(places)):
                paths, points = tuple(layout.values), max(points, layout.points)
                arrays = collections.Counter(v.array for v in layout.values.values() if v.array)
                for array, length in arrays.items():
                    self._lengths[array].add(length)
                for path, column in zip(
                    paths, np.isfinite(layout.read(rows, paths)).T, strict=True
                ):
                    if path not in measured:
                        values.setdefault(path, layout.values[path])
                        measured[path] = np.zeros(len(times), bool)
                    measured[path][positions] = column
                if len(values) > _MOST_NAMED_VALUES:
                    raise BadSource(
                        f"{self.topic} names over {_MOST_NAMED_VALUES} values. Choose another topic"
                    )
            for path in values:
                if path not in presences:
                    presences[path] = Presence(self._shortest_pause) if always.count else always
                if presences[path] is always:
                    if path in measured and measured[path].all():
                        continue
                    presences[path] = copy.deepcopy(always)
                if path in measured:
                    presences[path].add(times[measured[path]])
            always.add(times)
        if points > 1:
            self.warnings.append(
                f"{self.topic} has trajectories of up to {points} points, and only the "
                f"{self._options.trajectory_point} of each is stored. See the option `trajectory_point`."
            )
        named = {path.removesuffix(f"/{v.joint}") for path, v in values.items() if v.joint}
        if unnamed := sorted({v.array for v in values.values() if v.array in named}):
            self.warnings.append(
                f"Some messages of {self.topic} do not have one name for each `{unnamed[0]}`. "
                "Those values are not used."
            )
        self.unmeasured += [path for path in values if not presences[path].count]
        return {
            p: v for p, v in values.items() if presences[p].count and v.array not in named
        }, presences

    def _read(self, grid: np.ndarray, paths: tuple[str, ...]) -> np.ndarray:
        for array in filter(None, (self.values[path].array for path in paths)):
            if len(self._lengths[array]) > 1:
                raise self._changing_length(
                    array, "Record each publisher's topic apart, or name the values"
                )
        messages = self._recording.counts[self.topic]
        if all(presence.count == messages for presence in self.series(paths).values()):
            return super()._read(grid, paths)  # Each has every value, so most need not be read.
        held = Held(grid, len(paths), np.float64)
        for times, places in self._batches(grid, paths):
            numbers = np.empty((len(times), len(paths)))
            for layout, positions, rows in self._layouts.group(self._payloads(places)):
                numbers[positions] = layout.read(rows, paths)
            held.offer(times, numbers)
        return held.values()

    def _check_alike(self, layout: Layout, paths: tuple[str, ...]) -> None:
        """Values are found by name, so layouts may differ."""


def open_stream(recording: Recording, topic: str, options: BagOptions, is_action: bool) -> Stream:
    decoder = Decoder(recording.topics[topic], options.definitions)
    arguments = recording, decoder, options, is_action
    if decoder.topic.type in (images.RAW, images.COMPRESSED):
        return Camera(*arguments)
    if decoder.topic.type == _POINT_CLOUD:  # Its packed bytes would pass for numbers.
        raise BadSource(f"{topic} holds point clouds, which cannot be stored. Choose another topic")
    if decoder.topic.type == TEXT:
        return Text(*arguments)
    layouts = Layouts(decoder, 0 if options.trajectory_point == "first" else -1)
    first = layouts.of(recording.first_payload(topic))
    # An empty first message does not show what the others hold.
    return (Joints if first.is_named or not first.values else Numbers)(layouts, *arguments)
