"""The one definition of normalisation, shared by the loader and the policy."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numba
import numpy as np

from trackway.data.config import Mode
from trackway.data.stats.statistics import quantities
from trackway.errors import TrackwayError

# A dimension that barely moved in training would turn a small nudge into a huge input.
INPUT_LIMIT = 10.0
# What those projects add to a spread before they divide by it. OpenVLA's is Octo's.
OCTO_EPSILON, OPENPI_EPSILON = 1e-8, 1e-6
# The modes whose results always lie within ±1.
BOUNDED_MODES = ("bounds", "bounds_5std", "quantile", "bounds_q99")
_NEGLIGIBLE = 1e-4  # in normalised units
_MOST_SHAPES = 16
# Besides a mean and a deviation, which all statistics have.
_NEEDED = {
    "median": ("median",),
    **dict.fromkeys(("bounds", "bounds_5std"), ("min", "max")),
    **dict.fromkeys(("quantile", "bounds_q99", "quantile_unclipped"), ("q01", "q99")),
}


def missing_quantities(statistics: Mapping[str, Any], mode: Mode) -> list[str]:
    """What `mode` needs, and a field's statistics lack."""
    if statistics.get("count") == 0:
        return []
    rows = quantities(statistics)
    missing = [name for name in _NEEDED.get(mode, ()) if name not in rows]
    if mode == "quantile" and not missing and rows["std"][rows["q01"] == rows["q99"]].any():
        return missing_quantities(statistics, "bounds")
    return missing


def erased_columns(statistics: Mapping[str, Any], mode: Mode) -> list[int]:
    """The columns in which `mode` would clip away most of what varies, and not just a stray value."""
    rows = quantities(statistics)
    if mode not in ("quantile", "bounds_q99") or not {"q01", "q99"} <= rows.keys():
        return []
    low, high = rows["q01"], rows["q99"]
    beyond = np.maximum(rows.get("max", np.inf) - high, low - rows.get("min", -np.inf))
    # Noise has a deviation of about a fifth of this range, and an even spread under a third.
    is_erased = (low < high) & (beyond > 2 * (high - low)) & (rows["std"] > (high - low) / 3)
    if not {"min", "max"} & rows.keys():  # Then only a deviation that the range cannot hold tells.
        is_erased &= rows["std"] > high - low
    return np.flatnonzero(is_erased & np.asarray(statistics.get("mask", True))).tolist()


@dataclasses.dataclass(frozen=True)
class Normalizer:
    """Maps x to clip((x - centre) / spread, low, high) in each of D dimensions.

    The arithmetic is float64, so a small signal on a large offset survives. A constant dimension
    has no spread: it becomes 0 or -1, as its mode has it, and comes back as the constant.
    """

    table: np.ndarray  # [4, D], or [4, K, D] with a row per scale: centre, spread, low, high
    _tiled: dict[tuple[int, ...], np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def fit(cls, statistics: Mapping[str, Any], mode: Mode, is_input: bool = False) -> "Normalizer":
        """Columns that a supplied `mask` leaves out stay as they are, whatever the mode."""
        fitted = cls._fit_all(statistics, mode, is_input)
        mask = statistics.get("mask", True)
        return cls(np.where(mask, fitted.table, cls.identity(fitted.width).table))

    @classmethod
    def _fit_all(cls, statistics: Mapping[str, Any], mode: Mode, is_input: bool) -> "Normalizer":
        rows = quantities(statistics)
        mean, std = rows["mean"], rows["std"]
        # No values: every episode is shorter than a delta scale, so all its deltas are masked.
        if mode == "none" or statistics.get("count") == 0:
            return cls.identity(len(mean))
        if missing := missing_quantities(statistics, mode):
            cause = (
                f"These statistics have no {' or '.join(missing)}, which '{mode}' needs"
                if "epsilon" in statistics
                else "A field this wide has no quantiles"
            )
            raise TrackwayError(f"{cause}. Normalise it another way.")
        if mode in ("gaussian", "median"):
            centre = mean if mode == "gaussian" else rows["median"]
            limit = np.full_like(mean, np.inf)
            if "epsilon" in statistics:  # Another project's, whose model saw no input clipped.
                std = np.where(std > 0, std + statistics["epsilon"], 0)
            elif is_input:
                reach = np.maximum(rows["max"] - centre, centre - rows["min"])
                limit = np.maximum(reach / np.where(std > 0, std, 1), INPUT_LIMIT)
            return cls(np.stack([centre, std, -limit, limit]))
        if mode in ("bounds_q99", "quantile_unclipped"):
            return cls(_between_percentiles(rows, is_clipped=mode == "bounds_q99"))
        if mode == "quantile":
            first, last = rows["q01"], rows["q99"]
            # Quantiles would erase a signal that is present on under 1% of steps.
            low = np.where(first < last, first, rows.get("min", first))
            high = np.where(first < last, last, rows.get("max", last))
        else:
            low, high = rows["min"], rows["max"]
        if mode == "bounds_5std":
            low, high = np.maximum(low, mean - 5 * std), np.minimum(high, mean + 5 * std)
        ceiling = np.where(low < high, 1.0, -1.0)
        return cls(np.stack([(low + high) / 2, (high - low) / 2, -np.ones_like(low), ceiling]))

    @classmethod
    def identity(cls, width: int) -> "Normalizer":
        return cls(np.repeat([[0.0], [1.0], [-np.inf], [np.inf]], width, axis=1))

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


def _between_percentiles(rows: Mapping[str, np.ndarray], is_clipped: bool) -> np.ndarray:
    """The table of 2 (x - q01) / (q99 - q01 + epsilon) - 1: OpenVLA's if clipped, or openpi's."""
    first, last = rows["q01"], rows["q99"]
    is_constant = (first == last) & (rows["std"] == 0)
    if {"min", "max"} <= rows.keys():
        is_constant = rows["min"] == rows["max"]
    spread = (last - first + (OCTO_EPSILON if is_clipped else OPENPI_EPSILON)) / 2
    limit = np.full_like(first, 1 if is_clipped else np.inf)
    # Where they coincide the gain is huge, and the usual value must give -1 in float32 as well.
    start = np.where(first == last, np.maximum(first, first.astype(np.float32)), first)
    constant = np.full_like(first, 0 if is_clipped else -1)
    return np.where(
        is_constant,
        [first, np.zeros_like(first), constant, constant],
        [start + spread, spread, -limit, limit],
    )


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
