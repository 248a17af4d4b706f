"""The steps that every loader stores, and the batches that it owes. Peers import this: NumPy only."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Tuning = dict[str, Any]


class PlainBatch(NamedTuple):
    """A batch, under the same names for every loader."""

    image: np.ndarray  # uint8 [B, n_obs, H, W, 3]
    state: np.ndarray  # [B, n_obs, S], normalised
    action: np.ndarray  # [B, n_action, A], normalised
    action_mask: np.ndarray  # [B, n_action] or [B, n_action, A]
    episode: np.ndarray  # [B]
    step: np.ndarray  # [B]


class Source:
    """Episodes of one length, end to end in .npy files, beside Trackway's settings for them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.robomimic_file = folder, folder / "demos.hdf5"
        self.config = json.loads((folder / "config.json").read_text())
        self.batch_size, self.n_obs, self.n_action = (
            self.config[key] for key in ("batch_size", "n_obs", "n_action")
        )
        self.height, self.width = self.config["images"]["camera"]
        self.scale_range = self.config["augment"]["scale_range"]
        self.episodes, self.length, self.side = self.array("image").shape[:3]
        self.size = self.episodes * self.length

    def array(self, name: str) -> np.ndarray:
        """The raw `image`, `state` or `action`, as [episodes, length, ...]."""
        return np.load(self.folder / f"{name}.npy", mmap_mode="r")

    def windows(self, steps: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For steps [...] of an episode: the history's steps, the chunk's steps and its mask."""
        steps = np.asarray(steps)[..., None]
        history, chunk = steps + np.arange(1 - self.n_obs, 1), steps + np.arange(self.n_action)
        return np.maximum(history, 0), np.minimum(chunk, self.length - 1), chunk < self.length

    def box(self, draws: Sequence[float]) -> tuple[int, int, int]:
        """A square crop's side, top and left, from three uniform draws."""
        low, high = self.scale_range
        side = round(self.side * (low + draws[0] * (high - low)))
        room = self.side - side + 1
        return side, min(int(draws[1] * room), room - 1), min(int(draws[2] * room), room - 1)


def write_source(folder: Path, config: dict[str, Any], arrays: dict[str, np.ndarray]) -> Source:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for name, values in arrays.items():
        np.save(folder / f"{name}.npy", values)
    return Source(folder)


def normalised(values: np.ndarray) -> np.ndarray:
    """[episodes, length, D] with a mean of 0 and a deviation of 1 in each dimension."""
    return np.asarray((values - values.mean((0, 1))) / values.std((0, 1)), np.float32)
