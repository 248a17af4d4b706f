"""Which samples each step draws, and when their bytes are read."""

import functools
from collections.abc import Mapping

import numpy as np

from trackway.data.config import DataConfig
from trackway.data.fields.structure import BatchSpec
from trackway.data.read_ahead import ReadAhead, start
from trackway.data.sampling import mixing
from trackway.data.sampling.budget import Budget
from trackway.data.sampling.footprint import Footprint
from trackway.data.sampling.orders import GlobalOrder, RunShape, RunsOrder, SampleOrder
from trackway.data.sampling.sample_index import SampleIndex


class Schedule:
    """Mapped shards in the `global` order need no plan: each batch reads what it drew."""

    def __init__(
        self,
        config: DataConfig,
        structure: BatchSpec,
        mixer: mixing.Mixer,
        train: Mapping[str, SampleIndex],
        shape: RunShape | None,
    ) -> None:
        self._config, self._layouts, self._names = config, structure.layouts, list(train)
        self._footprints: dict[SampleIndex, Footprint] = {}
        self.footprints = {name: self._footprint(name, index) for name, index in train.items()}
        self.row_keys = functools.partial(_row_keys, mixer, config.batch_size)
        self.order: SampleOrder = GlobalOrder(mixer, config.batch_size)
        self.budget: Budget | None = None
        self.shape: RunShape | None = None
        self._read_ahead: ReadAhead | None = None
        self.is_mapped = all(index.source.stored.is_mapped for index in train.values())
        if config.order == "global" and self.is_mapped:
            return
        self.budget = Budget(config, mixer, self.footprints, shape)
        if config.order == "runs":
            self.shape = self.budget.shape
            self.order = RunsOrder(mixer, config.batch_size, self.shape)
        goal_keys = self.row_keys if config.goal and config.goal.is_relabelled else None
        self._read_ahead = ReadAhead(self.order, self.budget, goal_keys)

    def expect(self, step: int, rows: slice) -> None:
        """As `ReadAhead.expect`."""
        if self._read_ahead:
            self._read_ahead.expect(step, rows)

    def wait(self, steps: range, rows: slice) -> object | None:
        """As `ReadAhead.wait`."""
        return self._read_ahead.wait(steps, rows) if self._read_ahead else None

    def fetch(
        self,
        split: Mapping[str, SampleIndex],
        datasets: np.ndarray,
        numbers: np.ndarray,
        keys: np.ndarray | None,
    ) -> object:
        """Read these samples alone, all at once. They stay in memory while the result lives."""
        if self.is_mapped:
            return None
        reads = []
        for number in np.unique(datasets):
            name, rows = self._names[number], datasets == number
            footprint = self._footprint(name, split[name])
            hold = functools.partial(footprint.index.source.hold, only_missing=True)
            reads.append(start(hold, footprint.of_runs(numbers[rows], 1)))
            if keys is not None:
                reads.append(start(hold, footprint.of_goals(numbers[rows], keys[rows])))
        return [read.result() for read in reads]

    def _footprint(self, name: str, index: SampleIndex) -> Footprint:
        if index not in self._footprints:
            self._footprints[index] = Footprint(self._config, self._layouts[name], index)
        return self._footprints[index]


def _row_keys(mixer: mixing.Mixer, batch_size: int, steps: range, rows: slice) -> np.ndarray:
    return np.hstack([mixing.row_keys(mixer.step_key(step), batch_size)[rows] for step in steps])
