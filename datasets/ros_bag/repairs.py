"""Conventions of ROS that a network could not learn from: the signs of quaternions, and infinite ranges."""

from collections.abc import Mapping, Sequence

import numpy as np

from .layouts import Value

LASER_SCAN = "sensor_msgs/msg/LaserScan"

_UNIT_TOLERANCE = 0.01


def with_companions(
    paths: Sequence[str], values: Mapping[str, Value], kind: str
) -> tuple[str, ...]:
    """`paths`, and the values that their repair needs."""
    quaternions = {values[path].quaternion for path in paths} - {None}
    more = [path for path, value in values.items() if value.quaternion in quaternions]
    return tuple(dict.fromkeys([*paths, *more, *["range_min", "range_max"] * (kind == LASER_SCAN)]))


def repair(columns: dict[str, np.ndarray], values: Mapping[str, Value], kind: str) -> list[str]:
    """Change the columns in place, and return any warnings."""
    quaternions: dict[tuple[str, str | None], list[np.ndarray]] = {}
    for path, column in columns.items():
        if (quaternion := values[path].quaternion) is not None:
            quaternions.setdefault((quaternion, values[path].joint), []).append(column)
    for parts in quaternions.values():
        _make_continuous(parts)
    ranges = [column for path, column in columns.items() if values[path].array == "ranges"]
    if kind != LASER_SCAN or np.isfinite(ranges).all():
        return []
    for column in ranges:
        limit = np.where(np.isneginf(column), columns["range_min"], columns["range_max"])
        np.copyto(column, limit, where=~np.isfinite(column))
    return ["ranges of inf or NaN are stored as `range_max`, and those of -inf as `range_min`"]


def _make_continuous(parts: list[np.ndarray]) -> None:
    """q and -q are one rotation. Other numbers that were packed into a quaternion are left alone."""
    rows = np.column_stack(parts)
    norms = np.linalg.norm(rows, axis=1)
    steps = np.flatnonzero(np.abs(norms - 1) < _UNIT_TOLERANCE)
    if len(steps) < np.count_nonzero(norms):  # A pose that was never set is all zeros.
        return
    signs = np.cumprod(np.where((rows[steps[1:]] * rows[steps[:-1]]).sum(axis=1) < 0, -1, 1))
    for part in parts:
        part[steps[1:]] *= signs
