"""Which observations are the state, where a config names none."""

import re

from trackway.data.fields.instructions import may_hold_codes
from trackway.data.storage.schema import Field

_LANGUAGE = re.compile(r"lang|instr|text|prompt|sentence|caption|token", re.IGNORECASE)
_DEPTH = re.compile(r"depth", re.IGNORECASE)
_EMBEDDING = re.compile(r"embed", re.IGNORECASE)
# Narrower fields are taken for a robot's own numbers, whatever they are called.
_FEW, _MANY = 16, 512


def unfit_as(name: str, field: Field) -> str | None:
    """What a field is, if its name and its shape both show that it is not the robot's state."""
    if field.size < _FEW:
        return None
    if _DEPTH.search(name) and _is_plane(field):
        return "depth"
    if _LANGUAGE.search(re.sub("context|texture", "", name, flags=re.IGNORECASE)):
        if may_hold_codes(field):
            return "text codes"
        if _EMBEDDING.search(name) or field.size >= _MANY:
            return "a language embedding"
    return None


def is_doubtful(name: str, field: Field) -> bool:
    """Image features or a point cloud may be meant, so these join the state, and with a warning."""
    is_named = _EMBEDDING.search(name) or _DEPTH.search(name)
    is_large = _is_plane(field) and min(field.shape[:2]) >= _FEW
    return field.size >= _MANY or is_large or (bool(is_named) and field.size >= _FEW)


def _is_plane(field: Field) -> bool:
    return len(field.shape) >= 2
