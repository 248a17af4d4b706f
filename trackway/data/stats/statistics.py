"""Per-field statistics that merge across workers."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trackway.data import windows
from trackway.data.stats.sketch import POINTS, Sketch, Summary, sort_rows
from trackway.data.storage.schema import OBSERVATION

STATISTICS_FILE = "statistics.json"
STATISTICS_VERSION = 1
QUANTILES = (0.001, 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99, 0.999)
# A sketch of a point cloud would take gigabytes, and nobody normalises one by quantiles.
MAX_QUANTILE_WIDTH = 4096
RARELY_CHANGING = "the same on 98% of steps"
_BLOCK_VALUES = 1 << 20
_MOMENTS = ("mean", "std", "min", "max")
_NAMED_QUANTILES = {"q01": "0.01", "median": "0.5", "q99": "0.99"}

# Field key -> {"count", "mean", "std", "min", "max", "quantiles"}, as JSON holds it. An entry from
# another project's file may have only "mean" and "std", and has the "epsilon" that it adds to "std",
# and any "mask" of the columns that it normalises.
Statistics = dict[str, dict[str, Any]]


def delta_key(scale: int, field: str) -> str:
    return f"delta/{scale}/{field}"


def quantities(entry: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Whichever of mean, std, min, max, q01, median and q99 an entry has."""
    rows = {name: entry.get(name) for name in _MOMENTS}
    rows |= {name: entry.get("quantiles", {}).get(key) for name, key in _NAMED_QUANTILES.items()}
    return {name: np.array(row, np.float64) for name, row in rows.items() if row is not None}


def as_entry(rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The inverse of `quantities`."""
    entry = {name: rows[name].tolist() for name in _MOMENTS if name in rows}
    quantiles = {key: rows[name].tolist() for name, key in _NAMED_QUANTILES.items() if name in rows}
    return entry | ({"quantiles": quantiles} if quantiles else {})


def degenerate_columns(entry: Mapping[str, Any]) -> dict[str, list[int]]:
    """The columns of a field that hardly vary, by the way in which they do not."""
    rows = quantities(entry)
    mean, std = rows["mean"], rows["std"]
    low, high = rows.get("q01", rows.get("min", -std)), rows.get("q99", rows.get("max", std))
    least = np.maximum(1e-3 * np.abs(mean), max(1e-6, 1e-5 * np.median(high - low)))
    ways = {
        "constant": std == 0,
        "nearly constant": (std > 0) & (std < least),
        RARELY_CHANGING: (std > 0) & (low == high),
    }
    return {how: np.flatnonzero(flags).tolist() for how, flags in ways.items() if flags.any()}


@dataclasses.dataclass(frozen=True)
class Moments:
    """float64 throughout, and centred: sums of raw squares lose a small spread on a large mean."""

    count: int
    mean: np.ndarray
    squared_error: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        gap = other.mean - self.mean
        return Moments(
            count,
            self.mean + gap * (other.count / count),
            self.squared_error + other.squared_error + gap**2 * (self.count * other.count / count),
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
        )


class _FieldAccumulator:
    def __init__(self) -> None:
        self.moments: Moments | None = None
        self.sketch = Sketch()
        self._pending: list[np.ndarray] = []
        self._pending_rows = 0

    def add(self, values: np.ndarray) -> None:
        rows = values.reshape(len(values), -1)
        least = POINTS if rows.shape[1] <= MAX_QUANTILE_WIDTH else 1
        block = max(least, _BLOCK_VALUES // rows.shape[1])
        # A block is copied and widened, so a long episode goes in a block at a time.
        for start in range(0, len(rows), block):
            self._pending.append(rows[start : start + block])
            self._pending_rows += len(self._pending[-1])
            if self._pending_rows >= block:
                self.flush()
        if len(rows) > block:  # What is left over would keep the whole episode alive.
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        dtype = np.result_type(np.float32, self._pending[0].dtype)
        block = np.empty((self._pending[0].shape[1], self._pending_rows), dtype)
        np.concatenate([rows.T for rows in self._pending], axis=1, out=block)
        self._pending, self._pending_rows = [], 0
        sort_rows(block)
        mean = block.mean(axis=1, dtype=np.float64)
        # A few columns at a time, since centring makes a float64 copy.
        groups = min(len(block), -(-8 * block.size // _BLOCK_VALUES))
        parts = zip(np.array_split(block, groups), np.array_split(mean, groups), strict=True)
        centred = (values - middle[:, None] for values, middle in parts)
        squared_error = np.concatenate([np.einsum("dn,dn->d", part, part) for part in centred])
        low, high = block[:, [0, -1]].T.astype(np.float64)
        moments = Moments(block.shape[1], mean, squared_error, low, high)
        self.merge(moments, Summary.of_sorted(block) if len(block) <= MAX_QUANTILE_WIDTH else None)

    def merge(self, moments: Moments, summary: Summary | None) -> None:
        self.moments = moments if self.moments is None else self.moments + moments
        if summary is not None:
            self.sketch.add(summary)


class Accumulator:
    """Gathers statistics episode by episode, in bounded memory."""

    def __init__(self) -> None:
        self._fields: dict[str, _FieldAccumulator] = defaultdict(_FieldAccumulator)

    def add(self, key: str, values: np.ndarray) -> None:
        if len(values):
            self._fields[key].add(values)

    def add_episode(self, columns: Mapping[str, np.ndarray], has_filler: bool) -> None:
        """Add an episode's observations, actions and rewards. A filler is left out."""
        for key, values in columns.items():
            if key.startswith(OBSERVATION):
                self.add(key, values)
            elif key in ("action", "reward"):
                self.add(key, values[: len(values) - has_filler])

    def add_deltas(self, field: str, values: np.ndarray, scales: Sequence[int]) -> None:
        """Add one episode's deltas of a field. Clamped ones are left out."""
        deltas, mask = windows.episode_deltas(values.reshape(len(values), -1), scales)
        for index, scale in enumerate(scales):
            self.add(delta_key(scale, field), deltas[mask[:, index], index])

    def export(self) -> dict[str, np.ndarray]:
        """The state as arrays, for `merge` in another process."""
        arrays = {}
        for key, field, moments in self._finished():
            count = np.full_like(moments.mean, moments.count)
            arrays[f"moments/{key}"] = np.stack(
                [count, moments.mean, moments.squared_error, moments.low, moments.high]
            )
            if len(moments.mean) <= MAX_QUANTILE_WIDTH:
                arrays[f"sketch/{key}"] = field.sketch.summary().points
        return arrays

    def merge(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name in arrays:
            kind, _, key = name.partition("/")
            if kind == "moments":
                count, *rest = arrays[name]
                moments = Moments(int(count[0]), *rest)
                points = arrays.get(f"sketch/{key}")
                summary = None if points is None else Summary(points, moments.count)
                self._fields[key].merge(moments, summary)

    def result(self) -> Statistics:
        statistics: Statistics = {}
        for key, field, moments in self._finished():
            constant = moments.low == moments.high
            std = np.sqrt(moments.squared_error / moments.count)
            statistics[key] = {
                "count": moments.count,
                "mean": np.where(constant, moments.low, moments.mean).tolist(),
                "std": np.where(constant, 0.0, std).tolist(),
                "min": moments.low.tolist(),
                "max": moments.high.tolist(),
            }
            if len(std) <= MAX_QUANTILE_WIDTH:
                rows = field.sketch.quantiles(QUANTILES).T.tolist()
                statistics[key]["quantiles"] = dict(zip(map(str, QUANTILES), rows, strict=True))
        return statistics

    def _finished(self) -> list[tuple[str, _FieldAccumulator, Moments]]:
        for field in self._fields.values():
            field.flush()
        return [(key, f, f.moments) for key, f in sorted(self._fields.items()) if f.moments]
