"""Several splits' indexes as one, for a union such as `train+test`."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from trackway.data.storage.ranges import SHARD_BITS
from trackway.data.storage.split_index import SplitIndex


class JoinedIndex(SplitIndex):
    """Its shards, episodes and blocks are those of its parts, end to end. They have one format."""

    def __init__(self, parts: Sequence[SplitIndex]) -> None:
        self._parts, first = parts, parts[0]
        self.lists, self.string_keys = first.lists, first.string_keys
        self.seek_intervals, self.block_bits = first.seek_intervals, first.block_bits
        self.shards = [shard for part in parts for shard in part.shards]
        self.digests = [digest for part in parts for digest in part.digests]
        for name in ("endings", "sizes", "lengths", "episode_ids", "has_filler", "terminal"):
            if getattr(first, name) is not None:
                setattr(self, name, np.concatenate([getattr(part, name) for part in parts]))
        self._first_episodes = np.cumsum([0, *(len(part.sizes) for part in parts)])
        self._first_blocks = np.cumsum([0, *(part.block_count for part in parts)])
        self.block_count = int(self._first_blocks[-1])
        first_shards = np.cumsum([0, *(len(part.shards) for part in parts[:-1])])
        shifts = zip(parts, first_shards << SHARD_BITS, strict=True)
        self.positions = np.concatenate([part.positions + shift for part, shift in shifts])
        self.fingerprint = self.digest

    def record_checksums(self, episodes: np.ndarray) -> np.ndarray:
        return self._ask(lambda part, *at: part.record_checksums(*at), episodes)

    def spans(self, episodes: np.ndarray, column: int) -> np.ndarray:
        return self._ask(lambda part, some: part.spans(some, column), episodes)

    def strings(self, episodes: np.ndarray, steps: np.ndarray, column: int) -> np.ndarray:
        return self._ask(lambda part, some, at: part.strings(some, at, column), episodes, steps)

    def seeks(self, episodes: np.ndarray, name: str, numbers: np.ndarray) -> np.ndarray:
        return self._ask(lambda part, some, at: part.seeks(some, name, at), episodes, numbers)

    def first_blocks(self, episodes: np.ndarray) -> np.ndarray:
        shifts = self._first_blocks[self._first_episodes.searchsorted(episodes, "right") - 1]
        return shifts + self._ask(lambda part, some: part.first_blocks(some), episodes)

    def block_checksums(self, blocks: np.ndarray) -> np.ndarray:
        checksums = np.empty(len(blocks), np.uint32)
        for part, rows, some in self._by_part(blocks, self._first_blocks):
            checksums[rows] = part.block_checksums(some)
        return checksums

    def prefetch(self, episodes: np.ndarray, first: np.ndarray, last: np.ndarray) -> None:
        for part, rows, some in self._by_part(episodes, self._first_episodes):
            part.prefetch(some, first[rows], last[rows])

    def _ask(self, ask: Callable[..., np.ndarray], *columns: np.ndarray) -> np.ndarray:
        """Each part's answers for its rows of `columns`, the first of which holds episodes."""
        episodes, *others = np.broadcast_arrays(*columns)
        answers = [
            (rows, ask(part, some, *(other[rows] for other in others)))
            for part, rows, some in self._by_part(episodes, self._first_episodes)
        ]
        joined = np.empty(episodes.shape + answers[0][1].shape[1:], answers[0][1].dtype)
        for rows, answer in answers:
            joined[rows] = answer
        return joined

    def _by_part(
        self, numbers: np.ndarray, firsts: np.ndarray
    ) -> Iterator[tuple[SplitIndex, np.ndarray, np.ndarray]]:
        """Each part, a mask of the `numbers` that lie in it, and those as it counts them."""
        for part, first, stop in zip(self._parts, firsts, firsts[1:], strict=False):
            rows = (numbers >= first) & (numbers < stop)
            yield part, rows, numbers[rows] - first
