"""Whether a state lies far outside the data that a policy learned from, as degrees for radians do."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from trackway.data.fields.codec import Read, state_key, values
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.stats.statistics import Statistics, quantities

_DEVIATIONS = 3  # stand in for extremes that another project's statistics lack
_LEAST_MARGIN = 0.05  # of the field's widest range, so that noise in a still dimension passes
_MOST_RADIANS = 2 * math.tau  # of an angle that is encoded, and so has no range of its own


class DataRanges:
    """A value is far outside if it lies beyond its dimension's range by more than that range's width."""

    def __init__(self, specs: Mapping[str, FieldSpec], statistics: Statistics) -> None:
        self._specs, self._ranges = specs, {}
        self._angles: set[str] = set()
        for name in (name for name in specs if state_key(name) in statistics):
            rows = quantities(statistics[state_key(name)])
            reach = _DEVIATIONS * rows["std"]
            low, high = rows.get("min", rows["mean"] - reach), rows.get("max", rows["mean"] + reach)
            if (low == high).all():  # A tracking run's running moments keep no extremes.
                low, high = low - reach, high + reach
            least = _LEAST_MARGIN * ((high - low).max(initial=0) or np.abs(high).max(initial=1))
            margin = np.maximum(high - low, least)
            self._ranges[name] = low, high, low - margin, high + margin
        for name, spec in specs.items():
            if spec.encoding and spec.kind in ("angle", "euler") and not spec.degrees:
                self._angles.add(name)

    def far_outside(
        self, read: Read, now: np.ndarray, names: Iterable[str] | None = None
    ) -> dict[str, str]:
        """A sentence for each such field, among `names`, in any episode at the step `now` [N, 1]."""
        reports = {}
        for name in self._specs if names is None else names:
            if report := self._in_degrees(name, read, now) or self._beyond_range(name, read, now):
                reports[name] = report
        return reports

    def _beyond_range(self, name: str, read: Read, now: np.ndarray) -> str | None:
        if name not in self._ranges:
            return None
        low, high, floor, ceiling = self._ranges[name]
        states = values(self._specs[name], read, now, now)[:, 0]
        if not (is_outside := (states < floor) | (states > ceiling)).any():
            return None
        row = is_outside.any(axis=1).argmax()
        column, *others = np.flatnonzero(is_outside[row])
        return (
            f"'{name}'[{column}] is {states[row, column]:.4g}, far outside the training data's "
            f"{low[column]:.4g} to {high[column]:.4g}{f', and so are {len(others)} more' * bool(others)}. "
            "Check the units and the order of the dimensions."
        )

    def _in_degrees(self, name: str, read: Read, now: np.ndarray) -> str | None:
        if name not in self._angles:
            return None
        spec = self._specs[name]
        angles = spec.select(read(spec.key, now))
        if abs(largest := angles.flat[np.abs(angles).argmax()]) <= _MOST_RADIANS:
            return None
        return f"'{name}' holds {largest:.4g}, over two turns. Check that it is in radians, as the data was."
