"""Where one dataset's fields lie in a vector that spans its whole state or action."""

from typing import NamedTuple

from trackway.data.fields.codec import action_key, state_key
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.fields.structure import BatchSpec


class Part(NamedTuple):
    name: str
    key: str  # of its statistics
    spec: FieldSpec
    columns: slice


def joined_parts(structure: BatchSpec, dataset: str, group: str, padded: bool) -> list[Part]:
    """The "state" or "action" fields in a batch's order: end to end, or `padded` as in a batch."""
    specs = getattr(structure.layouts[dataset], group)
    key_of = state_key if group == "state" else action_key
    parts, start = [], 0
    for name, width in getattr(structure, group).items():
        if spec := specs.get(name):
            parts.append(Part(name, key_of(name), spec, slice(start, start + spec.width)))
        start += width if padded else spec.width if spec else 0
    return parts


def declared_constant(spec: FieldSpec) -> list[bool]:
    """For each column of a field, whether the config itself makes it constant."""
    if not spec.derivation or spec.origin or spec.heading:
        return [False] * spec.width
    flags = spec.derivation.constant_columns
    return [all(flags)] * spec.width if spec.encoding else flags
