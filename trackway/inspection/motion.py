"""Checks of an episode's values one by one: those that are not finite, and outliers."""

from collections.abc import Iterator, Sequence

import numpy as np

from trackway.data.storage.schema import TIMESTAMP, Schema
from trackway.inspection.findings import Sighting
from trackway.inspection.overview import column_names
from trackway.inspection.reading import Episode
from trackway.inspection.signals import Signals, Usual, quantile, with_norm

_OUTLIER_SPANS = 5  # past the usual range
# Of the widest range among the columns.
_AT_REST, _ONLY_NOISE, _NEGLIGIBLE, _FIXED = 0.02, 0.05, 0.002, 0.2
_OUTLIER_OF_A_CONSTANT = 1000  # times its size: a rarely used gripper stays well below this


def non_finite(schema: Schema, episode: Episode) -> Iterator[Sighting]:
    for key in episode.numbers:
        values = episode.real(key)  # RLDS lets a filler be anything.
        if key == TIMESTAMP and schema.is_converted:
            values = np.where(np.isnan(values), 0, values)  # NaN is how a step has no time.
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            step, column = np.argwhere(~finite)[0].tolist()
            note = f"{column_names(schema, key)[column]} is {values[step, column]}"
            yield Sighting("non_finite", key, step if key in schema.steps else None, note)


def outliers(signals: Signals, usual: Usual, values: np.ndarray) -> Iterator[Sighting]:
    margin = _margin(usual)
    if not ((values > usual.high + margin) | (values < usual.low - margin)).any():
        return
    excess = np.nan_to_num(np.maximum(values - usual.high, usual.low - values) / margin)
    for columns in with_norm(values, 4, 1, 0.005):  # A quaternion's sign means nothing.
        excess[:, columns] = 0
    for key in np.unique(signals.owners[(excess > 1).any(axis=0)]).tolist():
        step, column = np.unravel_index((excess * (signals.owners == key)).argmax(), excess.shape)
        note = (
            f"{signals.names[column]} is {values[step, column]:.4g}, and usually from "
            f"{usual.low[column]:.4g} to {usual.high[column]:.4g}"
        )
        yield Sighting("outlier", key, int(step), note)


def extremes(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest of the finite values, or NaN if there are none."""
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)]
    return (float(values.min()), float(values.max())) if values.size else (np.nan, np.nan)


def usual_extremes(of_episodes: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Those that three episodes in four stay within."""
    ordered = np.sort(np.reshape(of_episodes, (-1, 2)), axis=0)
    return quantile(ordered, 0.25, "nearest")[0], quantile(ordered, 0.75, "nearest")[1]


def wide_outliers(key: str, usual: tuple[float, float], values: np.ndarray) -> Iterator[Sighting]:
    """A wide field has one range, as a laser beam that has only met near walls may yet meet a far one."""
    (low, high), (least, greatest) = usual, extremes(values)
    margin = _OUTLIER_SPANS * (high - low) or _OUTLIER_OF_A_CONSTANT * max(1, abs(high))
    if max(greatest - high, low - least) > margin:
        value = greatest if greatest - high > low - least else least
        step, column = np.argwhere(values == value)[0].tolist()
        note = f"{key}[{column}] is {value:.4g}, and the field usually from {low:.4g} to {high:.4g}"
        yield Sighting("outlier", key, step, note)


def _margin(usual: Usual) -> np.ndarray:
    """How far outside the usual range a value may lie."""
    of_constant = _OUTLIER_OF_A_CONSTANT * np.maximum(1, np.abs(usual.high))
    # A gripper that is seldom used has only its sensor's noise for a range, so it borrows one.
    widest = usual.span[usual.is_smooth].max(initial=0)
    span = np.where(usual.is_noisy & (usual.span < _AT_REST * widest), widest, usual.span)
    # It may have units of its own, such as 255 for open. Then its level is the better guide.
    level = np.fmax(widest, np.abs(usual.high))
    is_only_noise = usual.is_noisy & ~usual.is_smooth
    span = np.where(is_only_noise & (usual.span < _ONLY_NOISE * level), level, span)
    # An unused joint that settles borrows a part, as does a goal that few episodes have shown.
    span = np.maximum(span, np.where(usual.largest_step > 0, _NEGLIGIBLE, _FIXED) * widest)
    return np.where(usual.span > 0, _OUTLIER_SPANS * span, of_constant)
