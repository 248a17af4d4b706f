"""Records in mapped shards. Each block is checked the first time that it is read."""

import dataclasses
import resource
import threading
from collections.abc import Sequence

import numba
import numpy as np

from trackway.data.storage.blocks import Ranges, Records, addresses_of, blocks_under
from trackway.data.storage.intrinsics import pointer
from trackway.data.storage.mapping import read_ahead
from trackway.data.storage.pages import PAGE_BYTES
from trackway.data.storage.ranges import OFFSET_MASK, SHARD_BITS
from trackway.data.storage.split_index import SplitIndex
from trackway.errors import TrackwayError
from trackway.files import AnyPath
from trackway.machine import memory_bytes

# A word notes which of 56 blocks are checked. Its top byte tells the groups that share it apart.
_GROUP, _MOST_WORDS = 56, 1 << 22
_BYTES_CHECKED_AT_ONCE = 1 << 20
_EPISODES_CHECKED_AT_ONCE = 2048


@dataclasses.dataclass
class _Sweep:
    """How far one column has been checked from its start."""

    disk_reads: int
    episodes: int = 0
    credit: int = 0  # the bytes that it may check next
    is_damaged: bool = False
    addresses: np.ndarray | None = None  # of each episode's list, once it is done


class MappedRecords(Records):
    def __init__(self, folder: AnyPath, index: SplitIndex, shards: Sequence[np.ndarray]) -> None:
        super().__init__(folder, index)
        sizes = np.array([stamp.size for stamp in index.shards], np.int64)
        self._shards = [self._sized(n, shard, sizes[n]) for n, shard in enumerate(shards)]
        self._bases = addresses_of(self._shards)
        self._tails = self._bases + sizes - 4
        pages = (sizes >> index.block_bits) + 1
        self._first_pages = pages.cumsum() - pages
        groups = (pages.sum() + len(index.sizes)) // _GROUP + 1
        self._checked = np.zeros(max(min(groups, _MOST_WORDS), groups // 255 + 1), np.uint64)
        self._stays_cached = sizes.sum() < memory_bytes() / 2
        self._sweeps: dict[int, _Sweep] = {}
        self._sweeping = threading.Lock()

    def locate(self, ranges: Ranges) -> tuple[np.ndarray, object]:
        addresses = self._addresses(self._index.positions[ranges.episodes] + ranges.starts)
        if not self._stays_cached:
            read_ahead(addresses, ranges.stops - ranges.starts)
        blocks = blocks_under(self._index, ranges)
        # Records that share a page differ in their episode, so each block has a place of its own.
        places = (blocks.starts & OFFSET_MASK) >> self._index.block_bits
        places += self._first_pages[blocks.starts >> SHARD_BITS] + ranges.episodes[blocks.rows]
        if len(rows := _unchecked(self._checked, places)):
            places, firsts = np.unique(places[rows], return_index=True)
            blocks = blocks.take(rows[firsts])
            read_ahead(self._addresses(blocks.starts), blocks.stops - blocks.starts)
            shards = blocks.starts >> SHARD_BITS
            try:
                self._verify(blocks, self._shards, shards, shards << SHARD_BITS)
            finally:
                self.confirm(ranges.episodes)  # Its error says more.
            _note_checked(self._checked, places)
        return addresses, self

    def confirm(self, episodes: np.ndarray) -> None:
        shard = _changed_shard(self._tails, self._index.endings, self._index.positions, episodes)
        if shard >= 0:
            raise TrackwayError(
                f"{self._folder / self._index.shards[shard].name} was cut short or overwritten, or "
                "its disk failed. Restore it, and load the dataset again."
            )

    def hold(self, ranges: Ranges, only_missing: bool = False) -> None:
        positions = self._index.positions[ranges.episodes] + ranges.starts
        read_ahead(self._addresses(positions), ranges.stops - ranges.starts)

    def column(self, column: int, rows: int = 0, size: int = 0) -> np.ndarray | None:
        """Where each episode's list lies, if all are checked, so that reads need no look-up.

        Each call checks some more, in proportion to the `rows` and bytes that it is about to read.
        """
        sweep = self._sweeps.get(column)
        if sweep is not None and (sweep.addresses is not None or sweep.is_damaged):
            return sweep.addresses
        if not self._stays_cached or not self._sweeping.acquire(blocking=False):
            return None
        try:
            disk_reads = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
            if sweep is None:
                sweep = self._sweeps[column] = _Sweep(disk_reads)
                is_small = self._index.sizes.sum() < _BYTES_CHECKED_AT_ONCE
                sweep.credit = 2 * _BYTES_CHECKED_AT_ONCE * is_small
            elif disk_reads == sweep.disk_reads:  # From the page cache, it costs only time.
                sweep.credit += 4 * PAGE_BYTES * rows
            sweep.credit, sweep.disk_reads = sweep.credit + 2 * size, disk_reads
            if sweep.credit >= _BYTES_CHECKED_AT_ONCE:
                self._advance(column, sweep)
            return sweep.addresses
        finally:
            self._sweeping.release()

    def check_column(self, column: int) -> np.ndarray:
        """As `column`, but all are checked now."""
        episodes = np.arange(len(self._index.sizes))
        ranges = Ranges(episodes, *self._index.spans(episodes, column).T)
        firsts = range(0, len(episodes) + 1, _EPISODES_CHECKED_AT_ONCE)
        parts = (ranges.take(slice(at, at + _EPISODES_CHECKED_AT_ONCE)) for at in firsts)
        return np.concatenate([self.locate(part)[0] for part in parts])

    def _advance(self, column: int, sweep: _Sweep) -> None:
        index, total = self._index, len(self._index.sizes)
        episodes = np.arange(sweep.episodes, min(sweep.episodes + _EPISODES_CHECKED_AT_ONCE, total))
        costs = np.minimum(index.sizes[episodes], PAGE_BYTES).astype(np.int64)
        episodes = episodes[: costs.cumsum().searchsorted(sweep.credit, "right")]
        ranges = Ranges(episodes, *index.spans(episodes, column).T)
        costs = (costs[: len(episodes)] + ranges.stops - ranges.starts).cumsum()
        count = int(costs.searchsorted(sweep.credit, "right"))
        try:
            self.locate(ranges.take(slice(count)))
        except TrackwayError:  # It may lie in an excluded episode, which is never drawn.
            sweep.is_damaged = True
            return
        sweep.episodes += count
        sweep.credit -= int(costs[:count].max(initial=0))
        if sweep.episodes == total:
            starts = index.spans(np.arange(total), column)[:, 0]
            sweep.addresses = self._addresses(index.positions + starts)

    def _addresses(self, positions: np.ndarray) -> np.ndarray:
        return self._bases[positions >> SHARD_BITS] + (positions & OFFSET_MASK)


@numba.njit(cache=True, nogil=True)
def _place(words: int, block: int) -> tuple[int, np.uint64, np.uint64]:
    """The word that notes a block, the tag of its group, and its bit."""
    tag, word = divmod(block // _GROUP, words)
    return word, np.uint64(tag), np.uint64(1) << np.uint64(block % _GROUP)


@numba.njit(cache=True, nogil=True)
def _unchecked(checked: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    is_unchecked = np.empty(len(blocks), np.bool_)
    for row, block in enumerate(blocks):
        word, tag, bit = _place(len(checked), block)
        noted = checked[word]
        is_unchecked[row] = noted >> np.uint64(_GROUP) != tag or not noted & bit
    return np.flatnonzero(is_unchecked)


@numba.njit(cache=True, nogil=True)
def _note_checked(checked: np.ndarray, blocks: np.ndarray) -> None:
    """Two threads may undo each other's notes, which costs only a second check."""
    for block in blocks:
        word, tag, bit = _place(len(checked), block)
        noted = checked[word]
        is_ours = noted >> np.uint64(_GROUP) == tag
        checked[word] = (noted if is_ours else tag << np.uint64(_GROUP)) | bit


@numba.njit(cache=True, nogil=True)
def _changed_shard(
    tails: np.ndarray, endings: np.ndarray, positions: np.ndarray, episodes: np.ndarray
) -> int:
    """A shard of these episodes that no longer ends as it did, or -1."""
    for episode in episodes:
        shard = positions[episode] >> SHARD_BITS
        if numba.carray(pointer(tails[shard]), 1, np.uint32)[0] != endings[shard]:
            return shard
    return -1
