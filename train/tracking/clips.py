"""Reference clips: RLDS episodes of poses, with what the model's own kinematics makes of them."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from trackway.config import parse, to_json_data
from trackway.data.config import DataConfig, DatasetConfig
from trackway.data.indexed import IndexedData
from trackway.errors import TrackwayError
from train.common.data import open_training_data
from train.envs.config import RecordConfig
from train.runs.run import Run
from train.tracking.body import Body
from train.tracking.config import TrackingConfig

log = logging.getLogger("trackway.train")


class Clips(NamedTuple):
    """Every clip's frames, end to end."""

    qpos: Any  # [F, nq]
    qvel: Any  # [F, nv]
    xpos: Any  # [F, nbody, 3]
    first: Any  # [C]: each clip's first row
    last: Any  # [C]: its last frame, counted from its first
    probs: Any  # that an episode takes each of the first clips; any after those are held out


class ClipSets(NamedTuple):
    train: Clips
    held_out: Clips
    held_out_names: list[str]
    fingerprints: dict[str, str]

    def joined(self) -> Clips:
        """The training clips and then the held-out ones, so that one program can step either."""
        later = self.held_out._replace(first=self.held_out.first + len(self.train.qpos))
        columns = map(np.concatenate, zip(self.train, later, strict=True))
        return Clips._make(columns)._replace(probs=self.train.probs)


def load_clips(
    data_config: DataConfig,
    recordings: Mapping[str, RecordConfig],
    config: TrackingConfig,
    body: Body,
    run: Run | None = None,
) -> ClipSets:
    """A dataset's weight is its share of the episodes, within which its clips are equally likely."""
    poses = {"state": {config.pose_field: {}}, "action": {}, "normalize": "none", "feed": "indexed"}
    data = open_training_data(
        parse(DataConfig, to_json_data(data_config) | poses), recordings, None, run
    )
    if not isinstance(data, IndexedData):
        raise TrackwayError("Clips are read by index. Run `trackway index` on the datasets.")
    train: list[np.ndarray] = []
    probs: list[float] = []
    held_out: dict[str, np.ndarray] = {}
    for name in data.names:
        clips, unseen = (_episodes(data, name, role, config, body) for role in ("train", "val"))
        if not unseen:
            ids = np.array(list(clips))
            is_held_out = DatasetConfig("", fraction=config.holdout).is_in_fraction(
                np.arange(len(ids))
            )
            unseen = {int(number): clips.pop(number) for number in ids[is_held_out]}
        if not clips:
            raise TrackwayError(
                f"Dataset '{name}' has no clip left once {len(unseen)} is held out. Add clips."
            )
        log.info("%s: %d clips to learn from, and %d held out.", name, len(clips), len(unseen))
        train += clips.values()
        probs += [data.shares[name] / len(clips)] * len(clips)
        held_out |= {f"{name}/{number}": clip for number, clip in unseen.items()}
    return ClipSets(
        make_clips(body, train, config.frame_rate, probs),
        make_clips(body, list(held_out.values()), config.frame_rate),
        list(held_out),
        data.fingerprints,
    )


def make_clips(
    body: Body,
    poses: Sequence[np.ndarray],
    frame_rate: float,
    probs: Sequence[float] | None = None,
) -> Clips:
    model, data, rows = body.model, mujoco.MjData(body.model), []
    for clip in poses:
        for frame, pose in enumerate(clip):
            data.qpos = pose
            mujoco.mj_normalizeQuat(model, data.qpos)
            mujoco.mj_kinematics(model, data)
            before, after = max(frame - 1, 0), min(frame + 1, len(clip) - 1)
            seconds = (after - before) / frame_rate
            mujoco.mj_differentiatePos(
                model, data.qvel, seconds, *clip[[before, after]].astype(float)
            )
            rows.append((data.qpos.copy(), data.qvel.copy(), data.xpos.copy()))
    qpos, qvel, xpos = (np.array(column, np.float32) for column in zip(*rows, strict=True))
    lengths = np.array([len(clip) for clip in poses], np.int32)
    shares = np.array(probs or np.full(len(poses), 1 / len(poses)), np.float32)
    return Clips(qpos, qvel, xpos, lengths.cumsum(dtype=np.int32) - lengths, lengths - 1, shares)


def _episodes(
    data: IndexedData, name: str, role: str, config: TrackingConfig, body: Body
) -> dict[int, np.ndarray]:
    spec = data.structure.layouts[name].state.get(config.pose_field)
    if spec is None:
        raise TrackwayError(
            f"Dataset '{name}' has no field '{config.pose_field}'. Map one in its `state`."
        )
    clips = {}
    for number, stored in data.columns(name, spec.key, validation=role == "val"):
        clips[number] = spec.select(stored)
        reason = "it has a single frame" if len(stored) < 2 else body.misfit(clips[number])
        if reason:
            raise TrackwayError(
                f"Episode {number} of dataset '{name}' does not fit {body.path.name}: {reason}. "
                f"Give the model's qpos, in its order and in radians, as '{config.pose_field}'."
            )
    return clips
