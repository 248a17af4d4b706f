"""Settings are frozen dataclasses, checked wherever they enter as plain data."""

import dataclasses
import difflib
import functools
import types
import typing
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import pydantic

from trackway.errors import TrackwayError

T = TypeVar("T")

# On a user's registered class: the setting that names its kind, which is not among its fields.
KIND_TAG = "_trackway_kind"


class Config:
    """Base of every settings dataclass. Unknown keys and non-finite numbers fail."""

    __pydantic_config__: ClassVar = pydantic.ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


def parse(cls: type[T], values: Any) -> T:
    """Build `cls` from a mapping, a `ConfigDict` or an instance, checking every value."""
    values = to_json_data(values)
    while True:
        try:
            return validator_of(typing.cast(Hashable, cls)).validate_python(values)
        except pydantic.ValidationError as error:
            if not any(_make_list(values, fault) for fault in error.errors()):
                raise TrackwayError(_explain(cls, error)) from None


def as_list(value: Any) -> Any:
    """A command line gives a list as `a,b`, and a list of one as the item alone."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if type(value) in (int, float) else value


def to_json_data(value: Any) -> Any:
    """Return `value` as the dicts, lists and scalars that JSON holds."""
    if callable(value):
        return value
    if dataclasses.is_dataclass(value):
        fields = {f.name: to_json_data(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return fields | vars(type(value)).get(KIND_TAG, {})
    if hasattr(value, "items"):
        return {key: to_json_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_data(item) for item in value]
    if hasattr(value, "__fspath__"):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value


def describe(value: Any) -> Any:
    """As `to_json_data`, with functions given by name: no saved file holds code, or imports it."""
    value = to_json_data(value)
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


def changed_settings(config: Any) -> list[str]:
    """The names of the settings that are not at their class's default."""
    return [
        field.name
        for field in dataclasses.fields(config)
        if getattr(config, field.name) != _default_of(field)
    ]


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
        elif (default := _default_of(field)) is not dataclasses.MISSING:
            filled[field.name] = describe(default)
    return filled


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield (dotted key, old value, new value) wherever two plain trees differ."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield key, old, new


@functools.cache
def validator_of(cls: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(cls)


def type_hints(cls: Any) -> dict[str, Any]:
    """Of a dataclass's fields. They are kept, because a config file's names do not outlive it."""
    return _type_hints(cls)


@functools.cache
def _type_hints(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def alternatives(annotation: Any) -> list[Any]:
    """The types that a setting may have, with unions spread out and constraints left off."""
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        # A registry, or a note of the class that will parse this part later.
        parsers = [note for note in members[1:] if hasattr(note, "config_classes")]
        return parsers[0].config_classes() if parsers else alternatives(members[0])
    if origin in (typing.Union, types.UnionType):
        return [kind for member in members for kind in alternatives(member)]
    return [annotation]


def types_at(annotation: Any, key: str) -> list[Any]:
    """The types that the setting at a dotted key may have. A dict's own keys may hold dots."""
    if not key:
        return alternatives(annotation)
    first, _, rest = key.partition(".")
    kinds = []
    for kind in alternatives(annotation):
        if kind is Any:
            kinds.append(Any)
        elif dataclasses.is_dataclass(kind) and first in type_hints(kind):
            kinds += types_at(type_hints(kind)[first], rest)
        elif typing.get_origin(kind) is dict:
            parts, item = key.split("."), typing.get_args(kind)[1]
            tails = (".".join(parts[cut:]) for cut in range(1, len(parts) + 1))
            kinds += next(filter(None, (types_at(item, tail) for tail in tails)), [])
    return kinds


@dataclasses.dataclass(frozen=True)
class ParsedLaterAs:
    """Marks a dict of settings, in `Annotated[...]`, with the class that they are meant for."""

    config_class: Any

    def config_classes(self) -> list[Any]:
        return [self.config_class]


def _default_of(field: dataclasses.Field) -> Any:
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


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
        # The key may be another kind's setting, and is then no hint for itself.
        known = [name for name in _keys_at(cls, location[:-1]) if name != location[-1]]
        close = difflib.get_close_matches(location[-1], known, n=1)
        deeper = [
            f"{k}.{location[-1]}"
            for k in known
            if location[-1] in _keys_at(cls, [*location[:-1], k])
        ]
        close = [".".join([*location[:-1], path]) for path in deeper] or close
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


def _keys_at(cls: Any, location: Sequence[str]) -> list[str]:
    kinds = filter(dataclasses.is_dataclass, types_at(cls, ".".join(location)))
    return list(dict.fromkeys(key for kind in kinds for key in type_hints(kind)))
