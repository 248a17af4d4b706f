"""An open index: a few numbers for each episode in memory, and the rest read as it is needed."""

import copy
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from trackway.data.storage.indexer import BLOCK_BITS, EPISODE_ARRAYS, ShardStamp
from trackway.data.storage.pages import PAGE_WORDS, MappedIndexFile, Words
from trackway.data.storage.ranges import OFFSET_MASK, SHARD_BITS, counting
from trackway.data.storage.records import FOOTER_BYTES, HEADER_BYTES, unmasked
from trackway.files import fingerprint

_FRAMING = HEADER_BYTES + FOOTER_BYTES
_WORDS_READ_WHOLE = 3 * PAGE_WORDS  # of one episode, since a second request would cost more
_PAIR = np.arange(2)


def shard_digest(arrays: Mapping[str, np.ndarray]) -> str:
    """Of one shard's records, by which a later index shows that it still has them."""
    columns = (np.asarray(arrays[name], kind).tobytes() for name, kind in EPISODE_ARRAYS.items())
    return hashlib.sha256(b"".join(columns)).hexdigest()[:16]


def content_fingerprint(lists: Mapping[str, str], parts: Iterable[Mapping[str, np.ndarray]]) -> str:
    """Of a split's records, from each shard's arrays. Statistics and checkpoints are tied to it."""
    digest, parts = hashlib.sha256(json.dumps(lists).encode()), list(parts)
    for name, dtype in EPISODE_ARRAYS.items():
        for part in parts:
            digest.update(np.ascontiguousarray(part[name], dtype).tobytes())
    return digest.hexdigest()[:16]


class SplitIndex:
    """Episodes count from 0 in shard order. Spans, strings and seeks count from a record's start."""

    block_bits: int  # A record's checksums each cover its part of this power of two.
    block_count: int  # Blocks are numbered below this.
    terminal: np.ndarray | None = None  # [E]: `is_terminal` of each last step, if it is noted

    def __init__(self, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        self.shards = [ShardStamp(**stamp) for stamp in header["shards"]]
        self.lists: dict[str, str] = header["lists"]
        self.fingerprint = header["fingerprint"]
        self.string_keys: list[str] = header["string_keys"]
        self.digests: list[str] = header["digests"]
        self.endings = np.array(header["endings"], np.uint32)  # each shard's last four bytes
        self.seek_intervals: dict[str, int] = header.get("seek_intervals", {})
        self.sizes, self.lengths = arrays["sizes"], arrays["lengths"]
        self.episode_ids, self.has_filler = arrays["episode_ids"], arrays["has_filler"]
        counts = np.array([shard.episodes for shard in self.shards], np.int64)
        if counts.sum() != len(self.sizes):
            raise ValueError("The header and the arrays disagree.")
        self.positions = _positions(self.sizes, counts)  # of each record

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the content. It is measured only for `first_shards`, and only if it is asked for."""
        return self.measure_fingerprint()

    @property
    def digest(self) -> str:
        """Of these shards' records. Unlike `fingerprint`, it is quick to find for the first few."""
        return fingerprint([self.lists, self.digests])

    def first_shards(self, count: int) -> "SplitIndex":
        """The index as it was with only so many shards."""
        if count >= len(self.shards):
            return self
        earlier = copy.copy(self)
        for name in ("shards", "digests", "endings"):
            setattr(earlier, name, getattr(self, name)[:count])
        episodes = sum(shard.episodes for shard in earlier.shards)
        for name in ("sizes", "lengths", "episode_ids", "has_filler", "positions", "terminal"):
            if (array := getattr(self, name)) is not None:
                setattr(earlier, name, array[:episodes])
        vars(earlier).pop("fingerprint", None)
        return earlier

    def measure_fingerprint(self) -> str:
        return content_fingerprint(self.lists, [self.episode_arrays()])

    def episode_arrays(self) -> dict[str, np.ndarray]:
        """All that `Index` has for each episode."""
        episodes = np.arange(len(self.sizes))
        spans = np.empty((len(episodes), len(self.lists), 2), np.uint32)
        for column in range(len(self.lists)):
            spans[:, column] = self.spans(episodes, column)
        return {
            "offsets": self.positions & OFFSET_MASK,
            "checksums": self.record_checksums(episodes),
            "lengths": self.lengths.astype(np.int64),
            "episode_ids": self.episode_ids,
            "has_filler": self.has_filler,
            "spans": spans,
        }

    def record_checksums(self, episodes: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def spans(self, episodes: np.ndarray, column: int) -> np.ndarray:
        """[N, 2]: the start and the stop of a list."""
        raise NotImplementedError

    def strings(self, episodes: np.ndarray, steps: np.ndarray, column: int) -> np.ndarray:
        """[N, 2]: the start and the size of a frame or a text."""
        raise NotImplementedError

    def seeks(self, episodes: np.ndarray, name: str, numbers: np.ndarray) -> np.ndarray:
        """[N]: where step number * interval of a list in `seek_intervals` starts."""
        raise NotImplementedError

    def first_blocks(self, episodes: np.ndarray) -> np.ndarray:
        """[N]: the number of each record's first block. Its others follow."""
        raise NotImplementedError

    def block_checksums(self, blocks: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def prefetch(self, episodes: np.ndarray, first: np.ndarray, last: np.ndarray) -> None:
        """A hint that these episodes' steps from `first` to `last` will be looked up."""


class PagedIndex(SplitIndex):
    """Format 2. Each episode has one row of the table; docs/stored-data.md lays it out."""

    block_bits = BLOCK_BITS

    def __init__(
        self, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray], words: Words
    ) -> None:
        super().__init__(header, arrays)
        self.words, self.terminal, self.block_count = words, arrays["terminal"], words.count
        self._head, self._string_words = 1 + 2 * len(self.lists), 2 * len(self.string_keys)
        intervals = np.array(list(self.seek_intervals.values()), np.int64)
        self._rows = _row_starts(
            self.positions, self.sizes, self.lengths, self._head, self._string_words, intervals
        )
        if self._rows[-1] != words.count:
            raise ValueError("The table and the arrays disagree.")

    def record_checksums(self, episodes: np.ndarray) -> np.ndarray:
        return self.words.take(self._rows[episodes])

    def spans(self, episodes: np.ndarray, column: int) -> np.ndarray:
        places = self._rows[episodes, None] + (_PAIR + 1 + 2 * column)
        return self.words.take(places).astype(np.int64)

    def strings(self, episodes: np.ndarray, steps: np.ndarray, column: int) -> np.ndarray:
        places = self._string_rows(episodes, steps)[:, None] + (_PAIR + 2 * column)
        return self.words.take(places).astype(np.int64)

    def seeks(self, episodes: np.ndarray, name: str, numbers: np.ndarray) -> np.ndarray:
        lengths = self.lengths[episodes].astype(np.int64)
        places = self._string_rows(episodes, lengths) + numbers
        for earlier, interval in self.seek_intervals.items():
            if earlier == name:
                break
            places += -(-lengths // interval)
        return self.words.take(places).astype(np.int64)

    def first_blocks(self, episodes: np.ndarray) -> np.ndarray:
        return self._rows[episodes] + self._head

    def block_checksums(self, blocks: np.ndarray) -> np.ndarray:
        return self.words.take(blocks)

    def prefetch(self, episodes: np.ndarray, first: np.ndarray, last: np.ndarray) -> None:
        starts, stops = self._rows[episodes], self._rows[episodes + 1]
        stops = np.where(stops - starts <= _WORDS_READ_WHOLE, stops, starts + self._head)
        self.words.prefetch(
            np.append(starts, self._string_rows(episodes, first)),
            np.append(stops, self._string_rows(episodes, last + 1)),
        )

    def _string_rows(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        blocks = count_blocks(self.positions[episodes], self.sizes[episodes])
        return self.first_blocks(episodes) + blocks + steps.astype(np.int64) * self._string_words


class WholeIndex(SplitIndex):
    """Format 1, whose only checksums are those of whole records."""

    block_bits = SHARD_BITS

    def __init__(
        self,
        header: Mapping[str, Any],
        arrays: Mapping[str, np.ndarray],
        strings: np.ndarray,
        file: MappedIndexFile | None = None,
    ) -> None:
        """`file` is the one that `strings` lies in, if it was not read into memory."""
        self._file = file
        digests, endings, sizes, first = [], [], [np.empty(0, np.int64)], 0
        for shard in header["shards"]:
            rows = slice(first, first := first + shard["episodes"])
            digests.append(shard_digest({name: array[rows] for name, array in arrays.items()}))
            endings.append(arrays["checksums"][first - 1] if shard["episodes"] else 0)
            sizes.append(np.diff(arrays["offsets"][rows], append=shard["size"] + HEADER_BYTES))
        super().__init__(
            {**header, "digests": digests, "endings": endings},
            {
                **arrays,
                "sizes": (np.concatenate(sizes) - _FRAMING).astype(np.uint32),
                "lengths": arrays["lengths"].astype(np.int32),
            },
        )
        self._checksums, self._spans, self._strings = arrays["checksums"], arrays["spans"], strings
        self._first_steps = np.cumsum(arrays["lengths"]) - arrays["lengths"]
        self.block_count = len(self.sizes)

    def record_checksums(self, episodes: np.ndarray) -> np.ndarray:
        return self._checksums[episodes]

    def spans(self, episodes: np.ndarray, column: int) -> np.ndarray:
        return self._spans[episodes, column].astype(np.int64)

    def strings(self, episodes: np.ndarray, steps: np.ndarray, column: int) -> np.ndarray:
        places = self._strings[self._first_steps[episodes] + steps, column].astype(np.int64)
        if self._file:
            self._file.confirm()
        return places

    def first_blocks(self, episodes: np.ndarray) -> np.ndarray:
        return episodes.astype(np.int64)

    def block_checksums(self, blocks: np.ndarray) -> np.ndarray:
        return unmasked(self._checksums[blocks])


def table_rows(arrays: Mapping[str, np.ndarray], intervals: Iterable[int]) -> np.ndarray:
    """One shard's part of the table, from its `ShardIndexer.arrays`."""
    lengths, strings = arrays["lengths"], arrays["strings"]
    spans = arrays["spans"].reshape(len(lengths), 2 * arrays["spans"].shape[1])
    ones = np.ones_like(lengths)
    parts = [
        (arrays["checksums"], ones),
        (spans, ones * spans.shape[1]),
        (arrays["blocks"], count_blocks(arrays["offsets"], arrays["sizes"])),
        (strings, lengths * 2 * strings.shape[1]),
        (arrays["seeks"], sum((-(-lengths // interval) for interval in intervals), 0 * ones)),
    ]
    widths = sum(counts for _, counts in parts)
    table, starts = np.empty(np.sum(widths), "<u4"), np.cumsum(widths) - widths
    for values, counts in parts:
        table[counting(starts, counts)] = values.ravel()
        starts += counts
    return table


@register_jitable
def count_blocks(positions: Any, sizes: Any) -> Any:
    stops = positions + np.maximum(sizes, 1)
    return ((stops - 1) >> BLOCK_BITS) - (positions >> BLOCK_BITS) + 1


@numba.njit(cache=True, nogil=True)
def _positions(sizes: np.ndarray, episodes_by_shard: np.ndarray) -> np.ndarray:
    positions, episode = np.empty(len(sizes), np.int64), 0
    for shard, count in enumerate(episodes_by_shard):
        position = (shard << SHARD_BITS) + HEADER_BYTES
        for _ in range(count):
            positions[episode] = position
            position += int(sizes[episode]) + _FRAMING
            episode += 1
    return positions


@numba.njit(cache=True, nogil=True)
def _row_starts(
    positions: np.ndarray,
    sizes: np.ndarray,
    lengths: np.ndarray,
    head: int,
    string_words: int,
    intervals: np.ndarray,
) -> np.ndarray:
    starts = np.zeros(len(sizes) + 1, np.int64)
    for episode, length in enumerate(lengths):
        words = head + count_blocks(positions[episode], np.int64(sizes[episode]))
        for interval in intervals:
            words += (length + interval - 1) // interval
        starts[episode + 1] = starts[episode] + words + length * string_words
    return starts
