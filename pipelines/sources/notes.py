"""What a file says beside its steps: attributes, scalars and small arrays.

They give an episode its rate, its instruction and the names of its values. The rest are listed as
not stored.
"""

import dataclasses
import fnmatch
import functools
import json
import math
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from pipelines.sources.columns import Mapped, row_count
from pipelines.sources.reader import BadSource, Column, Episode, Frames, Request
from trackway.data.storage.records import refuse_lfs_pointer
from trackway.files import AnyPath, read_json

# Each note by its path in the file, with a function that reads it. Most are never read.
Notes = dict[str, Callable[[], Any]]

_RATES = (
    *("fps", "control_freq", "control_frequency", "control_hz", "frame_rate", "framerate"),
    *("frequency", "freq", "hz", "rate", "sample_rate", "sampling_rate"),
)
_INTERVALS = ("control_dt", "step_dt", "dt")
_INSTRUCTIONS = ("language_instruction", "instruction", "lang", "language", "task_description")
_CLOCKS = ("timestamp", "timestamps", "time", "times", "t")
_SECONDS_IN = {"s": 1.0, "sec": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_OF_JOINTS = ("qpos", "qvel", "effort", "joint_*", "dof_*")
_MOST_VALUES = 4096  # in an array that is read as a note


def unread() -> None:
    """The value of a note that is only listed."""


def from_values(values: Mapping[str, Any], prefix: str = "") -> Notes:
    """Notes from a mapping, such as an HDF5 node's attributes."""
    return {f"{prefix}{name}": functools.partial(values.get, name) for name in values}


def from_array(array: Column, most_values: float = _MOST_VALUES) -> Callable[[], Any]:
    """The note for an array that has no row for each step."""

    def read() -> Any:
        try:
            return array[:]
        except BadSource:  # Such as a pickle, which stays listed as not stored.
            return None

    return read if math.prod(array.shape) <= most_values else unread


def read_settings(path: AnyPath) -> dict[str, Any]:
    """A JSON file beside the data."""
    if path.exists():
        refuse_lfs_pointer(path)
    return read_json(path)


def is_named(patterns: Iterable[str], *names: str) -> bool:
    """Whether a setting, such as `exclude`, matches a field by any of its names."""
    return any(
        pattern == name or fnmatch.fnmatchcase(name.lower(), pattern.lower())
        for pattern in patterns
        for name in names
    )


def is_requested(request: Request, name: str) -> bool:
    return is_named((*request.observation, *request.action, *request.keep, *request.exclude), name)


def stated_rate(values: Mapping[str, Any]) -> float | None:
    """The rate that a mapping of settings gives, if any."""
    return _take_rate(from_values(values))


def annotate(
    episode: Episode,
    notes: Notes,
    request: Request,
    of_joints: tuple[str, ...] = (),
    time_unit: str | None = None,
) -> Episode:
    """Add what the notes and the episode's own clock say, and list the other notes as not stored.

    Args:
        episode: With a flat mapping as its observation. What it states already is left alone.
        notes: Where two have one base name, the earlier counts.
        request: A note that `keep` names exactly is repeated for each step, and so stored.
        of_joints: Further fields that `joint_names` describes.
        time_unit: Of the clock, if the user states it.
    """
    notes, observation, extra = dict(notes), dict(episode.observation), dict(episode.extra)
    actions = episode.action if isinstance(episode.action, Mapping) else {"action": episode.action}
    actions = {name: column for name, column in actions.items() if column is not None}
    for fields in (observation, extra):
        for name in [name for name in fields if "names" in name and _is_text(fields[name])]:
            notes[episode.source_names.get(name, name)] = from_array(fields.pop(name))
    if actions:
        taken = row_count(next(iter(actions.values())))
    else:
        taken = row_count(next(iter(observation.values()), ())) - episode.has_final_observation
    for name in [name for name in extra if row_count(extra[name]) not in (taken, taken + 1)]:
        if not is_requested(request, name):  # Otherwise its length is refused by name.
            notes[name] = from_array(extra.pop(name))

    fields = extra | observation | actions
    timestamps, warnings = None, list(episode.warnings)
    for name, column in sorted((extra | observation).items(), key=lambda item: "/" in item[0]):
        path = episode.source_names.get(name, name)
        if is_named(request.exclude, name, path):
            continue
        if timestamps := _seconds(path, column, time_unit):
            if not is_requested(request, name):
                extra.pop(name, None)
            if name in observation and "/" not in path and not request.observation:
                warnings.append(
                    f"The observation takes in the clock `{path}`, which then joins the state. "
                    "To leave it out, name the other fields with --observation"
                )
            break
    if time_unit and timestamps is None:
        raise BadSource(f"`options.time_unit` finds no array named {', '.join(_CLOCKS)}. Drop it")
    names, spent = dict(episode.names), set()
    for name in fields.keys() - names.keys() if any(map(_may_name, notes)) else ():
        source_name = episode.source_names.get(name, name)
        if labels := _names(notes, source_name, fields[name], (*_OF_JOINTS, *of_joints)):
            names[name] = labels[1]
            spent.add(labels[0])
    for name in notes.keys() & set(request.keep) - fields.keys():
        if (value := _plain(notes[name]())) is not None:
            extra[name] = np.broadcast_to(value, (taken, *np.shape(value)))
            spent.add(name)

    fps = episode.fps or _take_rate(notes) or _constant_rate(extra | observation)
    instruction = episode.language_instruction
    if instruction is None:
        instruction = _take_instruction(notes, extra, request)
    return dataclasses.replace(
        episode,
        observation=observation,
        extra=extra,
        fps=fps,
        timestamps=timestamps,
        names=names,
        language_instruction=instruction,
        warnings=warnings,
        not_stored=[*episode.not_stored, *(name for name in notes if name not in spent)],
    )


def _is_text(column: Column) -> bool:
    return not isinstance(column, Frames) and len(column.shape) == 1 and column.dtype.kind in "OSUT"


def _is_one_number(column: Column) -> bool:
    is_array = not isinstance(column, Frames)
    return is_array and column.shape[1:] in ((), (1,)) and column.dtype.kind in "iuf"


def _plain(value: Any) -> Any:
    """A number, a text, or an array of numbers. None for anything else."""
    try:
        array = np.asarray(value)
    except ValueError:  # A ragged list in JSON.
        return None
    if array.size == 1 and isinstance(item := array.item(), bytes | str | int | float):
        return item.decode(errors="replace") if isinstance(item, bytes) else item
    return array if array.size and array.dtype.kind in "biuf" else None


def _called(notes: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Paths with these base names. A camera's own rate, deep in the file, is not the file's."""
    paths = [
        path
        for path in notes
        if posixpath.dirname(path) in ("", "data", "meta", "metadata")
        or posixpath.dirname(path).endswith(".json")
    ]
    return [path for name in names for path in paths if posixpath.basename(path).lower() == name]


def _positive(value: Any) -> float | None:
    value = _plain(value)
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d*)?\s*", value):
        value = float(value)
    return float(value) if type(value) in (int, float) and 0 < value < math.inf else None


def _take_rate(notes: Notes) -> float | None:
    for path in _called(notes, (*_RATES, *_INTERVALS)):
        if value := _positive(notes[path]()):
            name = posixpath.basename(path).lower()
            if name == "dt" and _called(notes, ("frame_skip", "action_repeat", "n_substeps")):
                return None  # It may count them or not.
            del notes[path]
            # With a decimation, `dt` is the step of the physics.
            for other in _called(notes, ["decimation"] * (name == "dt"))[:1]:
                value *= _positive(notes.pop(other)()) or 1
            return float(f"{1 / value if name in _INTERVALS else value:.6g}")
    return None


def _constant_rate(fields: Mapping[str, Column]) -> float | None:
    """Some loggers repeat `dt` or `fps` in every row."""
    for name in _called(fields, ("fps", *_INTERVALS)):
        if _is_one_number(fields[name]) and fields[name].shape[0]:
            return stated_rate({name: np.median(fields[name][:_MOST_VALUES])})
    return None


def _take_instruction(notes: Notes, extra: dict[str, Column], request: Request) -> Any:
    for path in _called(notes, _INSTRUCTIONS):
        if isinstance(text := _plain(notes[path]()), str):
            del notes[path]
            return text
    for name in _called(extra, _INSTRUCTIONS):
        is_free = _is_text(extra[name]) and not is_requested(request, name)
        if is_free and (texts := _texts(from_array(extra[name], math.inf)())):
            del extra[name]
            return texts
    return None


def _texts(value: Any) -> list[str] | None:
    items = list(value) if isinstance(value, list | tuple) else np.ravel(value).tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        return None
    return [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]


def _may_name(path: str) -> bool:
    return "names" in path or path.endswith(("/columns", "/labels"))


def _names(
    notes: Notes, path: str, column: Column, of_joints: tuple[str, ...]
) -> tuple[str, list[str]] | None:
    """The note that names each of an array's values, and those names."""
    if isinstance(column, Frames) or len(column.shape) > 2:
        return None
    folder, base = posixpath.split(path)
    spellings = [f"{base}_names", f"{base.removesuffix('s')}_names", f"names_{base}"]
    spellings += ["joint_names", "dof_names"] * is_named(of_joints, base)
    beside = [f"{path}/{name}" for name in ("names", "columns", "labels", "joint_names")]
    beside += [f"{folder}/{name}" for name in spellings]
    for key in [*filter(notes.__contains__, beside), *_called(notes, spellings)]:
        names = _texts(notes[key]()) or []
        if len(names) == 1:  # Attributes often hold a list as one text.
            try:
                names = _texts(json.loads(names[0])) or names
            except ValueError:
                names = [name.strip() for name in names[0].split(",")]
        if len(names) == math.prod(column.shape[1:]):
            return key, names
    return None


def is_clock(path: str) -> bool:
    """Whether an array is named as one, such as `time` or `t_ms`."""
    name, _, unit = posixpath.basename(path).lower().partition("_")
    return name in _CLOCKS and unit in ("", *_SECONDS_IN)


def _seconds(path: str, column: Column, stated: str | None) -> Mapped | None:
    """A clock in seconds, if the array is one and its unit can be told."""
    name, _, unit = posixpath.basename(path).lower().partition("_")
    if not (is_clock(path) and _is_one_number(column)):
        return None
    if path.startswith("obs") and not name.startswith("timestamp"):
        return None  # An environment's `time` is often the share of the episode that has passed.
    if not (scale := _SECONDS_IN.get(stated or unit)):
        first = np.ravel(column[:_MOST_VALUES]).astype(np.float64)
        first = first[np.isfinite(first)]
        if not len(first):
            return None
        # A Unix time shows its unit. Otherwise whole steps or milliseconds must not pass for seconds.
        scale = next((s for s in _SECONDS_IN.values() if 1e9 <= first[0] * s < 4e9), None)
        is_fine = len(first) == 1 or 0 < np.median(np.diff(first)) < 1
        if not scale and not (column.dtype.kind == "f" and is_fine):
            return None
    return Mapped(column, lambda values: values.astype(np.float64) * (scale or 1), np.float64)
