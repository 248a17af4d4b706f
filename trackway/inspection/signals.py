"""An episode's state and actions as two matrices, and what is usual for each of their columns."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trackway.data.storage.schema import Schema
from trackway.inspection.findings import is_named
from trackway.inspection.overview import column_names
from trackway.inspection.reading import Episode

WIDEST = 256  # Wider fields are embeddings or point clouds, whose single columns mean little.
_COLUMNS_OF_WIDE, _LEAST_STEPS_TO_TRIM, _ISOLATED_STEPS = 32, 20, 4
_NOISE_STEP = 0.4  # of a column's range: one that often moves this far in a step is never at rest
_ROUNDING: dict[str, Any] = {"lower": np.floor, "higher": np.ceil, "nearest": np.round}
_UNIT = r"[mµun]?s|[mun]?secs?|(milli|micro|nano)?seconds|millis|micros|nanos"
# `cycle_time` may be a duration, so only a stamp may follow any word.
_CLOCK = re.compile(
    r"(.*/)?([^/]*stamps?|((elapsed|unix|epoch|sim|wall|ros|utc|system|host|log)[._]?)?times?|t|ts)"
    rf"([._ ]*[(\[]?({_UNIT})[)\]]?)?",
    re.IGNORECASE,
)


def is_measurable(values: np.ndarray) -> np.ndarray:
    """Finite, and not so large that sums of squares would overflow."""
    return np.abs(values, dtype=np.float64) < 1e100


def clock_keys(schema: Schema) -> list[str]:
    """The step fields that tell the time, in any unit."""
    return [
        key
        for key, field in sorted(schema.steps.items())
        if field.is_numeric and field.size == 1 and field.dtype != "bool" and _CLOCK.fullmatch(key)
    ]


class Signals:
    """The numeric fields of one group, `observation` or `action`, side by side."""

    def __init__(
        self,
        schema: Schema,
        group: str,
        ignored: Sequence[str],
        dimension_names: Mapping[str, Sequence[str]] = {},
        wide: bool = False,
    ) -> None:
        """`wide` takes the fields that are otherwise left out, and only a few columns of each."""
        self.keys = [
            key
            for key, field in sorted(schema.steps.items())
            if key.split("/")[0] == group
            and field.is_numeric
            and (field.size > WIDEST) == wide
            and not is_named(key, ignored)
            and key not in clock_keys(schema)
        ]
        self._columns = {
            key: slice(None, None, schema.steps[key].size // _COLUMNS_OF_WIDE if wide else 1)
            for key in self.keys
        }
        names = {
            key: column_names(schema, key, dimension_names.get(key, ()))[columns]
            for key, columns in self._columns.items()
        }
        self.names = [name for key in self.keys for name in names[key]]
        self.owners = np.array([key for key in self.keys for _ in names[key]], str)

    def of(self, episode: Episode) -> np.ndarray:
        """[T, D], with NaN for whatever is not finite."""
        if not self.keys:
            return np.empty((episode.length, 0))
        parts = [episode.real(key)[:, columns] for key, columns in self._columns.items()]
        values = np.hstack(parts, dtype=np.float64)
        values[np.isinf(values)] = np.nan
        return values


class Usual(NamedTuple):
    """For each column. These are quantiles across the episodes, so the odd ones cannot move them."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray  # a large change from one step to the next
    largest_step: np.ndarray
    bend: np.ndarray = np.zeros(1)  # a large second difference
    largest_bend: np.ndarray = np.zeros(1)
    starts: np.ndarray = np.empty((0, 1))  # [N, D], the first row of each episode

    @classmethod
    def of_episode(cls, values: np.ndarray) -> "Usual":
        inwards = (
            ("higher", "lower") if len(values) >= _LEAST_STEPS_TO_TRIM else ("lower", "higher")
        )
        ordered, changes, bends = (
            np.sort(part, axis=0)
            for part in (values, *(np.abs(np.diff(values, n, axis=0)) for n in (1, 2)))
        )
        return cls(
            low=quantile(ordered, 0.01, inwards[0]),
            high=quantile(ordered, 0.99, inwards[1]),
            step=quantile(changes, 0.95, "lower"),
            largest_step=quantile(changes, 1, "lower"),
            bend=quantile(bends, 0.95, "lower"),
            largest_bend=quantile(bends, 1, "lower"),
            starts=values[:1].copy(),
        )

    @classmethod
    def of_episodes(cls, episodes: Sequence["Usual"], width: int) -> "Usual":
        shares = 0.25, 0.75, 0.75, 0.75, 0.75, 0.4  # Half of the episodes may have a reset.
        parts = np.empty((len(shares), len(episodes), width))
        for at, episode in enumerate(episodes):
            parts[:, at] = np.broadcast_arrays(*episode[: len(shares)])
        parts.sort(axis=1)
        starts = [episode.starts for episode in episodes if episode.starts.size]
        usual = [quantile(part, at, "nearest") for part, at in zip(parts, shares, strict=True)]
        return cls._make([*usual, np.vstack([np.empty((0, width)), *starts])])

    @property
    def span(self) -> np.ndarray:
        return self.high - self.low

    @property
    def is_smooth(self) -> np.ndarray:
        """Whether a column moves, and is more than noise that fills its whole range."""
        return (self.span > 0) & (self.step < _NOISE_STEP * self.span)

    @property
    def shows_motion(self) -> np.ndarray:
        """The smooth columns, or else all that vary."""
        return self.is_smooth if self.is_smooth.any() else self.span > 0

    @property
    def is_noisy(self) -> np.ndarray:
        """Whether a column's steps often turn straight back."""
        return self.bend > 1.1 * self.step


def quantile(ordered: np.ndarray, share: float, method: str) -> np.ndarray:
    """Of sorted columns, whose NaNs are last and do not count. NumPy's own is slow with them."""
    if not ordered.size:
        return np.full(ordered.shape[1], np.nan)
    last = np.maximum((~np.isnan(ordered)).sum(axis=0) - 1, 0)
    rows = _ROUNDING[method](share * last).astype(int)
    return ordered[rows, np.arange(ordered.shape[1])]


def is_isolated(speeds: np.ndarray, floor: np.ndarray | float = 0) -> np.ndarray:
    """Whether each change is above `floor`, and several times those on either side of it."""
    flags, lower = speeds > floor, speeds / _ISOLATED_STEPS
    flags[1:] &= lower[1:] > speeds[:-1]
    flags[:-1] &= lower[:-1] > speeds[1:]
    return flags


def with_norm(values: np.ndarray, width: int, norm: float, slack: float) -> Iterator[slice]:
    """Runs of `width` columns that have about this length in every row, as a quaternion has 1."""
    if values.shape[1] >= width:
        squares = sliding_window_view(np.square(values), width, axis=1).sum(axis=-1)
        is_near = np.abs(np.sqrt(squares) - norm) < slack
        yield from (slice(at, at + width) for at in np.flatnonzero(is_near.all(axis=0)).tolist())
