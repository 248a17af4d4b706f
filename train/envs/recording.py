"""Records noisy oracle demonstrations, by default in a point maze and as a D4RL-style HDF5 file."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from trackway.errors import TrackwayError
from trackway.extras import needs_extra
from trackway.files import AnyPath, atomic_path
from trackway.progress import progress_bar
from train.envs import ogbench_recording
from train.envs.config import RecordConfig
from train.envs.maze import GoalMaze
from train.envs.maze_episodes import point_maze
from train.envs.registry import make_env


def record(config: RecordConfig, path: Path) -> int:
    """Write the episodes that `config` describes.

    Args:
        config: The environment, the sizes and the seed.
        path: A new file: npz if `config` has a `behaviour`, and otherwise HDF5.

    Returns:
        The number of steps in it.
    """
    if config.behaviour:
        return ogbench_recording.record(config, path)
    check_new_hdf5(path)
    if config.env == "quadruped":
        with needs_extra("sim"):
            from train.tracking import gaits
        return gaits.record(config, path)
    maze: GoalMaze = point_maze(config)
    fps = 1 / maze.maze.dt
    wandering = {"max_episode_steps": config.wander, "terminate_at_goal": False}
    env = make_env(config.env, wandering) if config.wander else maze
    columns: dict[str, list[np.ndarray]] = defaultdict(list)
    with progress_bar("Recording", config.episodes, unit="episode") as bar:
        for number in range(config.episodes):
            rng = np.random.default_rng([config.seed, number])
            for name, values in _episode(env, rng, config.noise).items():
                columns[name].append(
                    np.array(values, bool if name in ("terminals", "timeouts") else np.float32)
                )
            bar.update()
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as partial, h5py.File(partial, "w") as file:
        file.attrs.update(env=config.env, noise=config.noise, seed=config.seed, fps=fps)
        for name, episodes in columns.items():
            file[name] = np.concatenate(episodes)
        return len(file["actions"])


def check_new_hdf5(path: AnyPath) -> None:
    if path.suffix not in (".hdf5", ".h5"):
        raise TrackwayError(f"{path} would hold HDF5. End its name with .hdf5.")
    if path.exists():
        raise TrackwayError(f"{path} exists already. Delete it, or choose another name.")


def _episode(env: Any, rng: np.random.Generator, noise: float) -> dict[str, list]:
    start, goal = rng.choice(env.free_cells(), 2, replace=False)
    task = {"init_ij": tuple(start), "goal_ij": tuple(goal)}
    observation, _ = env.reset(seed=int(rng.integers(1 << 32)), options={"task_info": task})
    rows: dict[str, list] = defaultdict(list)
    is_over = False
    while not is_over:
        action = np.clip(env.oracle_direction() + rng.normal(0, noise, 2), -1, 1).astype(np.float32)
        following, reward, terminated, truncated, info = env.step(action)
        if info["success"] and not terminated:
            env.maze.set_goal(goal_xy=np.array(env.maze.ij_to_xy(rng.choice(env.free_cells()))))
            following["goal"] = np.array(env.maze.cur_goal_xy)
            reward = 0.0  # Wandering has no task.
        row = {"actions": action, "rewards": reward, "terminals": terminated, "timeouts": truncated}
        row |= {f"observations/{name}": value for name, value in observation.items()}
        row |= {f"next_observations/{name}": value for name, value in following.items()}
        for name, value in row.items():
            rows[name].append(value)
        observation, is_over = following, terminated or truncated
    return rows
