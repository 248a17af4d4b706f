"""Checks of an episode's numbers: non-finite values, outliers, jumps and idle starts."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trackway.data.storage.schema import TIMESTAMP, Schema
from trackway.inspection.findings import Sighting
from trackway.inspection.overview import column_names
from trackway.inspection.reading import Episode
from trackway.inspection.signals import Signals, Usual

_OUTLIER_SPANS = 5  # past the usual range
_OUTLIER_OF_A_CONSTANT = 1000  # times its size: a rarely used gripper stays well below this
_JUMP_STEPS, _JUMP_SHARE_OF_SPAN, _LONE_JUMP_STEPS = 10, 0.1, 4
_LEAST_IDLE_STEPS, _IDLE_SHARE, _SURELY_IDLE_STEPS = 10, 0.1, 50
_REST_TOLERANCES = 0.002, 0.25  # of a column's range, whatever its noise
_NOISE_STEP = 0.4  # of a column's range: one that often moves this far in a step is never at rest


def non_finite(schema: Schema, episode: Episode) -> Iterator[Sighting]:
    for key, values in episode.numbers.items():
        if key == TIMESTAMP and schema.is_converted:
            values = np.where(np.isnan(values), 0, values)  # NaN is how a step has no time.
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            step, column = np.argwhere(~finite)[0].tolist()
            note = f"{column_names(schema, key)[column]} is {values[step, column]}"
            yield Sighting("non_finite", key, step if key in schema.steps else None, note)


def outliers(signals: Signals, usual: Usual, values: np.ndarray) -> Iterator[Sighting]:
    excess = _excess(usual, values)
    if (excess > 1).any():
        for columns in _quaternions(values):  # A change of sign leaves the rotation as it was.
            excess[:, columns] = 0
    for key in np.unique(signals.owners[(excess > 1).any(axis=0)]).tolist():
        step, column = np.unravel_index((excess * (signals.owners == key)).argmax(), excess.shape)
        note = (
            f"{signals.names[column]} is {values[step, column]:.4g}, and usually from "
            f"{usual.low[column]:.4g} to {usual.high[column]:.4g}"
        )
        yield Sighting("outlier", key, int(step), note)


def jumps(signals: Signals, usual: Usual, state: np.ndarray) -> Iterator[Sighting]:
    """A reset moves several columns at once, or one much further than it ever goes in a step."""
    sizes = np.abs(np.diff(state, axis=0))
    limit = np.maximum(_JUMP_STEPS * usual.step, _JUMP_SHARE_OF_SPAN * usual.span)
    jumping = (sizes > limit) & (usual.step > 0)  # Flags and goals only ever change in jumps.
    for step in np.flatnonzero(jumping.any(axis=1)).tolist():
        pair, allowed = state[step : step + 2], _JUMP_STEPS * usual.step
        is_spike = (_excess(usual, pair) > 1).any(axis=0)
        columns = jumping[step] & ~is_spike & ~_is_same_turn(pair[0], pair[1], allowed)
        is_far = columns & (sizes[step] > _LONE_JUMP_STEPS * usual.largest_step)
        if columns.sum() > 1 or is_far.any():
            column = int(np.where(columns, sizes[step] / np.where(columns, limit, 1), 0).argmax())
            others = f", as {columns.sum()} dimensions jump" if columns.sum() > 1 else ""
            note = (
                f"{signals.names[column]} goes from {pair[0, column]:.4g} to {pair[1, column]:.4g}"
            )
            yield Sighting("jump", None, step + 1, note + others)
            return


def idle_start(usual: Usual, moving: np.ndarray, actions: np.ndarray) -> Iterator[Sighting]:
    """`moving` is the state, or else the actions."""
    counts = usual.span > 0
    if (is_smooth := counts & (usual.step < _NOISE_STEP * usual.span)).any():
        counts = is_smooth
    idle = 0
    if len(moving) >= _LEAST_IDLE_STEPS and counts.any():
        path = np.nan_to_num((moving[:, counts] - moving[:3, counts].mean(0)) / usual.span[counts])
        idle = _steps_at_rest(path, is_continuous=usual.step[counts] > 0)
    if actions.shape[1] > 1:  # A lone zero may be one of a few discrete choices.
        idle = max(idle, _leading(~actions.any(axis=1)))
    if idle >= np.clip(_IDLE_SHARE * len(moving), _LEAST_IDLE_STEPS, _SURELY_IDLE_STEPS):
        yield Sighting("idle_start", None, idle - 1, f"{idle} of its {len(moving)} steps")


def _steps_at_rest(path: np.ndarray, is_continuous: np.ndarray) -> int:
    """Until some column leaves its own noise. `path` is from the start, in usual ranges."""
    # Second differences see a sensor's noise, and hardly see a smooth start.
    noise = np.diff(path[:_LEAST_IDLE_STEPS], 2, axis=0).std(axis=0) / math.sqrt(6)
    sides = np.sign(path) * (np.abs(path) > np.clip(6 * noise, *_REST_TOLERANCES))
    has_left = np.abs(sides[:-2] + sides[1:-1] + sides[2:]) == 3  # Noise does not stay on one side.
    rest = _leading(~has_left.any(axis=1))
    if rest == len(has_left):
        return len(path) if noise.min() < _REST_TOLERANCES[0] else 0
    # Jitter that goes on just the same afterwards is no rest.
    speeds = np.abs(np.diff(path[:, is_continuous], axis=0))
    return (
        rest
        if rest > 1 and (4 * speeds[: rest - 1].mean(0) < speeds[rest - 1 :].mean(0)).any()
        else 0
    )


def _excess(usual: Usual, values: np.ndarray) -> np.ndarray:
    """How far each value lies outside the usual range. Above 1 is an outlier."""
    of_constant = _OUTLIER_OF_A_CONSTANT * np.maximum(1, np.abs(usual.high))
    margin = np.where(usual.span > 0, _OUTLIER_SPANS * usual.span, of_constant)
    return np.nan_to_num(np.maximum(values - usual.high, usual.low - values) / margin)


def _is_same_turn(before: np.ndarray, after: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """An angle that wraps around, or a quaternion that changes sign."""
    size = np.abs(after - before)
    same = np.zeros(len(size), bool)
    for turn in (math.tau, 360):
        same |= np.abs(size - turn) < np.minimum(allowed, turn / 8)
    for columns in _quaternions(np.stack([before, after])):
        same[columns] |= before[columns] @ after[columns] < -0.9
    return same


def _quaternions(values: np.ndarray) -> Iterator[slice]:
    """Runs of four columns that have unit length in every row."""
    for first in range(values.shape[1] - 3):
        if (np.abs(np.square(values[:, first : first + 4]).sum(axis=1) - 1) < 0.01).all():
            yield slice(first, first + 4)


def _leading(flags: Any) -> int:
    return len(flags) if flags.all() else int(flags.argmin())
