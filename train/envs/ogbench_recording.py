"""Records one of OGBench's datasets, in the npz files that OGBench publishes."""

from pathlib import Path
from typing import Any

import numpy as np

from trackway.errors import TrackwayError
from trackway.files import atomic_file
from train.envs import maze_episodes, play_episodes
from train.envs.config import RecordConfig


def record(config: RecordConfig, path: Path) -> int:
    """Write `path`, and a tenth as many episodes again to its `-val.npz`.

    Args:
        config: Its `behaviour`, environment, sizes, noise and seed.
        path: The file for training.

    Returns:
        The number of rows in `path`. Each has float32 `observations`, `actions`, `qpos` and `qvel`,
        any `button_states`, and `terminals`, which marks an episode's last row.
    """
    val_path = path.with_name(f"{path.stem}-val.npz")
    if path.suffix != ".npz" or path.stem.endswith("-val"):
        raise TrackwayError(
            f"{path} would hold OGBench's training arrays. End its name with .npz, without -val."
        )
    for taken in filter(Path.exists, (path, val_path)):
        raise TrackwayError(f"{taken} exists already. Delete it, or choose another name.")
    count, steps = config.episodes + config.episodes // 10, config.steps or 0
    collect = play_episodes.collect if config.behaviour == "play" else maze_episodes.collect
    columns = collect(config, count, steps)
    columns["terminals"] = np.tile(np.arange(steps) == steps - 1, (count, 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    # The training file comes last, since it marks the recording as whole.
    for target, part in ((val_path, slice(config.episodes, None)), (path, slice(config.episodes))):
        arrays: Any = {k: v[part].reshape(-1, *v.shape[2:]) for k, v in columns.items()}
        if len(arrays["terminals"]):
            with atomic_file(target) as file:
                np.savez(file, **arrays)
    return config.episodes * steps
