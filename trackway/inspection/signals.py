"""An episode's state and actions as two matrices, and what is usual for each of their columns."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trackway.data.storage.schema import Schema
from trackway.inspection.findings import is_named
from trackway.inspection.overview import column_names
from trackway.inspection.reading import Episode

WIDEST = 256  # Wider fields are embeddings or point clouds, whose single columns mean little.
_LEAST_STEPS_TO_TRIM = 20


def is_measurable(values: np.ndarray) -> np.ndarray:
    """Finite, and not so large that sums of squares would overflow."""
    return np.abs(values, dtype=np.float64) < 1e100


class Signals:
    """The numeric fields of one group, `observation` or `action`, side by side."""

    def __init__(self, schema: Schema, group: str, ignored: Sequence[str]) -> None:
        self.keys = [
            key
            for key, field in sorted(schema.steps.items())
            if key.split("/")[0] == group
            and field.is_numeric
            and field.size <= WIDEST
            and not is_named(key, ignored)
        ]
        self.names = [name for key in self.keys for name in column_names(schema, key)]
        self.owners = np.array(
            [key for key in self.keys for _ in range(schema.steps[key].size)], str
        )

    def of(self, episode: Episode) -> np.ndarray:
        """[T, D], with NaN for whatever is not finite."""
        if not self.keys:
            return np.empty((episode.length, 0))
        values = np.hstack([episode.real(key) for key in self.keys], dtype=np.float64)
        values[np.isinf(values)] = np.nan
        return values


class Usual(NamedTuple):
    """For each column. Three episodes in four stay within these, so the odd ones cannot move them."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray  # a large change from one step to the next
    largest_step: np.ndarray

    @classmethod
    def of_episode(cls, values: np.ndarray) -> "Usual":
        inwards = (
            ("higher", "lower") if len(values) >= _LEAST_STEPS_TO_TRIM else ("lower", "higher")
        )
        changes = np.abs(np.diff(values, axis=0))
        return cls(
            _quantile(values, 0.01, inwards[0]),
            _quantile(values, 0.99, inwards[1]),
            _quantile(changes, 0.95, "lower"),
            _quantile(changes, 1, "lower"),
        )

    @classmethod
    def of_episodes(cls, episodes: Sequence["Usual"], width: int) -> "Usual":
        parts = np.array(episodes).reshape(len(episodes), len(cls._fields), width).swapaxes(0, 1)
        shares = 0.25, 0.75, 0.75, 0.75
        return cls(
            *(_quantile(part, at, "nearest") for part, at in zip(parts, shares, strict=True))
        )

    @property
    def span(self) -> np.ndarray:
        return self.high - self.low


def _quantile(values: np.ndarray, share: float, method: str) -> np.ndarray:
    if not values.size:
        return np.full(values.shape[1], np.nan)
    # A column may be all NaN.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        quantile = np.nanquantile if np.isnan(values).any() else np.quantile
        return quantile(values, share, axis=0, method=method)  # type: ignore[call-overload]
