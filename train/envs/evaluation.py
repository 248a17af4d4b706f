"""Runs a policy in a simulator on fixed seeds, and writes `eval.json`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trackway.errors import TrackwayError, require
from trackway.files import read_json, write_json
from train.envs.config import EvalConfig

EVAL_FILE = "eval.json"
PICTURE_FILE = "rollouts.png"


@dataclasses.dataclass
class Rollout:
    total_reward: float = 0.0
    length: int = 0
    success: bool | None = None  # None where the environment does not say
    task: int | None = None
    positions: list[np.ndarray] = dataclasses.field(default_factory=list)  # in a maze
    goal: np.ndarray | None = None


class Simulator:
    def __init__(self, config: EvalConfig) -> None:
        self._config = config
        self._env = require("train.envs.registry", "sim").make_env(config.env, config.env_options)
        self._maze = getattr(self._env, "maze", None)

    def check_fits(self, policy: Any) -> None:
        """Take one step, so that a mismatch shows before training and not after."""
        observation, _ = self._env.reset(seed=self._config.seed)
        try:
            self._fit_action(policy.act(observation))
        except TrackwayError as error:
            raise TrackwayError(f"'{self._config.env}' does not fit the policy. {error}") from None

    def evaluate(self, policy: Any, folder: Path, step: int | None) -> dict[str, Any]:
        config = self._config
        rollouts = [self._roll_out(policy, config.seed + n) for n in range(config.episodes)]
        returns = [rollout.total_reward for rollout in rollouts]
        result: dict[str, Any] = {
            "env": config.env,
            "step": step,
            "episodes": len(rollouts),
            "return": float(np.mean(returns)),
            "return_std": float(np.std(returns)),
            "length": float(np.mean([rollout.length for rollout in rollouts])),
        }
        if any(rollout.success is not None for rollout in rollouts):
            result["success"] = _success_rate(rollouts)
        if self._maze:
            from train.envs.maze import draw_rollouts

            result["success_by_task"] = {
                str(task): _success_rate([rollout for rollout in rollouts if rollout.task == task])
                for task in sorted({rollout.task or 0 for rollout in rollouts})
            }
            draw_rollouts(self._env, rollouts, summary(result), folder / PICTURE_FILE)
        write_json(folder / EVAL_FILE, result)
        return result

    def _roll_out(self, policy: Any, seed: int) -> Rollout:
        observation, info = self._env.reset(seed=seed)
        policy.reset(seed=seed)
        rollout = Rollout(task=info.get("task"), goal=observation["goal"] if self._maze else None)
        is_over = False
        while not is_over:
            if self._maze:
                rollout.positions.append(self._maze.get_xy())
            action = self._fit_action(policy.act(observation))
            observation, reward, terminated, truncated, info = self._env.step(action)
            rollout.total_reward += float(reward)
            rollout.length += 1
            if (success := info.get("success", info.get("is_success"))) is not None:
                rollout.success = bool(rollout.success or success)
            is_over = terminated or truncated
        return rollout

    def _fit_action(self, action: Any) -> Any:
        space = self._env.action_space
        if space.shape is None:
            return action
        if isinstance(action, dict) or np.size(action) != np.prod(space.shape):
            given = list(action) if isinstance(action, dict) else f"{np.size(action)} values"
            raise TrackwayError(f"The policy gives {given}, and the environment takes {space}.")
        if hasattr(space, "low"):
            return np.clip(action.reshape(space.shape), space.low, space.high).astype(space.dtype)
        return int(np.clip(np.rint(action.item()), space.start, space.start + space.n - 1))


def choose_dataset(config: EvalConfig, names: Sequence[str]) -> str:
    if config.dataset is None and len(names) == 1:
        return names[0]
    if config.dataset is None or config.dataset not in names:
        raise TrackwayError(
            f"Set `eval.dataset` to the dataset whose units '{config.env}' has: {', '.join(names)}."
        )
    return config.dataset


def latest_step(folder: Path) -> int | None:
    return read_json(folder / EVAL_FILE).get("step") if (folder / EVAL_FILE).exists() else None


def as_metrics(result: Mapping[str, Any]) -> dict[str, float]:
    return {f"eval/{key}": result[key] for key in ("return", "success", "length") if key in result}


def summary(result: Mapping[str, Any]) -> str:
    success = f"success {result['success']:.0%}, " if "success" in result else ""
    return f"{result['env']}: {success}return {result['return']:.4g} over {result['episodes']} episodes"


def _success_rate(rollouts: Sequence[Rollout]) -> float:
    return float(np.mean([bool(rollout.success) for rollout in rollouts]))
