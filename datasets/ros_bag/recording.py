"""A recording's parts, read as one. A message's place is a row: its part, and its place there."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import zstandard

from pipelines.sources import BadSource
from trackway.files import AnyPath

from .containers import open_part
from .part import EARLIEST, LATEST, Batch, Part, Topic

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class Recording:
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
        for run in np.split(places, np.flatnonzero(np.diff(places[:, 0])) + 1):
            for data in self._turn_to(run[0, 0]).payloads(run[:, 1]) if len(run) else ():
                if may_be_packed and data[:4] == _ZSTD_MAGIC:
                    data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
                yield data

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
