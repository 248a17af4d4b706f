"""A feature's column of numbers or text, and the names of its values."""

import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from pipelines.sources import BadSource, Numbers
from pipelines.sources.arrow import to_array
from pipelines.sources.grids import is_picture_by_name_or_size
from pipelines.sources.reader import Column


@dataclass(frozen=True)
class _Deferred:
    """A column whose cost, or whose fault, comes only if it is stored."""

    shape: tuple[int, ...]
    read: Callable[[slice], np.ndarray]
    dtype = np.dtype(object)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.read(rows)


def column(rows: pa.Table, key: str, feature: dict[str, Any], warnings: list[str]) -> Column:
    if key not in rows.column_names:
        return _faulty(rows, key, "meta/info.json declares it, and the rows lack it")
    if feature["dtype"] == "language" or _holds_records(rows[key].type):
        return _Deferred((len(rows),), lambda part: _as_json(rows[key][part]))
    try:
        values = to_array(rows[key], key)
    except BadSource:
        return _faulty(rows, key, "Its rows hold different numbers of values")
    if values.dtype == object:
        if feature["dtype"] == "string" and values.size == len(values):
            return np.array([text or "" for text in values.ravel()], object)
        return values
    shape = values.shape[1:] if feature.get("shape") is None else feature["shape"]
    shape = [shape] if isinstance(shape, int) else list(shape or ())
    if all(shape) and math.prod(shape) * len(values) == values.size:
        values = values.reshape(len(values), *shape)
    else:
        warnings.append(
            f"{key}: meta/info.json gives its shape as {shape}, and its rows have "
            f"{list(values.shape[1:])}. The rows are followed"
        )
    # Before LeRobot had depth cameras, people declared depth as numbers.
    return values if values.ndim < 3 or is_picture_by_name_or_size(key, values) else Numbers(values)


def value_names(feature: dict[str, Any]) -> list[str] | None:
    """From `["a", "b"]`, `{"motors": ["a", "b"]}`, `{"a": 0, "b": 1}` or a list for each axis."""
    names, shape = feature.get("names"), np.atleast_1d(feature.get("shape") or 1).tolist()
    if not names or None in shape:
        return None
    if isinstance(names, dict):
        if all(isinstance(place, int) for place in names.values()):
            return sorted(names, key=names.__getitem__)
        groups = {group: _flat(members) for group, members in names.items()}
        flat = [name for members in groups.values() for name in members]
        if len(set(flat)) == len(flat):
            return flat or None
        return [f"{group}.{name}" for group, members in groups.items() for name in members]
    flat = _flat(names)
    if len(flat) == math.prod(shape):
        return flat
    if isinstance(names, list) and [len(_flat(axis)) for axis in names] == shape:
        return [".".join(parts) for parts in itertools.product(*map(_flat, names))]
    return None if len(flat) == len(shape) else flat  # One for each axis names no values.


def _flat(names: Any) -> list[str]:
    if isinstance(names, dict):
        return _flat(list(names.values()))
    if isinstance(names, list):
        return [name for member in names for name in _flat(member)]
    return [] if names is None else [str(names)]


def _holds_records(kind: pa.DataType) -> bool:
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    return pa.types.is_struct(kind)


def _as_json(cells: pa.ChunkedArray) -> np.ndarray:
    texts = [json.dumps(cell, ensure_ascii=False, default=str) for cell in cells.to_pylist()]
    return np.array(texts, object)


def _faulty(rows: pa.Table, key: str, reason: str) -> _Deferred:
    def refuse(_: slice) -> np.ndarray:
        raise BadSource(f"{reason}. Repair the dataset, or pass --exclude {key}", key)

    return _Deferred((len(rows),), refuse)
