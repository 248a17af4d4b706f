"""Reference clips of the built-in quadruped, which trots on a pattern generator."""

from pathlib import Path

import h5py
import mujoco
import numpy as np

from trackway.files import atomic_path
from train.envs.config import RecordConfig
from train.tracking.body import QUADRUPED, find_model

_FRAMES, _STEPS_PER_FRAME, _SETTLING_FRAMES = 150, 4, 25  # 3 s at 50 Hz
_PHASES = np.array([0, np.pi, np.pi, 0])  # Diagonal legs move together.
_SIDES = np.array([1, -1, 1, -1])
_STANCE = np.array([0.5, -1.0])


def record(config: RecordConfig, path: Path) -> int:
    """Each clip has its own heading, pace, stride and curve. Return the number of frames."""
    model = mujoco.MjModel.from_xml_path(str(find_model(QUADRUPED)))
    clips = [_trot(model, np.random.default_rng([config.seed, n])) for n in range(config.episodes)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as partial, h5py.File(partial, "w") as file:
        file.attrs["fps"] = 1 / (_STEPS_PER_FRAME * model.opt.timestep)
        file["observations/qpos"] = np.concatenate(clips)
        file["timeouts"] = np.tile(np.arange(_FRAMES) == _FRAMES - 1, len(clips))
    return _FRAMES * len(clips)


def _trot(model: mujoco.MjModel, rng: np.random.Generator) -> np.ndarray:
    data, heading = mujoco.MjData(model), rng.uniform(-np.pi, np.pi)
    data.qpos[3:] = np.cos(heading / 2), 0, 0, np.sin(heading / 2), *np.tile(_STANCE, 4)
    pace = rng.uniform(1.5, 2.5)
    strides = rng.uniform(0.2, 0.35) + rng.uniform(-0.08, 0.08) * _SIDES
    poses = []
    for _ in range(_SETTLING_FRAMES + _FRAMES):
        phases = 2 * np.pi * pace * data.time + _PHASES
        lift = 0.3 * np.maximum(np.sin(phases), 0)
        data.ctrl = (_STANCE + np.stack([strides * np.cos(phases) + lift, -2 * lift], 1)).ravel()
        mujoco.mj_step(model, data, _STEPS_PER_FRAME)
        poses.append(data.qpos.copy())
    return np.array(poses[_SETTLING_FRAMES:], np.float32)
