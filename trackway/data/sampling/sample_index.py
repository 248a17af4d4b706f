"""Numbers the samples of one dataset, and supplies their rows in NumPy."""

from collections.abc import Iterable, Iterator

import numba
import numpy as np

from trackway.data.config import DataConfig
from trackway.data.sampling import mixing
from trackway.data.sampling.episodes import Episodes
from trackway.data.sampling.rows import SampleRows
from trackway.data.sampling.samples import sample_counts
from trackway.data.stride import ONE_TO_ONE, Stride

_MEASURE_BLOCK = 8192


class SampleIndex:
    """A `RowSource` whose samples count from 0, with one table entry for each episode."""

    def __init__(
        self, config: DataConfig, source: Episodes, dataset_id: int = 0, stride: Stride = ONE_TO_ONE
    ) -> None:
        self.source, self.dataset_id, self.stride = source, dataset_id, stride
        self.last = source.lengths - 1
        self.last_action = self.last - source.has_filler
        self.terminal = source.terminal() if config.transitions else np.zeros(len(self.last), bool)
        flags = source.has_filler.view(np.int8), self.terminal.view(np.int8)
        bounds = np.zeros(len(self.last) + 1, np.int64)
        bounds[1:] = sample_counts(config, source.schema, source.lengths, *flags, stride)
        np.cumsum(bounds, out=bounds)
        self.starts, self.ends, self.size = bounds[:-1], bounds[1:], int(bounds[-1])

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episode and the step of each sample."""
        return _locate(self.starts, numbers)

    def rows(
        self, episodes: np.ndarray, steps: np.ndarray, goal_draw: np.ndarray | None = None
    ) -> SampleRows:
        def read(key: str, at: np.ndarray) -> np.ndarray:
            return self.source.numbers(key, episodes, at)

        bounds = self.last[episodes], self.last_action[episodes], self.terminal[episodes]
        return SampleRows(read, steps, *bounds, goal_draw, episodes, self, stride=self.stride)

    def uniform(self, keys: np.ndarray, draw: int) -> np.ndarray:
        return mixing.uniform(keys, [draw])

    def other_keys(self, keys: np.ndarray) -> np.ndarray:
        return mixing.other_keys(keys)

    def anywhere(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.locate(mixing.below(keys, self.size).astype(np.int64))

    def episode_ids(self, episodes: np.ndarray) -> np.ndarray:
        return self.source.ids[episodes]

    def stored_steps(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self.source.stored_steps(episodes, steps)

    def values(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        shape = self.source.field(key).shape
        return self.source.values(key, episodes, steps[:, None]).reshape(len(steps), *shape)

    def texts(self, key: str | None, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self.source.texts(key, episodes, steps) if key else np.full(len(steps), "", object)

    def every_step(self, keys: Iterable[str] = ()) -> Iterator[tuple[SampleRows, np.ndarray]]:
        """Each step once, the final observations too, some at a time and with episode ids.

        `keys` are those that will be read, which are then fetched in long pieces.
        """
        ends = np.cumsum(self.source.lengths)
        held, reached = self.source.in_order(keys), -1
        for first in range(0, int(ends[-1]), _MEASURE_BLOCK):
            numbers = np.arange(first, min(first + _MEASURE_BLOCK, ends[-1]))
            episodes = ends.searchsorted(numbers, side="right")
            steps = numbers - ends[episodes] + self.source.lengths[episodes]
            while reached < episodes[-1]:
                reached = next(held)
            yield self.rows(episodes, steps), self.source.ids[episodes]


@numba.njit(cache=True, nogil=True)
def _locate(starts: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A binary search of all rows in step, which has no branch to mispredict."""
    episodes, span = np.zeros(len(numbers), np.int64), len(starts)
    while span > 1:
        half = span // 2
        for row in range(len(numbers)):
            episodes[row] += half * (starts[episodes[row] + half] <= numbers[row])
        span -= half
    return episodes, numbers - starts[episodes]
