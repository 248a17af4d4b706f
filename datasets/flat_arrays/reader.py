"""Flat arrays in HDF5 or npz, as d3rlpy, Stable-Baselines, imitation and home-made loggers save them.

A file with no episode boundaries is one episode. A file with no array named like an observation,
such as a motion-capture clip, observes every array that has a row for each step.
"""

import collections
import functools

import numpy as np

from pipelines.sources import BadSource, flat, hdf5
from pipelines.sources.npz import open_npz
from pipelines.sources.reader import Column

_SPELLINGS = {
    "observation": ("observations", "observation", "obs", "states", "state"),
    "next": ("next_observations", "next_observation", "next_obs", "next_states", "next_state"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "terminal": ("terminals", "terminations", "terminated", "terminal", "dones", "done"),
    "timeout": ("timeouts", "truncations", "truncated", "timeout"),
}
_BOUNDARIES = ("episode_terminals", "episode_starts", "episode_ends", "indices")


class FlatArraysReader(hdf5.Hdf5Reader, flat.FlatReader):
    patterns = (*hdf5.Hdf5Reader.patterns, "*.npz")
    generic = True
    Options = flat.BoundaryOptions  # type: ignore[assignment]

    @functools.cached_property
    def _arrays(self) -> dict[str, Column]:
        if self.path.name.lower().endswith(".npz"):
            return dict(open_npz(self.path, self.resources))
        return {k: v for k, v in hdf5.arrays(self.file).items() if not k.startswith("metadata/")}

    def recognises(self) -> bool:
        return bool(self._name("observation") or self._name("action") or "qpos" in self._arrays)

    def describe(self) -> flat.Table:
        arrays = self._arrays
        action, reward, terminal, timeout = map(
            self._name, ("action", "reward", "terminal", "timeout")
        )
        if not arrays:
            raise BadSource("It holds no arrays. Remove it")
        observation = flat.group(arrays, self._name("observation"))
        lengths = collections.Counter(
            arrays[key].shape[0] for key in observation.values() or arrays
        )
        rows = max(lengths, key=lambda length: (lengths[length], length))
        if action in arrays:
            rows = arrays[action].shape[0]
        used = (terminal, timeout, *_BOUNDARIES)
        observation = observation or {
            key: key
            for key, array in arrays.items()
            if array.shape[0] == rows
            and array.dtype.kind in "biuf"
            and key not in (*used, action, reward)
        }
        ends, terminated = self._episodes(rows, terminal, timeout)
        observed = [arrays[key].shape[0] for key in observation.values()]
        return flat.Table(
            arrays,
            observation,
            ends,
            action,
            reward,
            terminated,
            flat.group(arrays, self._name("next")),
            observes_one_more=set(observed) == {rows + len(ends)},
            used=tuple(filter(None, used)),
        )

    def _episodes(
        self, rows: int, terminal: str | None, timeout: str | None
    ) -> tuple[np.ndarray, np.ndarray]:
        arrays = self._arrays
        listed = next((name for name in ("indices", "episode_ends") if name in arrays), None)
        if listed == "indices" and "acts" not in arrays:
            listed = None
        boundaries = flat.read_flags(arrays, timeout, rows) | flat.read_flags(
            arrays, "episode_terminals", rows
        )
        if "episode_starts" in arrays:
            boundaries |= np.append(flat.read_flags(arrays, "episode_starts", rows)[1:], True)
        if listed:
            ends = np.asarray(arrays[listed][:], np.int64)
            if listed == "indices":  # imitation leaves out the last end
                ends = np.append(ends, rows)
            if not len(ends) or ends[-1] != rows or (np.diff(ends, prepend=0) <= 0).any():
                raise BadSource(f"Its ends must rise to the {rows} rows. Repair the file", listed)
            boundaries[ends - 1] = True
        if listed and terminal and arrays[terminal].shape[0] == len(ends):
            terminals = np.zeros(rows, bool)
            terminals[ends - 1] = flat.read_flags(arrays, terminal, len(ends))
        else:
            terminals = flat.read_flags(arrays, terminal, rows)
        is_explicit = bool(listed) or "episode_terminals" in arrays or "episode_starts" in arrays
        return flat.find_ends(terminals, boundaries, self.options, self.warnings, not is_explicit)

    def _name(self, role: str) -> str | None:
        return next((name for name in _SPELLINGS[role] if flat.group(self._arrays, name)), None)
