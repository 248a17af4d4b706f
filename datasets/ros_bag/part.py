"""One file of a recording, in any container: when its messages came, and each one's bytes.

The libraries' own iterators read every message. Going by a file's index instead finds the
episodes without reading a frame, and then reads only the messages that the steps use.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

SECOND = 10**9
EARLIEST, LATEST = -(2**62), 2**62
BATCH = 2048  # messages

_CHUNKS_KEPT = 8

# Receive times in nanoseconds, in order, and the places where those messages lie.
Batch = tuple[np.ndarray, np.ndarray]


class Unfinished(Exception):
    """The file ends early, or its recorder never wrote the index."""


class Topic(NamedTuple):
    name: str
    type: str
    encoding: str  # of its messages: ros1 and cdr can be decoded
    definition: str  # empty if the file has none
    is_idl: bool


class Message(NamedTuple):
    topic: Topic
    time: int
    data: bytes


class Part:
    start: int  # the first and last receive times
    end: int
    topics: dict[int, Topic]  # by channel, of which a topic may have one for each publisher
    counts: dict[int, int]
    attachments: Sequence[str] = ()

    def index(self, topic: str, start: int, end: int) -> Iterator[Batch]:
        """The messages that came from `start` to `end`, inclusive."""
        raise NotImplementedError

    def payloads(self, places: np.ndarray) -> Iterator[bytes]:
        raise NotImplementedError

    def release(self) -> None:
        """Free what was kept for the next read."""

    def channels(self, topic: str) -> set[int]:
        return {channel for channel, known in self.topics.items() if known.name == topic}


class Chunk(NamedTuple):
    start: int
    end: int
    channels: Collection[int]


class ChunkedPart(Part):
    """A place is a chunk's number in its upper half, and an offset into the chunk in its lower."""

    def __init__(self, chunks: list[Chunk]) -> None:
        """`chunks` are in order of their starts."""
        self._chunks = chunks
        self._opened = functools.lru_cache(_CHUNKS_KEPT)(self.open_chunk)
        self.start = min((chunk.start for chunk in chunks), default=LATEST)
        self.end = max((chunk.end for chunk in chunks), default=EARLIEST)

    def chunk_index(self, number: int, channels: set[int]) -> Iterator[Batch]:
        """Times and offsets, for each of the channels that the chunk has."""
        raise NotImplementedError

    def open_chunk(self, number: int) -> tuple[IO[bytes], int]:
        """A stream that holds the chunk's records, and where in it they begin."""
        raise NotImplementedError

    def read_message(self, stream: IO[bytes]) -> bytes:
        raise NotImplementedError

    def index(self, topic: str, start: int, end: int) -> Iterator[Batch]:
        channels = self.channels(topic)
        numbers = [
            number
            for number, chunk in enumerate(self._chunks)
            if chunk.start <= end and start <= chunk.end and not channels.isdisjoint(chunk.channels)
        ]
        pending: list[Batch] = []
        count = 0
        for number, following in itertools.zip_longest(numbers, numbers[1:]):
            for times, offsets in self.chunk_index(number, channels):
                pending.append((times, offsets + (number << 32)))
                count += len(times)
            if not pending or (count < BATCH and following is not None):
                continue
            times, places = map(np.concatenate, zip(*pending, strict=True))
            order = np.lexsort((places, times))
            times, places = times[order], places[order]
            # Chunks may overlap in time, so whatever the next one could precede has to wait.
            ready = times.searchsorted(
                LATEST if following is None else self._chunks[following].start
            )
            pending, count = [(times[ready:], places[ready:])], 0
            stop = min(ready, times.searchsorted(end, "right"))
            for first in range(times.searchsorted(start), stop, BATCH):
                rows = slice(first, min(first + BATCH, stop))
                yield times[rows], places[rows]

    def payloads(self, places: np.ndarray) -> Iterator[bytes]:
        current, read_message = -1, self.read_message
        for number, offset in zip(
            (places >> 32).tolist(), (places & 0xFFFFFFFF).tolist(), strict=True
        ):
            if number != current:
                current, (stream, base) = number, self._opened(number)
            stream.seek(base + offset)
            yield read_message(stream)

    def release(self) -> None:
        self._opened.cache_clear()
