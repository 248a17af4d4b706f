"""One file of a recording, in any container: when its messages came, and each one's bytes.

The libraries' own iterators read every message. Going by a file's index instead finds the
episodes without reading a frame, and then reads only the messages that the steps use.
"""

import bz2
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import IO, NamedTuple

import lz4.frame
import numpy as np
import zstandard

SECOND = 10**9
EARLIEST, LATEST = -(2**62), 2**62
BATCH = 2048  # messages

_CHUNKS_KEPT = 8

# Receive times in nanoseconds, in order, and the places where those messages lie.
Batch = tuple[np.ndarray, np.ndarray]


class Unfinished(Exception):
    """The file ends early, or its recorder never wrote the index."""


class Topic(NamedTuple):
    """A topic as one file declares it."""

    name: str
    type: str
    encoding: str  # of its messages: ros1 and cdr can be decoded
    definition: str  # empty if the file has none
    is_idl: bool


class Message(NamedTuple):
    """Its time is the receive time, in nanoseconds."""

    topic: Topic
    time: int
    data: bytes


def unpack_front(compression: str, data: bytes) -> bytes:
    """As much as there is of data that may be cut short."""
    if compression == "zstd":
        return zstandard.ZstdDecompressor().decompressobj().decompress(data)
    unpackers = {"bz2": bz2.BZ2Decompressor, "lz4": lz4.frame.LZ4FrameDecompressor}
    return unpackers[compression]().decompress(data) if compression in unpackers else data


def runs(rows: np.ndarray, keys: np.ndarray) -> Iterator[np.ndarray]:
    """`rows`, cut wherever the key changes."""
    edges = np.flatnonzero(np.diff(keys, prepend=-1, append=-1)).tolist()
    return (rows[start:stop] for start, stop in itertools.pairwise(edges))


class Part:
    """What each container provides."""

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
    """The first and last receive times in a block of messages, and their channels."""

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

    def read_messages(self, stream: IO[bytes], offsets: list[int]) -> Iterator[bytes]:
        """The payloads of the records at these offsets."""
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
        def of_one_chunk(run: np.ndarray) -> Iterator[bytes]:
            stream, base = self._opened(int(run[0] >> 32))
            return self.read_messages(stream, (base + (run & 0xFFFFFFFF)).tolist())

        return itertools.chain.from_iterable(map(of_one_chunk, runs(places, places >> 32)))

    def release(self) -> None:
        self._opened.cache_clear()
