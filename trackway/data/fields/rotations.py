"""Rotation arithmetic for any array namespace `xp`, by way of (x, y, z, w) quaternions.

Euler angles are roll, pitch and yaw about the fixed x, y and z axes. `rot6d` is the first two rows
of the rotation matrix. A quaternion travels as a tuple of four arrays.
"""

import math
from typing import Any

WIDTHS = {"euler": 3, "quaternion": 4, "quaternion_wxyz": 4, "axis_angle": 3, "rot6d": 6}

Quaternion = tuple[Any, Any, Any, Any]
_TINY = 1e-12


def wrap(angle: Any, xp: Any) -> Any:
    """The same angle in [-pi, pi]."""
    return xp.arctan2(xp.sin(angle), xp.cos(angle))


def multiply(first: Quaternion, second: Quaternion) -> Quaternion:
    (x1, y1, z1, w1), (x2, y2, z2, w2) = first, second
    return (
        w1 * x2 + x1 * w2 + y1 * z2 - z1 * y2,
        w1 * y2 - x1 * z2 + y1 * w2 + z1 * x2,
        w1 * z2 + x1 * y2 - y1 * x2 + z1 * w2,
        w1 * w2 - x1 * x2 - y1 * y2 - z1 * z2,
    )


def inverse(quaternion: Quaternion) -> Quaternion:
    x, y, z, w = quaternion
    return -x, -y, -z, w


def to_quaternion(values: Any, kind: str, xp: Any) -> Quaternion:
    """Values off the manifold, as a network gives them, are projected onto it."""
    parts = [values[..., index] for index in range(WIDTHS[kind])]
    if kind == "euler":
        zero = xp.zeros_like(parts[0])
        (sx, cx), (sy, cy), (sz, cz) = ((xp.sin(part / 2), xp.cos(part / 2)) for part in parts)
        yaw_pitch = multiply((zero, zero, sz, cz), (zero, sy, zero, cy))
        return multiply(yaw_pitch, (sx, zero, zero, cx))
    if kind == "axis_angle":
        angle = _norm(parts, xp)
        x, y, z = (part * xp.sin(angle / 2) / angle for part in parts)
        return x, y, z, xp.cos(angle / 2)
    if kind == "rot6d":
        parts = _from_rows(parts[:3], parts[3:], xp)
    elif kind == "quaternion_wxyz":
        parts = [*parts[1:], parts[0]]
    x, y, z, w = _unit(parts, xp)
    return x, y, z, w


def from_quaternion(quaternion: Quaternion, kind: str, xp: Any) -> Any:
    """q and -q give the same result."""
    x, y, z, w = (xp.where(quaternion[3] < 0, -part, part) for part in quaternion)
    if kind == "euler":
        # Half-sum and half-difference of yaw and roll: this form holds at gimbal lock too.
        total, difference = xp.arctan2(z + x, w - y), xp.arctan2(z - x, w + y)
        pitch = 2 * xp.arctan2(_norm([w + y, z - x], xp), _norm([w - y, z + x], xp)) - math.pi / 2
        parts = [wrap(total - difference, xp), pitch, wrap(total + difference, xp)]
    elif kind == "axis_angle":
        sine = _norm([x, y, z], xp)
        parts = [part * 2 * xp.arctan2(sine, w) / sine for part in (x, y, z)]
    elif kind == "rot6d":
        parts = [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)]
        parts += [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)]
    else:
        parts = [w, x, y, z] if kind == "quaternion_wxyz" else [x, y, z, w]
    return xp.stack(parts, axis=-1)


def convert(values: Any, kind: str, target_kind: str, xp: Any) -> Any:
    return from_quaternion(to_quaternion(values, kind, xp), target_kind, xp)


def _norm(parts: list[Any], xp: Any) -> Any:
    return xp.sqrt(sum(part * part for part in parts)) + _TINY


def _unit(parts: list[Any], xp: Any) -> list[Any]:
    norm = _norm(parts, xp)
    return [part / norm for part in parts]


def _from_rows(first: list[Any], second: list[Any], xp: Any) -> list[Any]:
    a = _unit(first, xp)
    overlap = sum(p * q for p, q in zip(a, second, strict=True))
    b = _unit([q - overlap * p for p, q in zip(a, second, strict=True)], xp)
    c = [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]]
    # Each candidate is the quaternion times one of its own parts. The largest part is the safest.
    candidates = [
        [1 + a[0] - b[1] - c[2], a[1] + b[0], a[2] + c[0], c[1] - b[2]],
        [a[1] + b[0], 1 - a[0] + b[1] - c[2], b[2] + c[1], a[2] - c[0]],
        [a[2] + c[0], b[2] + c[1], 1 - a[0] - b[1] + c[2], b[0] - a[1]],
        [c[1] - b[2], a[2] - c[0], b[0] - a[1], 1 + a[0] + b[1] + c[2]],
    ]
    best, largest = candidates[0], candidates[0][0]
    for index in (1, 2, 3):
        better = candidates[index][index] > largest
        best = [
            xp.where(better, new, old) for new, old in zip(candidates[index], best, strict=True)
        ]
        largest = xp.where(better, candidates[index][index], largest)
    return best
