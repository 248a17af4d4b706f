"""The steps that every loader stores: a fixed camera's view of things that move.

The other benchmarks' frames are unrelated pictures, which would deny video its advantage.
"""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.peers.source import Source, write_source
from benchmarks.workload import ACTION, IMAGE_EPISODE, SIDE, STATE, photographs

OBJECTS, OBJECT_SIDE = 2, 80
NOISE = 1.0  # the sensor's, in levels of 255


def film(pictures: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An episode in which pieces of the later pictures circle over the first."""
    frames = np.repeat(pictures[:1], IMAGE_EPISODE, axis=0)
    middle = (SIDE - OBJECT_SIDE) / 2
    for picture in pictures[1:]:
        # Never at rest, so that the check can tell each frame from its neighbours.
        angles = rng.uniform(0, 2 * np.pi) + rng.uniform(0.05, 0.1) * np.arange(IMAGE_EPISODE)
        radius = rng.uniform(0.5, 0.9) * middle
        corners = (middle + radius * np.stack([np.sin(angles), np.cos(angles)], 1)).astype(int)
        piece = picture[:OBJECT_SIDE, :OBJECT_SIDE]
        for frame, (top, left) in zip(frames, corners, strict=True):
            frame[top : top + OBJECT_SIDE, left : left + OBJECT_SIDE] = piece
    noise = NOISE * rng.standard_normal((*frames.shape[:3], 1), np.float32)
    return np.clip(np.rint(frames + noise), 0, 255).astype(np.uint8)


def write_footage(folder: Path, episodes: int, config: dict[str, Any]) -> Source:
    """Arrays for the peers, and the same steps as a robomimic file for `trackway convert`."""
    rng = np.random.default_rng(0)
    scenes = photographs(episodes * (1 + OBJECTS)).reshape(episodes, -1, SIDE, SIDE, 3)
    arrays = {"image": np.stack([film(pictures, rng) for pictures in scenes])}
    for name, size in (("state", STATE), ("action", ACTION)):
        # Far from standard units, so that a loader that skips normalising is caught.
        arrays[name] = rng.normal(3, 2, (episodes, IMAGE_EPISODE, size)).astype(np.float32)
    source = write_source(folder, config, arrays)
    keys = {"image": "obs/camera", "state": "obs/state", "action": "actions"}
    with h5py.File(source.robomimic_file, "w") as file:
        for episode in range(episodes):
            for name, key in keys.items():
                file[f"data/demo_{episode}/{key}"] = arrays[name][episode]
    return source
