"""Chooses and names an episode's fields, and checks that their lengths agree. Reads no values."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipelines.conversion.columns import DERIVED_KEYS
from pipelines.conversion.settings import LANGUAGE, Settings
from pipelines.sources.columns import row_count
from pipelines.sources.reader import BadSource, Column, Episode, Frames
from trackway.data.storage.schema import TIMESTAMP
from trackway.trees import flatten

_OWN_KEYS = {"observation", "action", "reward", "discount", "is_first", "is_last", "is_terminal"}
_OWN_KEYS |= {*DERIVED_KEYS, LANGUAGE}


class SettingMismatch(BadSource):
    """The settings ask for something that this episode does not have."""


class Chosen(NamedTuple):
    source_name: str
    column: Column
    names: Sequence[str] | None = None  # of its values


class Selection(NamedTuple):
    stored: dict[str, Chosen]  # observations and kept fields, by their key in the dataset
    actions: list[Chosen]
    steps: int  # counting a filler
    has_filler: bool
    unused: list[str]
    idle_exclusions: set[str]  # patterns that match nothing here


def as_column(values: Any) -> Column:
    return values if isinstance(values, Frames) or hasattr(values, "shape") else np.asarray(values)


def select(episode: Episode, settings: Settings, keeps_extra: bool) -> Selection:
    observed, acted = _named(episode.observation, "state"), _named(episode.action, "action")
    extra = _named(episode.extra, "extra")
    # A name may be both an observation and an action; each setting then finds its own.
    groups = [
        {
            name: Chosen(episode.source_names.get(name, name), c, episode.names.get(name))
            for name, c in group.items()
        }
        for group in (observed, acted, extra)
    ]
    as_observation, as_action = groups[2] | groups[1] | groups[0], groups[2] | groups[0] | groups[1]
    # A field that only some episodes have is just what gets excluded, so no match is no fault.
    exclusions = {pattern: _matches(pattern, as_observation) for pattern in settings.exclude}
    excluded = {name for names in exclusions.values() for name in names}
    idle = {pattern for pattern, names in exclusions.items() if not names}
    idle -= {LANGUAGE, *episode.not_stored}
    idle -= set() if episode.timestamps is None else {TIMESTAMP}

    action_names = _match(settings.action, as_action, "action") if settings.action else list(acted)
    action_names = [name for name in action_names if name not in excluded]
    only_actions = set(action_names) - acted.keys()
    observation_names = [name for name in observed if name not in only_actions]
    if settings.observation:
        observation_names = _match(settings.observation, as_observation, "observation")
    observation_names = [name for name in observation_names if name not in excluded]
    kept = list(extra) if keeps_extra else _match(settings.request.keep, as_observation, "keep")
    in_use = {*observation_names, *action_names}
    kept = [name for name in kept if name not in excluded and name not in in_use]
    in_use.update(kept)
    if not observation_names:
        raise SettingMismatch(f"It has no observation. Choose from: {', '.join(as_observation)}")

    renamed = {
        name: new
        for old, new in settings.rename.items()
        for name in _match([old], as_observation, "rename")
    }
    pairs = [(f"observation/{renamed.get(n, n)}", as_observation[n]) for n in observation_names]
    pairs += [(renamed.get(name, name), as_observation[name]) for name in kept]
    _check_names(
        [key for key, _ in pairs], [key for key, _ in pairs[len(observation_names) :]], settings
    )
    stored, actions = dict(pairs), [as_action[name] for name in action_names]

    # The reader's own actions, or else its observations, say how many steps were taken.
    final = episode.has_final_observation
    if acted:
        taken = row_count(next(iter(acted.values()))) - episode.includes_filler
    else:
        taken = row_count(next(iter(observed.values()), pairs[0][1].column)) - final
    exact = [(groups[0][name], taken + final) for name in observation_names if name in observed]
    exact += [(groups[1][n], taken + episode.includes_filler) for n in action_names if n in acted]
    for selected, rows in exact:
        check_length(selected, rows, rows)
    for selected in [*stored.values(), *actions]:
        check_length(selected, taken, taken + final)
    # A final observation that lacks one of the chosen fields is no observation.
    final = final and all(row_count(as_observation[n].column) > taken for n in observation_names)
    if taken + (final and not actions) < 1:
        raise BadSource("It has no steps. Remove it")
    unused = [n for n in as_observation if n not in in_use] + list(episode.not_stored)
    # An observation's short name can hide another field of the source.
    hidden = [n for n in extra if n in observed and groups[0][n].source_name != n]
    unused += [f"{name} (beside {groups[0][name].source_name})" for name in hidden]
    return Selection(stored, actions, taken + final, final and bool(actions), unused, idle)


def check_length(selected: Chosen, least: int, most: int) -> None:
    if not least <= (rows := row_count(selected.column)) <= most:
        raise BadSource(
            f"It has {rows} rows where the episode's other fields call for {least}. "
            "Repair or remove the episode",
            selected.source_name,
        )


def _named(values: Any, lone_name: str) -> dict[str, Column]:
    if values is None:
        return {}
    fields = flatten(values) if isinstance(values, Mapping) else {lone_name: values}
    return {name: as_column(column) for name, column in fields.items()}


def _match(patterns: Iterable[str], fields: Mapping[str, Chosen], setting: str) -> list[str]:
    """Names in the order of the patterns."""
    names: list[str] = []
    for pattern in patterns:
        matches = _matches(pattern, fields)
        if not matches:
            raise SettingMismatch(
                f"`{setting}` names '{pattern}', which matches no field. "
                f"Choose from: {', '.join(fields)}"
            )
        names += matches
    return list(dict.fromkeys(names))


def _matches(pattern: str, fields: Mapping[str, Chosen]) -> list[str]:
    """Either name of a field matches: as typed, or else as a glob that ignores case and spacing."""
    exact = [name for name, selected in fields.items() if pattern in (name, selected.source_name)]
    return exact or [
        name
        for name, selected in fields.items()
        if any(
            fnmatch.fnmatchcase(_loose(n), _loose(pattern)) for n in (name, selected.source_name)
        )
    ]


def _loose(name: str) -> str:
    return re.sub(r"\s+", "_", name.strip().lower())


def _check_names(keys: list[str], kept: list[str], settings: Settings) -> None:
    if len(keys) > settings.limits.fields:
        raise BadSource(
            f"It has {len(keys)} fields, past the limit of {settings.limits.fields}. "
            "Choose fewer with `observation`, or raise `limits.fields`"
        )
    unique = set(keys)
    parents = {key[: slash.start()] for key in keys for slash in re.finditer("/", key)}
    clashes = (unique & parents) | {key for key in kept if key.split("/")[0] in _OWN_KEYS}
    if len(unique) < len(keys):
        clashes |= {key for key in unique if keys.count(key) > 1}
    if clashes:
        raise SettingMismatch(f"Two fields would be stored as '{min(clashes)}'. Use `rename`")
