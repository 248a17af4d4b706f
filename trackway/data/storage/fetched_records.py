"""Records that a store must fetch. Every block is checked as it arrives."""

import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trackway.data.storage.blocks import Ranges, Records, addresses_of, blocks_under
from trackway.data.storage.gather import copy_ranges
from trackway.data.storage.ranges import OFFSET_MASK, SHARD_BITS, merge_ranges
from trackway.data.storage.split_index import SplitIndex, WholeIndex
from trackway.data.storage.stores import ShardStore
from trackway.files import AnyPath

BYTES_BRIDGED = 8 << 10  # between ranges that share a request
_REQUEST_BYTES = 8 << 20  # Past this, a request takes on no further range.
_BYTES_IN_FLIGHT = 16 << 20


class _Held(NamedTuple):
    """Ranges in memory, by ascending start. They may overlap."""

    starts: np.ndarray  # as positions
    stops: np.ndarray  # the furthest that this range or an earlier one reaches
    shifts: np.ndarray  # from a position in that furthest range to its address
    buffers: object

    def find(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The address of each range, and whether it is here at all."""
        rows = self.starts.searchsorted(starts, "right") - 1
        return starts + self.shifts[rows], (stops <= self.stops[rows]) | (starts == stops)


# Its one empty range precedes all others, so that a search always ends on a row.
_NOTHING = _Held(np.array([-1]), np.array([-1]), np.array([0]), None)


class _Hold:
    def __init__(self, held: _Held) -> None:
        self.held = held


class FetchedRecords(Records):
    def __init__(self, folder: AnyPath, index: SplitIndex, store: ShardStore) -> None:
        super().__init__(folder, index)
        self._store, self._lock = store, threading.Lock()
        self._holds: weakref.WeakSet[_Hold] = weakref.WeakSet()
        self._all = _NOTHING
        # Format 1 can check only whole records, which would be too dear each time.
        is_format_1 = index.block_bits == WholeIndex.block_bits
        self._is_sound = np.zeros(len(index.sizes), bool) if is_format_1 else None

    def locate(self, ranges: Ranges) -> tuple[np.ndarray, object]:
        held, (starts, stops) = self._all, self._positions(ranges)
        addresses, is_held = held.find(starts, stops)
        if is_held.all():
            return addresses, held
        fetched = self._fetch(ranges.take(~is_held))
        addresses[~is_held] = fetched.find(starts[~is_held], stops[~is_held])[0]
        return addresses, (held, fetched)

    def hold(self, ranges: Ranges, only_missing: bool = False) -> object:
        with self._lock:
            self._join()
        if only_missing:
            ranges = ranges.take(~self._all.find(*self._positions(ranges))[1])
        hold = _Hold(self._fetch(ranges))
        with self._lock:
            self._holds.add(hold)
            self._join()
        return hold

    def _join(self) -> None:
        """This also frees the holds that have ended."""
        holds = [_NOTHING, *(hold.held for hold in self._holds)]
        starts, stops, shifts = (np.concatenate([held[n] for held in holds]) for n in range(3))
        order = starts.argsort(kind="stable")
        reach = np.maximum.accumulate(stops[order])
        furthest = np.maximum.accumulate(np.arange(len(order)) * (stops[order] == reach))
        self._all = _Held(starts[order], reach, shifts[order[furthest]], holds)

    def _positions(self, ranges: Ranges) -> tuple[np.ndarray, np.ndarray]:
        origins = self._index.positions[ranges.episodes]
        return origins + ranges.starts, origins + ranges.stops

    def _fetch(self, ranges: Ranges) -> _Held:
        """Only the ranges are kept, end to end, and not the rest of their blocks and requests."""
        ranges = ranges.take(ranges.stops > ranges.starts)
        starts, stops, covering = merge_ranges(*self._positions(ranges), 0)
        episodes = np.empty(len(starts), np.int64)
        episodes[covering] = ranges.episodes
        origins, sizes = self._index.positions[episodes], stops - starts
        if self._is_sound is not None:
            self._check_records(episodes)
        buffer = np.empty(sizes.sum(), np.uint8)
        targets = buffer.ctypes.data + sizes.cumsum() - sizes
        merged = Ranges(episodes, starts - origins, stops - origins)
        for rows, sources, _pieces in self._read(merged, is_checked=self._is_sound is None):
            copy_ranges(targets[rows], sources, sizes[rows])
        return _Held(starts, stops, targets - starts, buffer)

    def _check_records(self, episodes: np.ndarray) -> None:
        assert self._is_sound is not None
        episodes = np.unique(episodes[~self._is_sound[episodes]])
        sizes = self._index.sizes[episodes].astype(np.int64)
        for rows, *_ in self._read(Ranges(episodes, 0 * sizes, sizes), is_checked=True):
            self._is_sound[episodes[rows]] = True

    def _read(self, ranges: Ranges, is_checked: bool) -> Iterator[tuple[slice, np.ndarray, object]]:
        """Some of the ascending ranges at a time: which, their addresses, and their memory."""
        firsts, lasts = self._positions(ranges)
        starts = firsts
        if is_checked:
            blocks = blocks_under(self._index, ranges)
            bounds = blocks.rows.searchsorted(np.arange(len(starts) + 1))
            firsts, lasts = blocks.starts[bounds[:-1]], blocks.stops[bounds[1:] - 1]
        begins, _, covering = merge_ranges(firsts, lasts, BYTES_BRIDGED)
        parts = (firsts - begins[covering]) // _REQUEST_BYTES
        is_first = (np.diff(covering, prepend=-1) > 0) | (np.diff(parts, prepend=0) > 0)
        requests, edges = is_first.cumsum() - 1, np.append(np.flatnonzero(is_first), len(starts))
        begins, ends = firsts[edges[:-1]], lasts[edges[1:] - 1]
        flights = np.unique((ends - begins).cumsum() // _BYTES_IN_FLIGHT, return_index=True)[1]
        for low, high in itertools.pairwise([*flights, len(begins)]):
            pieces = self._request(begins[low:high], ends[low:high])
            rows = slice(edges[low], edges[high])
            if is_checked:
                some = blocks.take(slice(bounds[rows.start], bounds[rows.stop]))
                self._verify(some, pieces, requests[some.rows] - low, begins[requests[some.rows]])
            shifts = addresses_of(pieces) - begins[low:high]
            yield rows, starts[rows] + shifts[requests[rows] - low], pieces

    def _request(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        shards = (starts >> SHARD_BITS).tolist()
        names = [self._index.shards[shard].name for shard in shards]
        pieces = self._store.read(names, starts & OFFSET_MASK, stops & OFFSET_MASK)
        return [self._sized(*each) for each in zip(shards, pieces, stops - starts, strict=True)]
