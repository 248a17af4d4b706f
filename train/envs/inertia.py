"""A point maze whose point has inertia, so that an action is a force and not the next step."""

import re
from typing import Any

import gymnasium
import numpy as np

from train.envs.maze import POINT_STEP, GoalMaze

_ID = re.compile(r"(pointmaze-\w+)-inertia(-v0)")
_KEPT = 0.9  # the share of the velocity that outlasts a step
_ORACLE_GAIN = 2.0


def without_inertia(env_id: str) -> str:
    """OGBench's id for one such as `pointmaze-large-inertia-v0`. Any other comes back as it is."""
    return _ID.sub(r"\1\2", env_id) if _ID.fullmatch(env_id) else env_id


class InertialMaze(GoalMaze):
    """Also observes `velocity`, which moves a tenth of the way to the action at each step.

    A wall takes away the part of the velocity that it stops.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._velocity = np.zeros(2)
        spaces: Any = self.observation_space
        velocity = gymnasium.spaces.Box(-1, 1, (2,), np.float64)
        self.observation_space = gymnasium.spaces.Dict({**spaces, "velocity": velocity})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = super().reset(seed=seed, options=options)
        self._velocity = np.zeros(2)
        return observation | {"velocity": self._velocity}, info

    def step(self, action: Any) -> Any:
        before, velocity = self.maze.get_xy(), _KEPT * self._velocity + (1 - _KEPT) * action
        observation, *rest = super().step(velocity)
        moved = (self.maze.get_xy() - before) / POINT_STEP
        self._velocity = np.clip(moved, np.minimum(velocity, 0), np.maximum(velocity, 0))
        return observation | {"velocity": self._velocity}, *rest

    def oracle_direction(self) -> np.ndarray:
        """The force that turns the velocity towards the oracle's subgoal."""
        direction = super().oracle_direction()
        return direction + _ORACLE_GAIN * (direction - self._velocity)
