"""robomimic HDF5, and its relatives LIBERO, RoboCasa and Isaac Lab: a group under `data/` per episode."""

import dataclasses
import functools
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from pipelines.sources import BadSource, Entry, Episode, hdf5
from pipelines.sources.columns import Rows, comparable, differ
from pipelines.sources.flat import group
from pipelines.sources.notes import (
    Notes,
    annotate,
    is_clock,
    is_named,
    is_requested,
    stated_rate,
    unread,
)
from pipelines.sources.reader import Column
from trackway.config import Config
from trackway.text import counted

_OF_AN_EPISODE = ("actions", "obs", "states")


class RobomimicReader(hdf5.Hdf5Reader):
    @dataclass(frozen=True)
    class Options(Config):
        mask: str | None = None  # a subset, such as "better"
        # Turn off where `dones` marks every last step, whatever happened.
        dones_are_terminal: bool = True
        # LIBERO stores obs[t] after actions[t]. This pairs it with actions[t + 1].
        observed_after_action: bool | None = None

    @functools.cached_property
    def _data(self) -> h5py.Group:
        if not isinstance(data := self.file.get("data"), h5py.Group):
            raise BadSource("It has no group `data`. Remove it, or choose another format")
        return data

    @functools.cached_property
    def _demos(self) -> list[str]:
        data = self._data
        return [
            name
            for name in data
            if (name.startswith("demo_") and name[-1].isdigit()) or _is_demo(data.get(name))
        ]

    @functools.cached_property
    def _env_args(self) -> dict[str, Any]:
        return _json(self._data.attrs, "env_args")

    @functools.cached_property
    def _quaternion_order(self) -> str | None:
        """Isaac Lab's, which changed with `format_version` 1. None for another simulator's file."""
        version, settings = self.file.attrs.get("format_version"), self._env_args
        is_isaac = "sim_args" in settings or str(settings.get("env_name")).startswith("Isaac")
        if isinstance(version, int | np.integer) and settings.get("type", 2) == 2:
            return "xyzw" if version >= 1 else "wxyz"
        # Its recorder may leave the name empty, under the type that robomimic keeps for Gym.
        return (
            "wxyz"
            if is_isaac or (settings.get("type") == 2 and "env_kwargs" not in settings)
            else None
        )

    @functools.cached_property
    def _notes(self) -> Notes:
        notes = hdf5.beside(self._data, self._demos, "data/")
        notes |= hdf5.beside(self.file, ("data", "mask"))
        subset = self.options.mask
        used = ("train", "valid", subset, f"{subset}_train", f"{subset}_valid")
        notes |= {f"mask/{name}": unread for name in self.file.get("mask", ()) if name not in used}
        return {k: v for k, v in notes.items() if k not in ("data/total", "data/num_demos")}

    def recognises(self) -> bool:
        data = self.file.get("data")
        return isinstance(data, h5py.Group) and any(_is_demo(data.get(name)) for name in data)

    def entries(self) -> Iterator[Entry]:
        subset, names = self.options.mask, self.distinct(self._data, self._demos)
        masks = {
            name: set(demos.asstr()[:]) if len(demos) else set()
            for name, demos in self.file.get("mask", {}).items()
        }
        if subset:
            if subset not in masks:
                raise BadSource(f"It has no mask '{subset}'. It has: {', '.join(masks) or 'none'}")
            names = [name for name in names if name in masks[subset]]
        train, valid = (
            masks.get(f"{subset}_{split}", masks.get(split)) for split in ("train", "valid")
        )
        if both := (train or set()) & (valid or set()):
            self.warnings.append(f"{len(both)} demos are in both splits. They go to `val` alone.")
        listed = masks.get(subset or "", set()) | (train or set()) | (valid or set())
        if absent := listed - set(self._demos):
            self.warnings.append(
                f"Its masks name {counted(len(absent), 'demo')} that it lacks, such as {min(absent)}."
            )
        for name in names:
            split = "train" if train is None or name in train else "other"
            steps = getattr(self._data.get(name), "attrs", {}).get("num_samples")
            yield Entry(name, steps, "val" if valid and name in valid else split)

    def read(self, name: str) -> Episode:
        demo = hdf5.member(self._data, name)
        extra, notes = hdf5.contents(demo)
        notes.pop("num_samples", None)
        # Raw recordings hold only the simulator's state.
        names = group(extra, "obs") or group(extra, "states")
        next_names = group(extra, "next_obs")
        following = {field: extra.pop(key) for field, key in next_names.items()}
        action, reward, dones = (extra.pop(key, None) for key in ("actions", "rewards", "dones"))
        is_shifted = bool(self.options.observed_after_action)
        if self._quaternion_order and not is_shifted and not self.request.earlier_fields:
            for key, states in self._states_before_actions(extra, names).items():
                extra[key] = states[:-1]
                following |= {field: states[1:] for field in names if names[field] == key}
        stored = {f: key for f, key in names.items() if not is_named(self.request.exclude, f, key)}
        has_final = not is_shifted and bool(names) and following.keys() >= names.keys()
        observation = {
            field: Rows(extra[key], 0, len(extra[key]), following.get(field) if has_final else None)
            for field, key in names.items()
        }
        warnings = self._doubts(
            [(extra[k], following[f]) for f, k in stored.items() if f in following]
        )
        notes |= {key: unread for f, key in next_names.items() if not (has_final and f in names)}
        extra = {key: array for key, array in extra.items() if key not in names.values()}
        if is_shifted:
            action, reward = (a if a is None else Rows(a, 1, len(a)) for a in (action, reward))
            # A row's time is its observation's, so a clock stays where it is.
            clocks = () if self.request.earlier_fields else set(filter(is_clock, extra))
            extra |= {k: Rows(a, 1, len(a)) for k, a in extra.items() if k not in clocks}
        is_done = dones is not None and len(dones) > 0 and bool(dones[-1].any())
        settings = self._env_args
        episode = Episode(
            observation,
            action,
            reward,
            terminated=is_done and self.options.dones_are_terminal,
            has_final_observation=has_final or is_shifted,
            language_instruction=self._instruction(demo),
            extra=extra,
            source_names={"action": "actions", "reward": "rewards", **names},
            fps=stated_rate(settings.get("sim_args") or settings.get("env_kwargs") or {})
            or stated_rate(settings)
            or stated_rate(_json(self._data.attrs, "env_info")),
            warnings=warnings,
        )
        episode = annotate(episode, self._notes | notes, self.request)
        if order := self._quaternion_order:
            labels = _quaternion_names(observation | extra, order)
            episode = dataclasses.replace(
                episode,
                names=labels | dict(episode.names),
                conventions={"order of quaternions, in fields without names,": order},
            )
        return episode

    def _instruction(self, demo: h5py.Group) -> str | None:
        problem = _json(self._data.attrs, "problem_info")
        instruction = _json(demo.attrs, "ep_meta").get("lang", problem.get("language_instruction"))
        # LIBERO puts quotes around it.
        return None if instruction is None else re.sub(r'^"(.*)"$', r"\1", "".join(instruction))

    def _states_before_actions(
        self, arrays: Mapping[str, Column], observed: Mapping[str, str]
    ) -> dict[str, np.ndarray]:
        """Isaac Lab records `states` after each step, and the one before the first apart."""
        return {
            key: np.concatenate([arrays[f"initial_state/{field}"][:1], arrays[key][:]])
            for field, key in group(arrays, "states").items()
            if f"initial_state/{field}" in arrays
            and (key in observed.values() or is_requested(self.request, key))
        }

    def _doubts(self, successions: list[tuple[Column, Column]]) -> list[str]:
        doubts = []
        is_libero = "bddl_file_name" in self._data.attrs or "problem_info" in self._data.attrs
        if is_libero and self.options.observed_after_action is None:
            doubts.append(
                "LIBERO's script stores each observation after its action. To pair it with the next "
                "action, set `options.observed_after_action=true`; to keep the rows, set it to false"
            )
        pairs = [
            (a, b) for a, b in comparable(successions) if len(a.shape) < 4 and len(a) == len(b)
        ]
        if any(differ(now[1:], then[:-1]).any() for now, then in pairs):
            doubts.append(
                "`next_obs` is not always the `obs` that follows, as when steps were removed. "
                "Only its last row is stored, so some stored transitions are not the file's"
            )
        return doubts


def _is_demo(node: Any) -> bool:
    return isinstance(node, h5py.Group) and any(key in node for key in _OF_AN_EPISODE)


def _json(attributes: Mapping[str, Any], name: str) -> dict[str, Any]:
    """An attribute that holds settings. One that is no JSON stays listed as not stored."""
    try:
        settings = json.loads(attributes.get(name, "{}"))
    except (TypeError, ValueError):
        return {}
    return settings if isinstance(settings, dict) else {}


def _quaternion_names(fields: Mapping[str, Column], order: str) -> dict[str, list[str]]:
    """With names, the conversion puts files of either order into one."""
    names = {}
    for field, column in fields.items():
        base = posixpath.basename(field)
        if column.shape[1:] == (4,) and is_named(("*quat*", "*orientation*", "*_rot"), base):
            names[field] = [f"q{axis}" for axis in order]
        elif column.shape[1:] == (7,) and base.endswith("pose") and "joint" not in base:
            names[field] = [*"xyz", *(f"q{axis}" for axis in order)]
    return names
