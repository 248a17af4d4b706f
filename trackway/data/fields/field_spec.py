"""One declared field as one dataset stores it, with its invertible transforms.

stored --(derivation)--> --select--> plain --(origin, heading)--> --encode--> what is normalised

"Plain" values are in radians, with grippers running from 0 (open) to 1 (closed).
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trackway.config import Config, changed_settings
from trackway.data.config import Encoding, Kind, Mode
from trackway.data.fields import rotations
from trackway.data.fields.derivation import Derivation
from trackway.data.storage.schema import Field

Names = tuple[str, ...]

_LEAVE_VALUES_ALONE = {
    *("key", "stored", "columns", "kind", "mode", "delta_mode", "names", "increment")
}


@dataclass(frozen=True)
class FieldSpec(Config):
    key: str
    stored: Field
    columns: tuple[int, ...] | None = None
    kind: Kind = "vector"
    degrees: bool = False
    gripper: tuple[float, float] | None = None
    encoding: Encoding | None = None
    mode: Mode = "gaussian"
    delta_mode: Mode = "gaussian"
    # The state fields that `relative_to` and a declared `heading` name.
    origin: "FieldSpec | None" = None
    heading: "FieldSpec | None" = None
    derivation: Derivation | None = None  # `key` and `stored` then describe its result
    increment: bool = False  # Over several stored steps it is composed, and not sampled.
    names: Names = ()  # of its columns, in the dataset's own order
    order: tuple[int, ...] | None = None  # how `select` rearranges those, to match other datasets

    @property
    def batch_names(self) -> Names:
        """The names of its plain values. A rotation's `kind` already says what its columns are."""
        if self.is_rotation:
            return ()
        return tuple(self.names[column] for column in self.order) if self.order else self.names

    @property
    def inputs(self) -> dict[str, Field]:
        """The stored fields that it comes from."""
        return self.derivation.inputs if self.derivation else {self.key: self.stored}

    @property
    def is_rotation(self) -> bool:
        return self.kind in rotations.WIDTHS

    @property
    def is_untransformed(self) -> bool:
        """Whether the stored columns are normalised as they are. A new setting makes this false."""
        return set(changed_settings(self)) <= _LEAVE_VALUES_ALONE

    @property
    def stored_width(self) -> int:
        return self.stored.size if self.columns is None else len(self.columns)

    @property
    def width(self) -> int:
        if self.encoding == "sincos":
            return 2 * self.stored_width
        return rotations.WIDTHS[self.encoding] if self.encoding else self.stored_width

    @property
    def delta_width(self) -> int:
        return 3 if self.is_rotation else self.stored_width

    def select(self, stored: Any, xp: Any = np) -> Any:
        """Stored floats [..., stored.size] to plain values."""
        values = (
            stored if self.columns is None else xp.take(stored, xp.asarray(self.columns), axis=-1)
        )
        if self.order:
            values = xp.take(values, xp.asarray(self.order), axis=-1)
        if self.gripper:
            return (values - self.gripper[0]) / (self.gripper[1] - self.gripper[0])
        return values * (math.pi / 180) if self.degrees else values

    def unselect(self, plain: np.ndarray) -> np.ndarray:
        """Plain values back to the stored units and the stored order of this field's columns."""
        return self.in_stored_units(plain[..., np.argsort(self.order)] if self.order else plain)

    def in_stored_units(self, plain: np.ndarray) -> np.ndarray:
        if self.gripper:
            return plain * (self.gripper[1] - self.gripper[0]) + self.gripper[0]
        return np.degrees(plain) if self.degrees else plain

    def encode(self, plain: Any, xp: Any = np) -> Any:
        if self.encoding == "sincos":
            return xp.concatenate([xp.sin(plain), xp.cos(plain)], axis=-1)
        return rotations.convert(plain, self.kind, self.encoding, xp) if self.encoding else plain

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        if self.encoding == "sincos":
            return np.arctan2(*np.split(encoded, 2, axis=-1))
        if self.is_rotation and (self.encoding or self.kind.startswith("quaternion")):
            return rotations.convert(encoded, self.encoding or self.kind, self.kind, np)
        return encoded

    def subtract(self, plain: Any, base: Any, base_kind: str, xp: Any = np, kind: str = "") -> Any:
        """The shortest way from `base` to `plain`. A rotation comes as `kind`, or as its own."""
        if not self.is_rotation:
            return rotations.wrap(plain - base, xp) if self.kind == "angle" else plain - base
        undo = rotations.inverse(rotations.to_quaternion(base, base_kind, xp))
        turn = rotations.multiply(rotations.to_quaternion(plain, self.kind, xp), undo)
        return rotations.from_quaternion(turn, kind or self.kind, xp)

    def add(self, relative: np.ndarray, base: np.ndarray, base_kind: str) -> np.ndarray:
        """The inverse of `subtract`."""
        if not self.is_rotation:
            return relative + base
        turn = rotations.to_quaternion(relative, self.kind, np)
        total = rotations.multiply(turn, rotations.to_quaternion(base, base_kind, np))
        return rotations.from_quaternion(total, self.kind, np)

    def delta(self, future: Any, present: Any, xp: Any = np) -> Any:
        """Rotations give an axis-angle vector, which is zero when nothing turns."""
        return self.subtract(future, present, self.kind, xp, "axis_angle")

    def advance(self, present: np.ndarray, delta: np.ndarray) -> np.ndarray:
        """The inverse of `delta`."""
        if self.is_rotation:
            delta = rotations.convert(delta, "axis_angle", self.kind, np)
        return self.add(delta, present, self.kind)

    def compose(self, increments: Sequence[Any], shares: Sequence[Any], xp: Any = np) -> Any:
        """The plain increment that does a share of each of these in turn, about fixed axes."""
        pairs = zip(increments, shares, strict=True)
        # What was `reached` is a difference of the numbers, even where those describe a rotation.
        if not self.is_rotation or (self.derivation and self.derivation.uses("reached")):
            return sum(increment * share for increment, share in pairs)
        vectors = (rotations.convert(i, self.kind, "axis_angle", xp) * share for i, share in pairs)
        turns = [rotations.to_quaternion(vector, "axis_angle", xp) for vector in vectors]
        total = functools.reduce(rotations.multiply, reversed(turns))
        return rotations.from_quaternion(total, self.kind, xp)

    def average(self, plain: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted mean over the first axis, which takes angles the short way round."""
        if len(plain) == 1:
            return plain[0]
        deltas = self.delta(plain, np.broadcast_to(plain[-1], plain.shape))
        return self.advance(plain[-1], np.tensordot(weights, deltas, 1))
