"""Whether a state lies far outside the data that a policy learned from, as degrees for radians do."""

from collections.abc import Mapping

import numpy as np

from trackway.data.fields.codec import Read, state_key, values
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.stats.statistics import Statistics, quantities

_DEVIATIONS = 3  # stand in for extremes that another project's statistics lack
_LEAST_MARGIN = 0.05  # of the field's widest range, so that noise in a still dimension passes


class DataRanges:
    """A value is far outside if it lies beyond its dimension's range by more than that range's width."""

    def __init__(self, specs: Mapping[str, FieldSpec], statistics: Statistics) -> None:
        self._specs, self._ranges = specs, {}
        for name in (name for name in specs if state_key(name) in statistics):
            rows = quantities(statistics[state_key(name)])
            reach = _DEVIATIONS * rows["std"]
            low, high = rows.get("min", rows["mean"] - reach), rows.get("max", rows["mean"] + reach)
            if (low == high).all():  # A tracking run's running moments keep no extremes.
                low, high = low - reach, high + reach
            least = _LEAST_MARGIN * ((high - low).max(initial=0) or np.abs(high).max(initial=1))
            margin = np.maximum(high - low, least)
            self._ranges[name] = low, high, low - margin, high + margin

    def far_outside(self, read: Read, now: np.ndarray) -> dict[str, str]:
        """A sentence for each such field of the first episode, at the step `now` [N, 1]."""
        reports = {}
        for name, (low, high, floor, ceiling) in self._ranges.items():
            state = values(self._specs[name], read, now, now)[0, 0]
            if (outside := np.flatnonzero((state < floor) | (state > ceiling))).size:
                column, others = outside[0], len(outside) - 1
                reports[name] = (
                    f"'{name}'[{column}] is {state[column]:.4g}, far outside the training data's "
                    f"{low[column]:.4g} to {high[column]:.4g}{f', and so are {others} more' * bool(others)}. "
                    "Check the units and the order of the dimensions."
                )
        return reports
