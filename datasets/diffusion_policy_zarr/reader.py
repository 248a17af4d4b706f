"""Diffusion Policy and UMI zarr: arrays under `data/`, cut at `meta/episode_ends`."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipelines.sources import BadSource, Entry, Episode, flat, natural_order
from pipelines.sources.columns import Rows
from pipelines.sources.notes import Notes, from_array, from_values, is_named, unread
from pipelines.sources.reader import Column
from trackway.config import Config

from .store import ENDS, Array, Store, Unopened

_UMI_FPS = 59.94  # Its cameras' rate, which its scripts keep and do not store.
_UMI_POSE = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
# Constant in each episode, and the end pose tells the future.
_UMI_DEMO_POSE = re.compile(r"robot\d+_demo_(start|end)_pose")


class ZarrReader(flat.FlatReader):
    patterns = ("*.zarr.zip",)
    markers = (f"{ENDS}/.zarray", f"{ENDS}/zarr.json")

    @dataclass(frozen=True)
    class Options(Config):
        # For UMI, which records no action: each gripper's pose and width one step later.
        next_pose_as_action: bool = False

    def describe(self) -> flat.Table:
        store = Store(self.path, self.resources)
        ends = np.asarray(store.open(ENDS)[:], np.int64)
        if (np.diff(ends, prepend=0) < 0).any():
            raise BadSource("Its ends must be cumulative, and so never fall. Repair the file", ENDS)
        rows = int(ends[-1]) if len(ends) else 0
        arrays: dict[str, Column] = {}
        notes: Notes = {}
        for path, is_array in store.nodes():
            name = path.removeprefix("data/")
            notes |= from_values(store.attributes(path), f"{name}/".lstrip("/"))
            if not is_array or path == ENDS:
                continue
            array = self._open(store, path, rows)
            if not array.shape:
                notes[name] = functools.partial(array.__getitem__, ())
            elif name != path:
                arrays[name] = array
            else:
                notes[name] = from_array(array) if isinstance(array, Array) else unread
        if not arrays:
            raise BadSource("It has no arrays under data/. Copy it again")
        arrays = dict(sorted(arrays.items()))
        action, reward = (name if name in arrays else None for name in ("action", "reward"))
        observation = {
            name: name
            for name in arrays
            if name not in (action, reward)
            and (self.request.earlier_fields or not _UMI_DEMO_POSE.fullmatch(name))
        }
        return flat.Table(arrays, observation, ends, action, reward, notes=notes)

    def entries(self) -> Iterator[Entry]:
        table, poses = self._table, self._poses
        for name, array in table.arrays.items():
            if isinstance(array, Array) and (absence := array.absence()):
                self.warnings.append(f"{name} {absence}")
        if self.path.name == "replay_buffer.zarr" and (self.path.parent / "videos").exists():
            self.warnings.append(
                "The MP4 files in videos/ are not read: only the numbers are stored."
            )
        has_action = table.action or self.request.action
        if self.options.next_pose_as_action and (has_action or not poses):
            raise BadSource(
                "`options.next_pose_as_action` is for UMI's poses, where there is no other action. "
                "Drop it"
            )
        if poses and not has_action and not self.options.next_pose_as_action:
            self.warnings.append(
                "UMI records no action. Set `options.next_pose_as_action=true` to take each "
                f"step's from the next row of {', '.join(poses)}, or name arrays with --action."
            )
        return super().entries()

    def read(self, name: str) -> Episode:
        episode, table = super().read(name), self._table
        if self.options.next_pose_as_action:
            poses = {key: episode.observation[key] for key in self._poses}
            reward = episode.reward
            episode = dataclasses.replace(
                episode,
                action={f"next_{key}": Rows(c, 1, c.shape[0]) for key, c in poses.items()},
                reward=None if reward is None else Rows(reward, 0, reward.shape[0] - 1),
                has_final_observation=True,
            )
        # UMI's robots log under the same names at other rates, but with actions and timestamps.
        is_handheld = any(map(_UMI_DEMO_POSE.fullmatch, table.arrays)) or (
            len(self._poses) >= len(_UMI_POSE) and not table.action
        )
        if is_handheld and not (episode.fps or episode.timestamps or self.request.fps):
            episode = dataclasses.replace(episode, fps=_UMI_FPS)
        return episode

    @functools.cached_property
    def _poses(self) -> list[str]:
        """In the order in which UMI joins them."""
        arrays = self._table.arrays
        robots = [m[1] for name in arrays if (m := re.fullmatch(r"(robot\d+)_eef_pos", name))]
        names = (
            f"{robot}_{part}" for robot in sorted(robots, key=natural_order) for part in _UMI_POSE
        )
        return [name for name in names if name in arrays]

    def _open(self, store: Store, path: str, rows: int) -> Array | Unopened:
        name = path.removeprefix("data/")
        if is_named(self.request.exclude, name):
            return Unopened(rows, BadSource("It is needed. Do not exclude it", name))
        try:
            return store.open(path)
        except BadSource as fault:
            return Unopened(rows, fault)
