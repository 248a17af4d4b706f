"""Flat arrays in HDF5, npz or folders of .npy, as d3rlpy, Stable-Baselines, imitation, Dreamer and
home-made loggers save them.

A file with no episode boundaries is one episode. A file with no array named like an observation,
such as a motion-capture clip, observes every array that has a row for each step.
"""

import collections
import dataclasses
import functools
import posixpath
import re
from collections.abc import Iterator

import h5py
import numpy as np

from pipelines.sources import BadSource, Entry, Episode, conventions, flat, hdf5, natural_order
from pipelines.sources.encoded import encoded_frames
from pipelines.sources.listing import is_hidden
from pipelines.sources.notes import Notes, from_values, is_named, read_settings, unread
from pipelines.sources.npz import npy_contents, npz_contents
from pipelines.sources.reader import Column
from trackway.buckets import files_under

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
# These delimit episodes only in a file that has nothing better.
_OTHER_IDS = ("episode", "episode_ids", "episode_idx", "traj_id", "traj_ids", "trajectory_id")
_LENGTHS = ("episode_lengths", "episode_lens", "ep_lengths", "traj_lengths")
_GROUP = re.compile(r"(episode|ep|traj|trajectory|demo|rollout|run|trial|clip)?[_-]?\d+", re.I)
_SETTINGS_FILES = ("meta.json", "metadata.json", "info.json")


class FlatArraysReader(hdf5.Hdf5Reader, flat.FlatReader):
    patterns = (*hdf5.Hdf5Reader.patterns, "*.npz")
    markers = tuple(
        f"{name}.npy" for name in (*_SPELLINGS["action"], *_SPELLINGS["observation"], "qpos")
    )
    field_folders = (
        *_SPELLINGS["observation"],
        *_SPELLINGS["next"],
        *_SPELLINGS["action"],
        "infos",
        "info",
    )
    generic = True
    Options = conventions.LoggerOptions  # type: ignore[assignment]

    @functools.cached_property
    def _contents(self) -> tuple[dict[str, Column], Notes]:
        if self.path.is_dir():
            return self._folder_contents()
        if self.path.name.lower().endswith(".npz"):
            return npz_contents(self.path, self.resources)
        return hdf5.flat_contents(self.file)

    @property
    def _arrays(self) -> dict[str, Column]:
        return self._contents[0]

    @functools.cached_property
    def _groups(self) -> list[str]:
        """In an HDF5 file with a group for each episode, those groups."""
        if self.path.is_dir() or self.path.name.lower().endswith(".npz"):
            return []
        roles = {*_SPELLINGS["action"], *_SPELLINGS["observation"], "qpos"}
        if roles & set(self.file):
            return []
        nodes = {name: self.file.get(name) for name in self.file if _GROUP.fullmatch(name)}
        is_sound = any(
            isinstance(node, h5py.Group) and roles & set(node) for node in nodes.values()
        )
        return [n for n, node in nodes.items() if is_sound and not isinstance(node, h5py.Dataset)]

    def recognises(self) -> bool:
        return bool(
            self._groups
            or self._name("observation")
            or self._name("action")
            or "qpos" in self._arrays
        )

    def entries(self) -> Iterator[Entry]:
        if not self._groups:
            yield from super().entries()
            return
        for group in self.distinct(self.file, self._groups):
            part = self._part(group)
            for entry in flat.FlatReader.entries(part):
                yield dataclasses.replace(entry, name=f"{group}/{entry.name}")
            self.warnings += [f"{group}: {warning}" for warning in part.warnings]

    def read(self, name: str) -> Episode:
        group, _, name = name.rpartition("/")
        return flat.FlatReader.read(self._part(group) if group else self, name)

    def describe(self) -> flat.Table:
        arrays, notes = self._contents
        action, reward = self._name("action"), self._name("reward")
        if not arrays:
            raise BadSource("It holds no arrays. Remove it")
        observation = flat.group(arrays, self._name("observation"))
        following = flat.group(arrays, self._name("next"))
        lengths = collections.Counter(
            arrays[key].shape[0] for key in observation.values() or arrays
        )
        rows = max(lengths, key=lambda length: (lengths[length], length))
        parts = () if action in arrays else tuple(flat.group(arrays, action).values())
        if action:
            rows = arrays[parts[0] if parts else action].shape[0]
        elif reward in arrays and arrays[reward].shape[0] == rows - 1:
            rows -= 1
        ends, terminated = self._episodes(rows)
        used = ("terminals", "timeouts", "indices", *flat.LOGGERS_FLAGS, *self._other_boundaries())
        if not observation:
            # A dataset that an earlier version began has numbers alone, and no final rows.
            is_new = not self.request.earlier_fields
            observation = {
                key: key
                for key, array in arrays.items()
                if array.shape[0] in (rows, rows + len(ends) * is_new)
                and key not in (*used, action, *parts, reward)
                and (array.dtype.kind in "biuf" or (is_new and self._is_camera(key, array)))
            }
            if is_new:
                following = {k: f"next_{k}" for k in observation if f"next_{k}" in observation}
                observation = {k: k for k in observation if k not in following.values()}
        if not observation:
            counts = ", ".join(f"{key} has {array.shape[0]}" for key, array in arrays.items())
            raise BadSource(
                f"No array of observations has {rows} rows, or one more in each episode ({counts}). "
                "Repair the file"
            )
        return flat.Table(
            arrays,
            observation,
            ends,
            None if parts else action,
            reward,
            terminated,
            following,
            observes_one_more=any(
                arrays[key].shape[0] == rows + len(ends) for key in observation.values()
            ),
            used=used,
            notes=notes,
            action_parts=parts,
        )

    def settle(self, table: flat.Table) -> flat.Table:
        return conventions.settle(table, self.options, self.request)

    def _is_camera(self, key: str, array: Column) -> bool:
        is_excluded = is_named(self.request.exclude, key)
        return not is_excluded and len(array.shape) == 1 and encoded_frames(array) is not None

    def _folder_contents(self) -> tuple[dict[str, Column], Notes]:
        names = [name for name in files_under(self.path) if not is_hidden(name)]
        # A folder below that has such arrays too is a source in its own right.
        inner = {posixpath.dirname(n) for n in names if posixpath.basename(n) in self.markers}
        prefixes = tuple(f"{folder}/" for folder in inner - {"", *self.field_folders})
        names = sorted((name for name in names if not name.startswith(prefixes)), key=natural_order)
        files = [name for name in names if name.endswith(".npy")]
        arrays, notes = npy_contents(self.path, files, self.resources)
        for name in (name for name in names if not name.endswith(".npy")):
            if name in _SETTINGS_FILES:
                notes |= from_values(read_settings(self.path / name), f"{name}/")
            else:  # A folder of frames is listed once.
                notes[f"{posixpath.dirname(name)}/*" if "/" in name else name] = unread
        return arrays, notes

    @functools.cached_property
    def _beside_groups(self) -> Notes:
        return hdf5.beside(self.file, self._groups)

    def _part(self, group: str) -> "FlatArraysReader":
        """A reader of one group, as if that were the file."""
        part = FlatArraysReader(self.path, self.options)
        arrays, notes = hdf5.flat_contents(hdf5.member(self.file, group))
        part.request, part._contents = self.request, (arrays, self._beside_groups | notes)
        return part

    def _other_boundaries(self) -> list[str]:
        arrays = self._arrays
        has_flags = arrays.keys() & {"terminals", "timeouts", "indices", *flat.LOGGERS_FLAGS}
        if has_flags or self.request.earlier_fields:
            return []
        return [name for name in (*_OTHER_IDS, *_LENGTHS) if name in arrays][:1]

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
        others = self._other_boundaries()
        for name in (name for name in (*_IDS, *others) if name in arrays and name not in _LENGTHS):
            flat.check_rows(arrays[name], name, rows)
            ids = np.ravel(arrays[name][:])
            ends.append(np.append(np.flatnonzero(ids[1:] != ids[:-1]) + 1, rows))
            if len(ends[-1]) > max(rows / 2, 2 * len(np.unique(ids))):
                raise BadSource(
                    "Its episodes take turns, as several environments' do. Sort the rows by it",
                    name,
                )
        for name in (
            "episode_ends",
            "indices" if "acts" in arrays else "",
            *set(others) & set(_LENGTHS),
        ):
            if name in arrays:
                listed = np.asarray(arrays[name][:], np.int64).ravel()
                if name == "indices":  # It omits the last.
                    listed = np.append(listed, rows)
                elif name in _LENGTHS:
                    listed = np.cumsum(listed)
                elif len(listed) == rows and listed.max(initial=0) == 1:  # A flag for each row.
                    listed = np.union1d(np.flatnonzero(listed) + 1, [rows])
                if not len(listed) or listed[-1] != rows or (np.diff(listed, prepend=0) <= 0).any():
                    raise BadSource(f"Its ends must rise to the {rows} rows. Repair the file", name)
                ends.append(listed)
        return np.setdiff1d(np.concatenate(ends), [0]) - 1 if ends else None

    def _name(self, role: str) -> str | None:
        return next((name for name in _SPELLINGS[role] if flat.group(self._arrays, name)), None)
