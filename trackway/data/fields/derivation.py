"""A field that is computed from stored ones: selections and constants, joined and operated on."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from trackway.config import Config
from trackway.data import windows
from trackway.data.config import DatasetConfig, Op, Source
from trackway.data.fields.lookup import find_columns
from trackway.data.fields.operations import OPERATIONS, Bounds
from trackway.data.storage.schema import Field, Schema
from trackway.errors import TrackwayError


class Piece(NamedTuple):
    """Some columns of a command, with as much undone as can be."""

    values: np.ndarray  # [N, D]
    origin: "Derivation | None"  # their selection or constant; None for another quantity


@dataclass(frozen=True)
class Derivation(Config):
    """Columns of a stored field, or a constant, or `parts` side by side; and then `ops`, in order."""

    key: str | None = None
    stored: Field | None = None
    columns: tuple[int, ...] | None = None
    constant: float | None = None
    parts: tuple["Derivation", ...] = ()
    ops: tuple[Op, ...] = ()

    @functools.cached_property
    def name(self) -> str:
        """Such as `invert(clip(action[6]))`. It is the key under which feeds offer the result."""
        if self.key:
            name = self.key + (str(list(self.columns)) if self.columns else "")
        elif self.parts:
            name = f"[{', '.join(part.name for part in self.parts)}]"
        else:
            name = f"constant({self.constant})"
        return functools.reduce(lambda inner, op: f"{op}({inner})", self.ops, name)

    @functools.cached_property
    def width(self) -> int:
        return self._input_width - self.ops.count("euler")

    @functools.cached_property
    def field(self) -> Field:
        """Of the result, which is float32 unless a stored field holds more than that can."""
        exact = (field.dtype for field in self.inputs.values() if field.encoding != "none")
        wide = (f.dtype for f in self.inputs.values() if not f.dtype.startswith("float"))
        return Field((self.width,), windows.delta_dtype(*exact, *wide).name)

    @functools.cached_property
    def inputs(self) -> dict[str, Field]:
        """The stored fields that it reads."""
        return {node.key: node.stored for node in self._nodes() if node.key and node.stored}

    @functools.cached_property
    def looks_along_time(self) -> bool:
        return any(OPERATIONS[op].looks_along_time for node in self._nodes() for op in node.ops)

    def uses(self, op: Op) -> bool:
        return any(op in node.ops for node in self._nodes())

    @property
    def constant_columns(self) -> list[bool]:
        if self.parts and "euler" not in self.ops:
            return [flag for part in self.parts for flag in part.constant_columns]
        return [not self.inputs] * self.width

    def column_names(self, stored_names: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
        """Of the result, from those of stored keys. Empty unless every column has one."""
        if self.key:
            stored = stored_names.get(self.key, ())
            is_named = self.stored and len(stored) == self.stored.size
            names = [stored[c] for c in self.columns or range(len(stored))] if is_named else []
        else:
            names = [name for part in self.parts for name in part.column_names(stored_names)]
        return tuple(names) if len(names) == self.width else ()

    def evaluate(
        self, read: Callable[[str], Any], rows: Any, bounds: Bounds | None = None, xp: Any = np
    ) -> Any:
        """float64 [N, width]. `read` gives a stored key's values [N, D], and `rows` is any array [N]."""
        if self.key:
            values = read(self.key)
            if self.columns:
                values = xp.take(values, xp.asarray(self.columns), axis=-1)
            values = xp.astype(values, xp.float64)
        elif self.parts:
            parts = [part.evaluate(read, rows, bounds, xp) for part in self.parts]
            values = xp.concatenate(parts, axis=-1)
        else:
            values = xp.zeros_like(rows, dtype=xp.float64)[:, None] + np.float64(self.constant)
        for op in self.ops:
            values = OPERATIONS[op].apply(values, bounds, xp)
        return values

    def of_episodes(
        self, read: Callable[[str], Any], bounds: Bounds, last_action: Any, xp: Any = np
    ) -> Any:
        """As `evaluate`, for whole episodes end to end. `last_action` [N] counts rows, as `bounds` do.

        A filler is no command, so operations see the last real action in its place.
        """
        rows = xp.cumsum(xp.ones_like(last_action)) - 1
        acted = xp.minimum(rows, xp.maximum(last_action, bounds.first))

        def read_real(key: str) -> Any:
            is_held = self.looks_along_time and key.startswith("action")
            return xp.take(read(key), acted, axis=0) if is_held else read(key)

        return self.evaluate(read_real, rows, bounds, xp)

    def undo(self, values: np.ndarray) -> list[Piece]:
        """Take results [N, width] back, up to any operation that gave another quantity."""
        for op in reversed(self.ops):
            if (inverse := OPERATIONS[op].undo) is None:
                return [Piece(values, None)]
            values = inverse(values)
        if not self.parts:
            return [Piece(values, self)]
        cuts = np.cumsum([part.width for part in self.parts[:-1]], dtype=int)
        pairs = zip(self.parts, np.split(values, cuts, axis=1), strict=True)
        return [piece for part, columns in pairs for piece in part.undo(columns)]

    def conventions(self) -> Iterator[str]:
        """A sentence for each way in which what `undo` gives is not what was stored."""
        for count in range(len(self.ops), 0, -1):
            operation = OPERATIONS[self.ops[count - 1]]
            if operation.convention:
                so_far = replace(self, ops=self.ops[:count])
                yield f"{so_far.name} {operation.convention}."
            if operation.undo is None:
                return
        for part in self.parts:
            yield from part.conventions()

    @property
    def _input_width(self) -> int:
        if self.stored:
            return len(self.columns) if self.columns else self.stored.size
        return sum(part.width for part in self.parts) or 1

    def _nodes(self) -> Iterator["Derivation"]:
        yield self
        for part in self.parts:
            yield from part._nodes()


def derive(source: Source, group: str, schema: Schema) -> Derivation:
    """What `source` means in a dataset of this schema. `group` is "observation" or "action"."""
    if source.key:
        key, columns = find_columns(source.key, group, schema)
        derivation = Derivation(key, schema.fields[key], columns, ops=source.ops)
    else:
        parts = tuple(derive(part, group, schema) for part in source.join)
        derivation = Derivation(constant=source.constant, parts=parts, ops=source.ops)
    if "euler" in source.ops and (derivation.width, source.ops.count("euler")) != (3, 1):
        raise TrackwayError(
            f"{derivation.name} needs the four columns of one quaternion, as x, y, z, w. "
            "Select them."
        )
    if group == "observation" and derivation.looks_along_time:
        raise TrackwayError(
            f"{derivation.name} depends on later steps, which a robot does not have. "
            "Use it for an action, and not for the state."
        )
    return derivation


def derivations(dataset: DatasetConfig, schema: Schema) -> dict[str, Derivation]:
    """All that a dataset declares, by name."""
    groups = {"observation": dataset.state, "action": dataset.action}
    derived = (
        derive(source, group, schema)
        for group, sources in groups.items()
        for source in sources.values()
        if source.is_derived
    )
    return {derivation.name: derivation for derivation in derived}
