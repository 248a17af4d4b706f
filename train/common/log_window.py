"""Sums up the metrics of the updates between two rows of the log."""

import fnmatch
from collections.abc import Mapping, Sequence

import numpy as np


class LogWindow:
    """Means over the window's steps. Gauges keep their last value, and `*_max` and `*_min` their extreme.

    Args:
        gauges: Patterns, as `fnmatch` takes them, for the names of the gauges.
        entries: The `entries` of a window to go on with.

    Attributes:
        entries: Each metric's value so far, and the steps that it covers, as JSON holds them.
    """

    def __init__(self, gauges: Sequence[str], entries: Mapping[str, Sequence[float]]) -> None:
        self._gauges = gauges
        self._is_gauge: dict[str, bool] = {}
        self.entries = {name: (value, steps) for name, (value, steps) in entries.items()}

    def add(self, metrics: Mapping[str, np.ndarray], steps: int) -> None:
        """Take in the metrics of `steps` steps: a value for each update, or one for them all."""
        for name, values in metrics.items():
            if name not in self._is_gauge:
                self._is_gauge[name] = any(fnmatch.fnmatchcase(name, p) for p in self._gauges)
            before, covered = self.entries.get(name, (values[0], 0))
            if self._is_gauge[name]:
                value = values[-1]
            elif name.endswith("_max"):
                value = max(float(before), float(values.max()))
            elif name.endswith("_min"):
                value = min(float(before), float(values.min()))
            else:
                total = float(before) * covered + values.mean(dtype=np.float64) * steps
                value = total / (covered + steps)
            self.entries[name] = float(value), covered + steps

    def close(self) -> dict[str, float]:
        """Return the window's values, and begin the next one."""
        entries, self.entries = self.entries, {}
        return {name: value for name, (value, _) in entries.items()}
