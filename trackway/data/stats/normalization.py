"""The one definition of normalisation, shared by the loader and the policy."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numba
import numpy as np

from trackway.data.config import Mode
from trackway.errors import TrackwayError

# A dimension that barely moved in training would turn a small nudge into a huge input.
INPUT_LIMIT = 10.0
_NEGLIGIBLE = 1e-4  # in normalised units
_MOST_SHAPES = 16


@dataclasses.dataclass(frozen=True)
class Normalizer:
    """Maps x to clip((x - centre) / spread, low, high) in each of D dimensions.

    The arithmetic is float64, so a small signal on a large offset survives. A constant dimension
    has no spread: it becomes 0, or -1 under bounds, and comes back as the constant.
    """

    table: np.ndarray  # [4, D], or [4, K, D] with a row per scale: centre, spread, low, high
    _tiled: dict[tuple[int, ...], np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def fit(cls, statistics: Mapping[str, Any], mode: Mode, is_input: bool = False) -> "Normalizer":
        mean, std, low, high = (np.array(statistics[key]) for key in ("mean", "std", "min", "max"))
        # No values: every episode is shorter than a delta scale, so all its deltas are masked.
        if mode == "none" or statistics["count"] == 0:
            return cls(np.repeat([[0.0], [1.0], [-np.inf], [np.inf]], len(mean), axis=1))
        if mode in ("median", "quantile") and "quantiles" not in statistics:
            raise TrackwayError("A field this wide has no quantiles. Normalise it another way.")
        if mode in ("gaussian", "median"):
            centre = mean if mode == "gaussian" else np.array(statistics["quantiles"]["0.5"])
            limit = np.full_like(mean, np.inf)
            if is_input:
                reach = np.maximum(high - centre, centre - low) / np.where(std > 0, std, 1)
                limit = np.maximum(reach, INPUT_LIMIT)
            return cls(np.stack([centre, std, -limit, limit]))
        if mode == "bounds_5std":
            low, high = np.maximum(low, mean - 5 * std), np.minimum(high, mean + 5 * std)
        elif mode == "quantile":
            first, last = (np.array(statistics["quantiles"][key]) for key in ("0.01", "0.99"))
            # Quantiles would erase a signal that is present on under 1% of steps.
            low, high = np.where(first < last, first, low), np.where(first < last, last, high)
        ceiling = np.where(low < high, 1.0, -1.0)
        return cls(np.stack([(low + high) / 2, (high - low) / 2, -np.ones_like(low), ceiling]))

    @classmethod
    def stack(cls, parts: Sequence["Normalizer"]) -> "Normalizer":
        return cls(np.stack([part.table for part in parts], axis=1))

    @property
    def width(self) -> int:
        return self.table.shape[-1]

    @functools.cached_property
    def forward(self) -> np.ndarray:
        """As `table`, with a gain in place of the spread."""
        table = self.table.copy()
        np.divide(1, table[1], out=table[1], where=table[1] > 0)
        return table

    def normalize(self, values: Any, xp: Any = np) -> Any:
        """Floats [B, K, D] to normalised float32."""
        if xp is not np:
            centre, gain, low, high = self.forward
            rounded = centre.astype(np.float32)
            lost = (centre - rounded) * gain
            if values.dtype == xp.float32 and np.abs(lost).max() > _NEGLIGIBLE:
                scaled = (values - rounded) * gain - lost  # float32 cannot hold this centre.
            else:
                scaled = (values - centre) * gain
            return xp.astype(xp.minimum(xp.maximum(scaled, low), high), xp.float32)
        shape = values.shape[1:]
        if (tiled := self._tiled.get(shape)) is None:  # One long row for each sample vectorises.
            if len(self._tiled) >= _MOST_SHAPES:  # Whole episodes come in every length.
                self._tiled.clear()
            tiled = np.stack([np.broadcast_to(row, shape).ravel() for row in self.forward])
            self._tiled[shape] = tiled
        rows = np.ascontiguousarray(values).reshape(len(values), -1)
        return _normalize(rows, tiled).reshape(values.shape)

    def unnormalize(self, values: np.ndarray) -> np.ndarray:
        """Normalised [..., D] to float64 in the dataset's units."""
        centre, spread, low, high = self.table
        return np.clip(values, low, high) * spread + centre


@numba.njit(cache=True, nogil=True)
def _normalize(rows: np.ndarray, table: np.ndarray) -> np.ndarray:
    """One pass with no temporaries. NumPy is several times slower on rows this short."""
    out = np.empty(rows.shape, np.float32)
    for row in range(len(rows)):
        normalize_row(rows[row], table, out[row])
    return out


@numba.njit(inline="always")
def normalize_row(values: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    for column in range(len(values)):
        value = (values[column] - table[0, column]) * table[1, column]
        value = table[2, column] if value < table[2, column] else value
        out[column] = table[3, column] if value > table[3, column] else value
