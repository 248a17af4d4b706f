"""OGBench's play episodes: its arm follows noisy plans to one random target after another."""

from collections import defaultdict
from typing import Any

import numpy as np

from trackway.errors import TrackwayError
from trackway.progress import progress_bar
from train.envs.config import RecordConfig
from train.envs.registry import make_env

_NOISE_SMOOTHING = 0.5
# By the number of cubes: the range of an episode's chance that a cube's target is on another.
_STACKING = {1: (0.0, 0.0), 2: (0.0, 0.25), 3: (0.05, 0.35), 4: (0.1, 0.5), 8: (0.0, 0.35)}
_MOST_ATTEMPTS = 100  # at one episode of the scene


def collect(config: RecordConfig, count: int, steps: int) -> dict[str, np.ndarray]:
    """Play `count` episodes of `steps` steps. Each depends only on the seed and its number.

    Returns:
        OGBench's arrays, each [count, steps, ...], without `terminals`.
    """
    with make_env(config.env) as plain:
        is_arm = hasattr(plain.unwrapped, "set_new_target")
        if not is_arm or len(plain.observation_space.shape or ()) != 1:
            raise TrackwayError(
                f"'{config.env}' has no play oracle to record. Set `env` to one of OGBench's arms "
                "that observes state, such as cube-single-v0 or scene-v0."
            )
    options = {"mode": "data_collection", "terminate_at_goal": False}
    columns: dict[str, np.ndarray] = {}
    with (
        make_env(config.env, options) as env,
        progress_bar("Recording", count, unit="episode") as bar,
    ):
        for number in range(count):
            rng = np.random.default_rng([config.seed, number])
            for name, values in _sound_episode(env, rng, config.noise, steps).items():
                if name not in columns:
                    columns[name] = np.empty((count, *values.shape), values.dtype)
                columns[name][number] = values
            bar.update()
    return columns


def _sound_episode(env: Any, rng: np.random.Generator, noise: float, steps: int) -> dict[str, Any]:
    """OGBench plays the scene again if the cube left the camera's view, other than in the drawer."""
    for _ in range(_MOST_ATTEMPTS):
        episode = _episode(env, rng, noise, steps)
        if not _is_scene(env.unwrapped):
            return episode
        y, z = episode["qpos"][:, 15:17].T
        is_in_drawer = (z >= 0.06) & (z <= 0.08)
        if not ((y >= 0.29) | ((y <= -0.3) & ~is_in_drawer)).any():
            return episode
    raise TrackwayError(
        f"The cube left the scene in {_MOST_ATTEMPTS} episodes in a row. Lower `noise` or `steps`."
    )


def _episode(env: Any, rng: np.random.Generator, noise: float, steps: int) -> dict[str, Any]:
    simulator, rows = env.unwrapped, defaultdict(list)
    is_cubes = hasattr(simulator, "_num_cubes") and not _is_scene(simulator)
    stacking = rng.uniform(*_STACKING[simulator._num_cubes]) if is_cubes else 0.5
    observation, info = env.reset(seed=int(rng.integers(1 << 32)))
    with env.episode_generator():  # The oracles draw from NumPy's global generator too.
        oracle = _oracle(env, noise, observation, info)
        for _ in range(steps):
            action = np.clip(oracle.select_action(observation, info), -1, 1)
            rows["observations"].append(observation)
            rows["actions"].append(action)
            observation, *_, info = simulator.step(action)
            for name in ("qpos", "qvel", "button_states"):
                if f"prev_{name}" in info:
                    rows[name].append(info[f"prev_{name}"])
            if oracle.done:
                oracle = _oracle(env, noise, *simulator.set_new_target(p_stack=stacking))
    return {
        name: np.array(values, np.int64 if name == "button_states" else np.float32)
        for name, values in rows.items()
    }


def _oracle(env: Any, noise: float, observation: np.ndarray, info: dict[str, Any]) -> Any:
    """With a plan for the target that `info` names."""
    from ogbench.manipspace.oracles.plan import button_plan, cube_plan, drawer_plan, window_plan

    kind = {
        "cube": cube_plan.CubePlanOracle,
        "button": button_plan.ButtonPlanOracle,
        "drawer": drawer_plan.DrawerPlanOracle,
        "window": window_plan.WindowPlanOracle,
    }[info["privileged/target_task"]]
    is_puzzle = not hasattr(env.unwrapped, "_num_cubes")
    options = {"gripper_always_closed": True} if is_puzzle else {}
    oracle = kind(env=env, noise=noise, noise_smoothing=_NOISE_SMOOTHING, **options)
    oracle.reset(observation, info)
    return oracle


def _is_scene(simulator: Any) -> bool:
    return hasattr(simulator, "_target_drawer_pos")
