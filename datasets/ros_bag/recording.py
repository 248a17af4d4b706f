"""A recording's parts, read as one. A message's place is a row: its part, and its place there."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from pipelines.sources import BadSource
from trackway.files import AnyPath

from .containers import open_part
from .part import EARLIEST, LATEST, Batch, Part, Topic, runs, unpack_front

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class Recording:
    """The topics and counts of all the parts, and their messages by topic and time."""

    def __init__(
        self, paths: Sequence[AnyPath], resources: contextlib.ExitStack, salvage: bool
    ) -> None:
        opened = [open_part(path, resources, salvage) for path in paths]
        self._parts = [part for part, _ in opened]
        self._current: Part | None = None
        self.warnings = [warning for _, warnings in opened for warning in warnings]
        self.attachments = [name for part in self._parts for name in part.attachments]
        self.counts: collections.Counter[str] = collections.Counter()
        self.topics: dict[str, Topic] = {}
        self._types: dict[str, set[str]] = collections.defaultdict(set)
        for part in self._parts:
            for channel, topic in part.topics.items():
                if not self.counts[topic.name]:
                    self.topics[topic.name] = topic
                self.counts[topic.name] += part.counts[channel]
                if part.counts[channel]:
                    self._types[topic.name].add(topic.type)
        self.topics = dict(sorted(self.topics.items()))
        if not self.counts.total():
            raise BadSource(f"{' '.join(self.warnings) or 'It holds no messages.'} Remove it")
        self.start = min(part.start for part in self._parts)
        self.end = max(part.end for part in self._parts)

    def index(self, topic: str, start: int = EARLIEST, end: int = LATEST) -> Iterator[Batch]:
        for number, part in enumerate(self._parts):
            if part.start <= end and start <= part.end and part.channels(topic):
                for times, places in self._turn_to(number).index(topic, start, end):
                    yield times, np.column_stack([np.full(len(places), number), places])

    def payloads(self, topic: str, places: np.ndarray) -> Iterator[bytes]:
        may_be_packed = self.topics[topic].encoding == "cdr"  # which never begins as zstd does

        def of_one_part(run: np.ndarray) -> Iterator[bytes]:
            rest = self._turn_to(run[0, 0]).payloads(run[:, 1])
            payloads = itertools.chain([first := next(rest)], rest)
            is_packed = may_be_packed and first.startswith(_ZSTD_MAGIC)
            return (unpack_front("zstd", data) for data in payloads) if is_packed else payloads

        return itertools.chain.from_iterable(map(of_one_part, runs(places, places[:, 0])))

    def first_payload(self, topic: str) -> bytes:
        if len(types := self._types[topic]) > 1:
            raise BadSource(
                f"{topic} holds both {' and '.join(sorted(types))}. Choose another topic"
            )
        _, places = next(self.index(topic))
        return next(self.payloads(topic, places[:1]))

    def _turn_to(self, number: int) -> Part:
        if self._current and self._current is not self._parts[number]:
            self._current.release()
        self._current = self._parts[number]
        return self._current
