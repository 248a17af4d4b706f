"""Makes environments by their Gymnasium id."""

import contextlib
from collections.abc import Mapping
from typing import Any

import gymnasium

from trackway.errors import TrackwayError
from train.envs.maze import GoalMaze


def make_env(env_id: str, options: Mapping[str, Any] | None = None) -> gymnasium.Env:
    if env_id not in gymnasium.registry:
        with contextlib.suppress(ModuleNotFoundError):
            import ogbench  # noqa: F401 - registers its environments
    try:
        env = gymnasium.make(env_id, disable_env_checker=True, **(options or {}))
    except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
        raise TrackwayError(
            f"Cannot make the environment '{env_id}': {error} Give a Gymnasium id, "
            "as `module:id` if a package registers it."
        ) from None
    if env.spec is None or env.spec.max_episode_steps is None:
        raise TrackwayError(
            f"'{env_id}' has no time limit, so an episode might never end. "
            "Set `eval.env_options.max_episode_steps`."
        )
    return GoalMaze(env) if hasattr(env.unwrapped, "maze_map") else env
