"""Overlaps the requests for a remote shard with each other, and with the work on its records."""

from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from trackway.data.storage.indexer import ShardStamp
from trackway.data.storage.stores import Offsets, ShardStore
from trackway.threads import shared_pool

PIECE_BYTES = 8 << 20
_PIECES_AHEAD, _THREADS = 4, 64


class ReadAhead:
    """A `ShardStore` of one shard that is read from start to end. Each piece is fetched once."""

    def __init__(self, store: ShardStore, stamp: ShardStamp) -> None:
        self._store, self._stamp = store, stamp
        self._pieces: dict[int, Future[np.ndarray]] = {}

    def read(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> list[np.ndarray]:
        return [self._read(int(a), int(b)) for a, b in zip(starts, stops, strict=True)]

    def prefetch(self, shards: Sequence[str], starts: Offsets, stops: Offsets) -> None:
        """It needs no hint."""

    def mapped(self, shards: Sequence[str]) -> None:
        return None

    def _read(self, start: int, stop: int) -> np.ndarray:
        firsts = range(start - start % PIECE_BYTES, min(stop, self._stamp.size), PIECE_BYTES)
        parts = [self._piece(first)[max(start - first, 0) : stop - first] for first in firsts]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])

    def _piece(self, first: int) -> np.ndarray:
        pool = shared_pool("scanning", _THREADS)
        self._pieces = {
            start: self._pieces.get(start) or pool.submit(self._fetch, start)
            for start in range(first, self._stamp.size, PIECE_BYTES)[: 1 + _PIECES_AHEAD]
        }
        return self._pieces[first].result()

    def _fetch(self, start: int) -> np.ndarray:
        stop = min(start + PIECE_BYTES, self._stamp.size)
        (piece,) = self._store.read([self._stamp.name], [start], [stop])
        if len(piece) != stop - start:  # The scan would take that for a truncated shard.
            raise OSError(f"a request for {stop - start} bytes gave {len(piece)}")
        return piece
