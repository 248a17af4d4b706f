"""The operations that a field may declare, on columns [N, D] of NumPy or TensorFlow arrays.

Those that look along time take whole episodes laid end to end, with `first` and `last` [N]: the
rows at which each row's episode begins and ends. None looks past them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from trackway.data.fields import rotations

_COMMAND, _OPEN, _CLOSED = 0.1, 0.95, 0.05  # Octo's thresholds


class Bounds(NamedTuple):
    first: Any
    last: Any


class Operation(NamedTuple):
    apply: Callable[[Any, Any, Any], Any]  # (columns, bounds, xp)
    # Gives values of the input's kind. None where the output is another quantity altogether.
    undo: Callable[[np.ndarray], np.ndarray] | None
    convention: str = ""  # what `undo` cannot restore, in words that follow the column's name
    looks_along_time: bool = False


def _clip(values: Any, _: None, xp: Any) -> Any:
    return xp.minimum(xp.maximum(values, 0), 1)


def _invert(values: Any, *_: Any) -> Any:
    return 1 - values


def _euler(values: Any, _: None, xp: Any) -> Any:
    return rotations.convert(values, "quaternion", "euler", xp)


def _reached(values: Any, bounds: Bounds, xp: Any) -> Any:
    following = xp.minimum(xp.cumsum(xp.ones_like(bounds.last)), bounds.last)
    return xp.take(values, following, axis=0) - values


def _latch(commands: Any, bounds: Bounds, xp: Any) -> Any:
    before, after = _nearest(xp.abs(commands) > _COMMAND, xp)
    has_before, has_after = before >= bounds.first, after <= bounds.last
    was_opened = xp.take(commands, xp.maximum(before, 0), axis=0) < 0
    will_be_closed = xp.take(commands, xp.minimum(after, bounds.last), axis=0) > 0
    return xp.astype(xp.where(has_before, was_opened, will_be_closed | ~has_after), xp.float32)


def _binarize(values: Any, bounds: Bounds, xp: Any) -> Any:
    _, after = _nearest((values > _OPEN) | (values < _CLOSED), xp)
    outcome = xp.take(values, xp.minimum(after, bounds.last), axis=0)
    return xp.where(after <= bounds.last, xp.astype(outcome > _OPEN, xp.float32), outcome)


def _nearest(flags: Any, xp: Any) -> tuple[Any, Any]:
    """The nearest flagged row at or before each row, and at or after it. Far off if there is none."""
    far, ones = xp.asarray([1 << 62]), xp.astype(flags, xp.int64)
    rows, counts = xp.concatenate([-far, xp.flatnonzero(flags), far], axis=0), xp.cumsum(ones)
    return xp.take(rows, counts, axis=0), xp.take(rows, counts - ones + 1, axis=0)


def _each_gripper(rule: Callable[[Any, Bounds, Any], Any]) -> Callable[[Any, Bounds, Any], Any]:
    def apply(values: Any, bounds: Bounds, xp: Any) -> Any:
        # Widened to float64, a stored 0.1 would lie above the threshold.
        narrow = xp.astype(values, xp.float32)
        columns = [rule(narrow[:, column], bounds, xp) for column in range(values.shape[1])]
        # A comparison would hide a NaN from the check of the statistics.
        return xp.astype(xp.stack(columns, axis=1), values.dtype) + 0 * values

    return apply


OPERATIONS = {
    "clip": Operation(
        _clip,
        lambda values: values,
        "stays from 0 to 1, where 0 stands for any stored value below and 1 for any above",
    ),
    "invert": Operation(_invert, _invert),
    "euler": Operation(_euler, lambda angles: rotations.convert(angles, "euler", "quaternion", np)),
    "latch": Operation(
        _each_gripper(_latch),
        None,
        "is the gripper's state, 1 for open and 0 for closed, and not a command to change it",
        looks_along_time=True,
    ),
    "binarize": Operation(
        _each_gripper(_binarize),
        lambda values: values,
        "is 0 or 1: the end that the gripper is moving to, with no values in transit",
        looks_along_time=True,
    ),
    "reached": Operation(
        _reached,
        None,
        "is the change that should follow in one step, and not a stored command",
        looks_along_time=True,
    ),
}
