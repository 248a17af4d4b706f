"""Puts a model's declared action fields back where the dataset stored them."""

from collections.abc import Mapping

import numpy as np

from trackway.data.fields.derivation import Derivation, Piece
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.storage.schema import Field

Action = np.ndarray | dict[str, np.ndarray]


def as_stored(specs: Mapping[str, FieldSpec], commands: Mapping[str, np.ndarray]) -> Action:
    """Undo the operations of declared fields [N, D].

    The result is the stored action if they cover its every column, and else has the declared names.
    """
    pieces = {name: _derivation(spec).undo(commands[name]) for name, spec in specs.items()}
    if (stored := _placed([piece for some in pieces.values() for piece in some])) is None:
        return {name: np.hstack([p.values for p in some]) for name, some in pieces.items()}
    if len(stored) == 1 and not next(iter(stored)).startswith("action/"):
        return stored.popitem()[1]
    return {key.removeprefix("action/"): action for key, action in stored.items()}


def conventions(specs: Mapping[str, FieldSpec]) -> dict[str, str]:
    """For each field that cannot be undone exactly, what its commands mean."""
    said = {name: " ".join(_derivation(spec).conventions()) for name, spec in specs.items()}
    return {name: text for name, text in said.items() if text}


def whole_range(dtype: np.dtype) -> tuple[int, int]:
    """The least and the greatest value of an integer or a flag."""
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _derivation(spec: FieldSpec) -> Derivation:
    return spec.derivation or Derivation(spec.key, spec.stored, spec.columns)


def _placed(pieces: list[Piece]) -> dict[str, np.ndarray] | None:
    fields: dict[str, Field] = {}
    vectors: dict[str, np.ndarray] = {}
    covered: dict[str, np.ndarray] = {}
    for values, origin in pieces:
        if origin is None:
            return None
        if origin.key and origin.stored:  # A constant has no place.
            key, size = origin.key, origin.stored.size
            fields[key], columns = origin.stored, list(origin.columns or range(size))
            vectors.setdefault(key, np.zeros((len(values), size)))[:, columns] = values
            covered.setdefault(key, np.zeros(size, bool))[columns] = True
    if not fields or not all(flags.all() for flags in covered.values()):
        return None
    return {key: _in_stored_type(vectors[key], field) for key, field in fields.items()}


def _in_stored_type(values: np.ndarray, field: Field) -> np.ndarray:
    dtype = np.dtype(field.dtype)
    if dtype.kind != "f":
        values = np.clip(np.rint(values), *whole_range(dtype))
    return values.astype(dtype).reshape(len(values), *field.shape)
