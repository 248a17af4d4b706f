"""Settings are frozen dataclasses, checked wherever they enter as plain data."""

import dataclasses
import difflib
import functools
import typing
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import pydantic

from trackway.errors import TrackwayError

T = TypeVar("T")


class Config:
    """Base of every settings dataclass. Unknown keys and non-finite numbers fail."""

    __pydantic_config__: ClassVar = pydantic.ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


def parse(cls: type[T], values: Any) -> T:
    """Build `cls` from a mapping, a `ConfigDict` or an instance, checking every value."""
    values = plain(values)
    while True:
        try:
            return _adapter(typing.cast(Hashable, cls)).validate_python(values)
        except pydantic.ValidationError as error:
            if not any(_make_list(values, fault) for fault in error.errors()):
                raise TrackwayError(_explain(cls, error)) from None


def as_list(value: Any) -> Any:
    """A command line gives a list as `a,b`, and a list of one as the item alone."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if type(value) in (int, float) else value


def plain(value: Any) -> Any:
    """Return `value` as the dicts, lists and scalars that JSON holds."""
    if callable(value):
        return value
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if hasattr(value, "items"):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "__fspath__"):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value


def describe(value: Any) -> Any:
    """As `plain`, with functions given by name: a saved file never holds code, or imports it."""
    value = plain(value)
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    return (
        f"<function {getattr(value, '__name__', type(value).__name__)}>"
        if callable(value)
        else value
    )


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` on top, at every depth."""
    result = dict(base)
    for key, value in changes.items():
        is_nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if is_nested else value
    return result


def with_later_defaults(saved: Any, config: Any) -> Any:
    """A saved description of `config`, with the defaults of any settings added since."""
    if not isinstance(saved, Mapping):
        return saved
    if isinstance(config, Mapping):
        return {key: with_later_defaults(item, config.get(key)) for key, item in saved.items()}
    filled = dict(saved)
    for field in dataclasses.fields(config) if dataclasses.is_dataclass(config) else ():
        if field.name in saved:
            filled[field.name] = with_later_defaults(saved[field.name], getattr(config, field.name))
        elif field.default_factory is not dataclasses.MISSING:
            filled[field.name] = describe(field.default_factory())
        elif field.default is not dataclasses.MISSING:
            filled[field.name] = describe(field.default)
    return filled


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield (dotted key, old value, new value) wherever two plain trees differ."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield key, old, new


@functools.cache
def _adapter(cls: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(cls)


def _make_list(values: Any, fault: Mapping[str, Any]) -> bool:
    """Apply `as_list` where a fault says that a list belongs. Return whether that changed anything."""
    if fault["type"] != "tuple_type" or not fault["loc"]:
        return False
    *parents, key = fault["loc"]
    for parent in parents:
        values = values.get(parent) if isinstance(values, dict) else None
    if not isinstance(values, dict) or (listed := as_list(values.get(key))) == values.get(key):
        return False
    values[key] = listed
    return True


def _explain(cls: type, error: pydantic.ValidationError) -> str:
    # A misspelt key also makes the right one missing, and a union fails once per member:
    # the unknown key, or else the deepest fault, is the one that helps.
    fault = max(
        error.errors(),
        key=lambda fault: (fault["type"] == "unexpected_keyword_argument", len(fault["loc"])),
    )
    # Union members appear in the location under names such as "dict[str,int]".
    location = [str(part) for part in fault["loc"] if "[" not in str(part)]
    key = ".".join(location)
    if fault["type"] == "unexpected_keyword_argument":
        known = _keys_at(cls, location[:-1])
        close = difflib.get_close_matches(location[-1], known, n=1)
        deeper = [
            f"{k}.{location[-1]}"
            for k in known
            if location[-1] in _keys_at(cls, [*location[:-1], k])
        ]
        close = [".".join([*location[:-1], own]) for own in deeper] or close
        hint = f"Did you mean '{close[0]}'?" if close else f"Known: {', '.join(known) or 'none'}."
        return f"Unknown config key '{key}'. {hint}"
    if fault["type"] == "missing" and isinstance(fault["loc"][-1], int):
        return (
            f"Config key '{key.rpartition('.')[0]}' has too few values. Give them all, as in 1,2."
        )
    if fault["type"] == "missing":
        return f"Config key '{key}' is required. Give it a value."
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}" if key else str(fault["ctx"]["error"])
    return f"Config key '{key}' cannot be {fault['input']!r}. {fault['msg']}."


def _keys_at(annotation: Any, location: Sequence[str]) -> list[str]:
    if dataclasses.is_dataclass(annotation):
        if not location:
            return [field.name for field in dataclasses.fields(annotation)]
        return _keys_at(typing.get_type_hints(annotation).get(location[0]), location[1:])
    members = typing.get_args(annotation)
    if typing.get_origin(annotation) is dict:
        return _keys_at(members[1], location[1:])
    return [key for member in members for key in _keys_at(member, location)]
