"""Means over episodes, with their 95% intervals."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

_Z_95 = 1.959964


def score(rollouts: Sequence[Any], score_range: tuple[float, float] | None) -> dict[str, Any]:
    returns = np.array([sum(rollout.rewards) for rollout in rollouts])
    result = {
        "episodes": len(rollouts),
        **with_interval("return", returns),
        "return_std": float(returns.std()),
        **with_interval("best_reward", [max(rollout.rewards) for rollout in rollouts]),
        "length": float(np.mean([len(rollout.rewards) for rollout in rollouts])),
    }
    if score_range:
        scores = 100 * (returns - score_range[0]) / (score_range[1] - score_range[0])
        result |= with_interval("score", scores) | {"score_std": float(scores.std())}
    if any(rollout.success is not None for rollout in rollouts):
        result["success"] = _success_rate(rollouts)
        result["success_interval"] = wilson_interval(result["success"], len(rollouts))
    if tasks := sorted({rollout.task for rollout in rollouts} - {None}):
        result["success_by_task"] = {
            str(task): _success_rate([rollout for rollout in rollouts if rollout.task == task])
            for task in tasks
        }
    return result


def with_interval(name: str, values: Any) -> dict[str, Any]:
    """The mean and its 95% interval, by the bootstrap: returns are seldom near normal."""
    values = np.asarray(values, float)
    means = np.random.default_rng(0).choice(values, (2000, len(values))).mean(axis=1)
    interval = np.quantile(means, [0.025, 0.975]).tolist()
    return {name: float(values.mean()), f"{name}_interval": interval}


def wilson_interval(rate: float, count: int) -> list[float]:
    """95%. Unlike the normal approximation, it is not empty at rates of 0 and 1."""
    pull = _Z_95**2 / count
    centre = (rate + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return [max(0.0, centre - reach), min(1.0, centre + reach)]


def _success_rate(rollouts: Sequence[Any]) -> float:
    return float(np.mean([bool(rollout.success) for rollout in rollouts]))
