"""What the text of a `--config.KEY=VALUE` flag means."""

import ast
import re
import typing
import warnings
from collections.abc import Sequence
from typing import Any

from trackway.config import alternatives

_WORDS = {"true": True, "false": False, "null": None}
_WHOLE_NUMBERS = re.compile(r"[\d,\[\]() ]+")


def read_literal(text: str) -> Any:
    """A Python or JSON literal, or else the text itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as of a backslash in a path.
            return ast.literal_eval(text)
    except (SyntaxError, TypeError, ValueError):
        return text


def read_setting(text: str, kinds: Sequence[Any]) -> Any:
    """The value of a setting that has one of the types `kinds`."""
    value, scalars = read_literal(text), _scalars(kinds)
    if value is None and type(None) in kinds:
        return None
    if Any in scalars or (scalars & {bool, float, int} and str not in scalars):
        return value
    if int in scalars and _WHOLE_NUMBERS.fullmatch(text):  # ids, where a path may stand too
        return value
    is_structured = any(kind not in (str, type(None)) for kind in kinds)
    if is_structured and isinstance(value, dict):
        return value
    if is_structured and isinstance(value, list | tuple) and text.lstrip()[0] in "[('\"":
        items = typing.cast(ast.List, ast.parse(text.strip(), mode="eval").body).elts
        return [
            item if isinstance(item, str) else ast.get_source_segment(text.strip(), node)
            for item, node in zip(value, items, strict=True)
        ]
    # One pair of quotes goes, so `'null'` is the word.
    return value if isinstance(value, str) else text


def _scalars(kinds: Sequence[Any]) -> set[Any]:
    """The types of a setting's value, or of its items."""
    scalars: set[Any] = set()
    for kind in kinds:
        origin, members = typing.get_origin(kind), typing.get_args(kind)
        if origin is typing.Literal:
            scalars |= set(map(type, members))
        elif origin is not dict and members:
            items = (member for member in members if member is not ... and type(member) is not list)
            scalars |= _scalars([kind for item in items for kind in alternatives(item)])
        elif kind in (list, tuple, dict, object):  # Their items may be anything.
            scalars.add(Any)
        else:
            scalars.add(origin or kind)
    return scalars
