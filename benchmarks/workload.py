"""The benchmarks' data: 29 state and 8 action dimensions, and one 256x256 camera."""

from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np

import trackway

STATE, ACTION, SIDE = 29, 8, 256
STATE_EPISODE, IMAGE_EPISODE = 1000, 100  # steps


def load(folder: Path, config: dict[str, Any]) -> Any:
    """One converted dataset, under the name `d`."""
    return trackway.load({"datasets": {"d": {"path": folder}}, **config})


def photographs(count: int, size: tuple[int, int] = (SIDE, SIDE)) -> np.ndarray:
    """Noise with a photograph's spectrum, whose 256x256 JPEGs take 20 KB at the default quality."""
    rng = np.random.default_rng(0)
    frames = np.empty((count, *size, 3), np.uint8)
    for frame in frames:
        total: Any = np.zeros((*size, 3), np.float32)
        for cells in (4, 8, 16, 32, 64, 128, 256):
            grid = [cells * side // SIDE for side in size]  # as fine a grain at any size
            layer = rng.normal(size=(*grid, 1)) + 0.3 * rng.normal(size=(*grid, 3))
            total += (
                cv2.resize(layer.astype(np.float32), size[::-1], interpolation=cv2.INTER_CUBIC)
                / cells**0.78
            )
        frame[:] = np.clip(128 + 40 * total / total.std(), 0, 255)
    return frames


def write_states(path: Path, steps: int) -> Path:
    """A D4RL file."""
    rng, block = np.random.default_rng(0), 100 * STATE_EPISODE
    with h5py.File(path, "w") as file:
        for name, shape in {"observations": (STATE,), "actions": (ACTION,), "rewards": ()}.items():
            array = file.create_dataset(name, (steps, *shape), np.float32)
            for start in range(0, steps, block):
                array[start : start + block] = rng.standard_normal(
                    (min(block, steps - start), *shape), np.float32
                )
        file["terminals"] = np.zeros(steps, bool)
        file["timeouts"] = np.tile(
            np.arange(STATE_EPISODE) == STATE_EPISODE - 1, steps // STATE_EPISODE
        )
    return path


def write_images(folder: Path, frames: int) -> Path:
    """A folder with a robomimic file of raw frames.

    Beyond 2,000 frames, each camera is a link to an earlier one, which spares the disk. Linking
    whole episodes or files would not do, because a conversion reads those only once.
    """
    folder.mkdir()
    rng, pictures, films = np.random.default_rng(0), photographs(500), 2000 // IMAGE_EPISODE
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for number in range(frames // IMAGE_EPISODE):
            demo = file.create_group(f"data/demo_{number}")
            if number < films:
                shown = rng.choice(len(pictures), IMAGE_EPISODE, replace=False)
                demo["obs/camera"] = pictures[shown]
            else:
                demo["obs/camera"] = file[f"data/demo_{number % films}/obs/camera"]
            demo["obs/state"] = rng.standard_normal((IMAGE_EPISODE, STATE), np.float32)
            demo["actions"] = rng.standard_normal((IMAGE_EPISODE, ACTION), np.float32)
    return folder
