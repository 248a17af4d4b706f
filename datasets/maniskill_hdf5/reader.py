"""ManiSkill HDF5: a group `traj_<i>` of T actions and T + 1 observations for each episode.

NAME.json, beside NAME.h5, says which environment they come from and what the actions mean.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from pipelines.sources import BadSource, Entry, Episode, hdf5
from pipelines.sources.columns import Mapped
from pipelines.sources.flat import group
from pipelines.sources.notes import (
    Notes,
    annotate,
    from_values,
    is_requested,
    read_settings,
    stated_rate,
)
from pipelines.sources.reader import Column
from trackway.text import counted

_STORED_OR_IMPLIED = (
    "episode_id",
    "control_mode",
    "elapsed_steps",
    "env_id",
    "episodes",
    "env_info",
)


class ManiSkillReader(hdf5.Hdf5Reader):
    @functools.cached_property
    def _names(self) -> list[str]:
        return [name for name in self.file if re.fullmatch(r"traj_\d+", name)]

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        path = self.path.with_suffix(".json")
        return read_settings(path) if path.exists() else {}

    @functools.cached_property
    def _listed(self) -> dict[str, dict[str, Any]]:
        return {f"traj_{e.get('episode_id')}": e for e in self._settings.get("episodes", ())}

    @functools.cached_property
    def _notes(self) -> Notes:
        settings = self._settings | (self._settings.get("env_info") or {})
        return hdf5.beside(self.file, self._names) | from_values(settings)

    def recognises(self) -> bool:
        first = self.file.get(self._names[0]) if self._names else None
        if not isinstance(first, h5py.Group) or "actions" not in first:
            return False
        # Home-made loggers use such names too, and `flat_arrays` knows their spellings.
        has_other_names = {"observations", "next_obs", "dones", "terminals"} & set(first)
        return not has_other_names and (
            "obs" in first or "env_states" in first or bool(self._listed)
        )

    def entries(self) -> Iterator[Entry]:
        name = self.path.with_suffix(".json").name
        if not self._settings:
            self.warnings.append(f"{name} is not beside it, so its control mode is unknown.")
        else:
            for problem, names in (
                ("lists {} that it lacks", self._listed.keys() - set(self._names)),
                ("does not list {} that it holds", set(self._names) - self._listed.keys()),
            ):
                if names:
                    what = problem.format(counted(len(names), "episode"))
                    self.warnings.append(f"{name} {what}, such as {min(names)}.")
        for key in self.distinct(self.file, self._names):
            yield Entry(key, self._listed.get(key, {}).get("elapsed_steps"))

    def read(self, name: str) -> Episode:
        extra, notes = hdf5.contents(hdf5.member(self.file, name))
        listed, warnings = self._listed.get(name, {}), []
        action = {key: extra.pop(key) for key in group(extra, "actions").values()}
        if not action:
            raise BadSource("It has no `actions`. Remove the episode")
        steps = len(next(iter(action.values())))
        if listed.get("elapsed_steps", steps) != steps:
            warnings.append("The JSON file gives it another length, and may belong to another file")
        names = {f: key for f, key in group(extra, "obs").items() if all(extra[key].shape[1:])}
        if not names:
            names = group(extra, "env_states")
            if not names:
                raise BadSource(
                    "It has neither `obs` nor `env_states`. Replay it with ManiSkill's "
                    "replay_trajectory and an `--obs-mode`"
                )
            warnings.append(
                "It has no observations, so the simulator's `env_states` are observed. For those "
                "that a policy gets, replay it with ManiSkill's replay_trajectory and an `--obs-mode`"
            )
        observation = {field: _unsigned(extra.pop(key)) for field, key in names.items()}
        # A flag may stay set for many steps, or be set and cleared, while the episode goes on.
        flags = extra.get("terminated")
        terminated = flags is not None and len(flags) > 0 and bool(flags[-1].any())
        for key in ("terminated", "truncated"):
            if not is_requested(self.request, key):
                extra.pop(key, None)
        environment = self._settings.get("env_info") or {}
        arguments = environment.get("env_kwargs") or {}
        simulation = arguments.get("sim_config") or arguments.get("sim_cfg") or arguments
        mode = str(listed.get("control_mode") or arguments.get("control_mode") or "")
        episode = Episode(
            observation,
            action,
            extra.pop("rewards", None),
            terminated=terminated,
            has_final_observation=any(column.shape[0] > steps for column in observation.values()),
            extra=extra,
            metadata={"env_id": str(environment.get("env_id") or ""), "control_mode": mode},
            conventions={"control_mode": mode} if mode else {},
            source_names={"reward": "rewards", **names},
            fps=stated_rate(simulation),
            warnings=warnings,
        )
        notes = self._notes | from_values(listed) | notes
        notes = {k: v for k, v in notes.items() if k not in _STORED_OR_IMPLIED and k not in extra}
        return annotate(episode, notes, self.request)


def _unsigned(column: Column) -> Column:
    """Depth and segmentation come as int16, since PyTorch had no uint16. They are images."""
    if column.dtype == np.int16 and column.shape[3:] == (1,):
        return Mapped(column, lambda frames: frames.astype(np.uint16), np.uint16)
    return column
