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
    "terminal": ("terminals", "terminations", "terminated", "terminal", "is_terminal"),
    "done": ("dones", "done"),  # either kind of ending
    "timeout": ("timeouts", "truncations", "truncated", "timeout"),
}
_STARTS, _ENDS = ("episode_starts", "is_first"), ("episode_terminals", "is_last")
_IDS = ("episode_id", "episode_index")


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
        action, reward = self._name("action"), self._name("reward")
        if not arrays:
            raise BadSource("It holds no arrays. Remove it")
        observation = flat.group(arrays, self._name("observation"))
        lengths = collections.Counter(
            arrays[key].shape[0] for key in observation.values() or arrays
        )
        rows = max(lengths, key=lambda length: (lengths[length], length))
        if action in arrays:
            rows = arrays[action].shape[0]
        used = ("terminals", "timeouts", "indices", *flat.LOGGERS_FLAGS)
        observation = observation or {
            key: key
            for key, array in arrays.items()
            if array.shape[0] == rows
            and array.dtype.kind in "biuf"
            and key not in (*used, action, reward)
        }
        ends, terminated = self._episodes(rows)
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
            used=used,
        )

    def _episodes(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        arrays, terminal = self._arrays, self._name("terminal")
        timeouts, dones = (
            flat.flagged_rows(arrays, self._name(r), rows) for r in ("timeout", "done")
        )
        explicit = self._last_rows(rows)
        if not terminal:
            terminals, dones = np.setdiff1d(dones, timeouts), dones[:0]
        elif explicit is not None and arrays[terminal].shape[0] == len(explicit):
            # One flag for each episode, as imitation saves them.
            terminals = explicit[flat.flagged_rows(arrays, terminal, len(explicit))]
        else:
            terminals = flat.flagged_rows(arrays, terminal, rows)
        boundaries = np.union1d(timeouts, dones if explicit is None else explicit)
        return flat.find_ends(
            rows, terminals, boundaries, self.options, self.warnings, explicit is None
        )

    def _last_rows(self, rows: int) -> np.ndarray | None:
        """Each episode's last row, if the file says where episodes end apart from how."""
        arrays = self._arrays
        ends = [flat.flagged_rows(arrays, name, rows) + 1 for name in _ENDS if name in arrays]
        ends += [
            np.append(flat.flagged_rows(arrays, name, rows), rows)
            for name in _STARTS
            if name in arrays
        ]
        for name in (name for name in _IDS if name in arrays):
            flat.check_rows(arrays[name], name, rows)
            ids = np.ravel(arrays[name][:])
            ends.append(np.append(np.flatnonzero(ids[1:] != ids[:-1]) + 1, rows))
        for name in ("episode_ends", "indices" if "acts" in arrays else ""):
            if name in arrays:
                listed = np.asarray(arrays[name][:], np.int64)
                if name == "indices":  # It omits the last.
                    listed = np.append(listed, rows)
                if not len(listed) or listed[-1] != rows or (np.diff(listed, prepend=0) <= 0).any():
                    raise BadSource(f"Its ends must rise to the {rows} rows. Repair the file", name)
                ends.append(listed)
        return np.setdiff1d(np.concatenate(ends), [0]) - 1 if ends else None

    def _name(self, role: str) -> str | None:
        return next((name for name in _SPELLINGS[role] if flat.group(self._arrays, name)), None)
