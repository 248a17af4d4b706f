"""Finds the stored field, and the columns of it, that a config names."""

import re

from trackway.data.storage.schema import OBSERVATION, Schema
from trackway.errors import TrackwayError


def find_key(name: str, group: str, schema: Schema) -> str | None:
    keys = (f"{group}/{name}", name, OBSERVATION + name)
    return next((key for key in keys if key in schema.steps or key in schema.episode), None)


def find_columns(text: str, group: str, schema: Schema) -> tuple[str, tuple[int, ...] | None]:
    """The key and any columns of a numeric field, from text such as "state[0:3,7]"."""
    match = re.fullmatch(r"(.*?)\[([-\d:, ]+)\]", text)
    if find_key(text, group, schema):  # The brackets are part of a stored field's name.
        match = None
    name, fields = match[1] if match else text, schema.fields
    key = find_key(name, group, schema)
    if key is None or not fields[key].is_numeric:
        known = ", ".join(sorted(key for key, field in fields.items() if field.is_numeric))
        raise TrackwayError(f"it has no fixed-size numeric field '{name}'. It has: {known}.")
    return key, _columns(match[2], fields[key].size, text) if match else None


def _columns(text: str, size: int, source: str) -> tuple[int, ...]:
    columns: list[int] = []
    for part in text.split(","):
        try:
            bounds = [int(bound) if bound.strip() else None for bound in part.split(":")]
            if any(abs(bound or 0) > size for bound in bounds):
                raise IndexError
            selected = range(size)[slice(*bounds)] if ":" in part else [range(size)[int(part)]]
        except (IndexError, TypeError, ValueError):
            selected = []
        if not selected:
            raise TrackwayError(
                f"'{source}' selects '{part}' of {size} columns. Correct the range."
            )
        columns += selected
    return tuple(columns)
