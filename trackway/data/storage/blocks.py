"""The blocks under some byte ranges, and whether they still have the checksums in the index."""

from collections.abc import Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np

from trackway.data.storage import records
from trackway.data.storage.ranges import OFFSET_MASK, SHARD_BITS, counting
from trackway.data.storage.split_index import SplitIndex
from trackway.errors import TrackwayError
from trackway.files import AnyPath


class Ranges(NamedTuple):
    """N byte ranges, each counted from the start of its episode's record."""

    episodes: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Ranges":
        return Ranges(*(column[rows] for column in self))


class Blocks(NamedTuple):
    rows: np.ndarray  # the range that each lies under
    numbers: np.ndarray
    starts: np.ndarray  # as positions
    stops: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Blocks":
        return Blocks(*(column[rows] for column in self))


def blocks_under(index: SplitIndex, ranges: Ranges) -> Blocks:
    origins, bits = index.positions[ranges.episodes], index.block_bits
    firsts, lasts = (origins + ranges.starts) >> bits, (origins + ranges.stops - 1) >> bits
    counts = (lasts - firsts + 1) * (ranges.stops > ranges.starts)
    rows, pages = np.arange(len(counts)).repeat(counts), counting(firsts, counts)
    return Blocks(
        rows,
        (index.first_blocks(ranges.episodes) - (origins >> bits))[rows] + pages,
        np.maximum(pages << bits, origins[rows]),
        np.minimum((pages + 1) << bits, (origins + index.sizes[ranges.episodes])[rows]),
    )


class Records:
    """The bytes of one split's records. None is given out before its block is checked."""

    def __init__(self, folder: AnyPath, index: SplitIndex) -> None:
        self._folder, self._index = folder, index

    def locate(self, ranges: Ranges) -> tuple[np.ndarray, object]:
        """The address of each range, and what must live for as long as they are read."""
        raise NotImplementedError

    def confirm(self, episodes: np.ndarray) -> None:
        """Call after reading from addresses. It raises if what was read cannot be trusted."""

    def hold(self, ranges: Ranges, only_missing: bool = False) -> object:
        """Read these now, so that `locate` need not wait for them while the result lives."""
        raise NotImplementedError

    def _verify(
        self, blocks: Blocks, pieces: Sequence[np.ndarray], which: np.ndarray, origins: np.ndarray
    ) -> None:
        """Each block lies in piece number `which`, whose first byte has the position `origins`."""
        expected = self._index.block_checksums(blocks.numbers)
        starts, stops = (blocks.starts - origins).tolist(), (blocks.stops - origins).tolist()
        places, crc = zip(which.tolist(), starts, stops, strict=True), google_crc32c.value
        is_wrong = np.array([crc(pieces[n][a:b]) for n, a, b in places], np.uint32) != expected
        for position in blocks.starts[is_wrong][:1]:
            raise self._damaged(
                position >> SHARD_BITS,
                f"the block at byte {position & OFFSET_MASK} fails its checksum. If the shard "
                "was changed on purpose, run `trackway index`",
            )

    def _sized(self, shard: int, piece: np.ndarray, size: int) -> np.ndarray:
        """The kernels check no bounds, so nothing that a store gives is taken on trust."""
        if piece.dtype != np.uint8 or piece.shape != (size,):
            cause = f"its store gave {piece.dtype}{list(piece.shape)} where {size} bytes belong"
            raise self._damaged(shard, cause)
        piece = np.ascontiguousarray(piece).view()
        piece.flags.writeable = False  # google_crc32c takes no other.
        return piece

    def _damaged(self, shard: int, cause: str) -> TrackwayError:
        return records.damaged(self._folder / self._index.shards[shard].name, cause)


def addresses_of(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([array.ctypes.data for array in arrays], np.int64)
