"""Scores a policy in its environments, and writes `eval.json` with pictures and videos."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trackway.errors import TrackwayError
from trackway.extras import require
from trackway.files import read_json, write_json
from trackway.trees import flatten
from train.envs.config import EnvConfig, EvalConfig

EVAL_FILE = "eval.json"

_Z_95 = 1.959964
_LOGGED = (
    *("return", "success", "length", "best_reward", "score", "score_std"),
    *("coverage", "training_coverage", "joint_error", "reward", "reward_terms", "terminations"),
)

MakePolicy = Callable[[str], Any]  # for a dataset's name


class Evaluator:
    """False if the config names no environment."""

    def __init__(self, config: EvalConfig, spec: Any) -> None:
        self._config = config
        self._envs: dict[str, EnvConfig] = dict(config.envs)
        names = list(spec.structure.layouts)
        if config.env:
            self._envs[config.dataset or spec.default_dataset or ""] = config
        for dataset, env in self._envs.items():
            if dataset not in names or not env.env:
                raise TrackwayError(
                    f"Give each environment an `env` and the dataset whose units it has, in "
                    f"`eval.dataset` or as its key in `eval.envs`: {', '.join(names)}."
                )
        self.simulators: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._envs)

    def check_fits(self, make_policy: MakePolicy) -> None:
        for dataset in self._envs:
            policy = make_policy(dataset)
            self._simulator(dataset, policy).check_fits(policy)

    def evaluate(
        self,
        make_policy: MakePolicy,
        folder: Path,
        step: int | None,
        further: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        results = {}
        for dataset, env in self._envs.items():
            policy = make_policy(dataset)
            simulator = self._simulator(dataset, policy)
            rollouts = list(simulator.roll_out(policy))
            results[dataset] = {"env": env.env, **score(rollouts, env.score_range)}
            if maze := simulator.maze:
                visited = np.vstack([rollout.positions for rollout in rollouts])
                results[dataset]["coverage"] = maze.coverage(maze.cells_of(visited))
            suffix = f"-{dataset}" if len(self._envs) > 1 else ""
            _illustrate(simulator, rollouts, results[dataset], folder, suffix)
        result = _combined(results) if len(results) > 1 else results.popitem()[1]
        write_json(folder / EVAL_FILE, result := {"step": step, **result, **(further or {})})
        return result

    def _simulator(self, dataset: str, policy: Any) -> Any:
        if dataset not in self.simulators:
            self.simulators[dataset] = require("train.envs.rollouts", "sim").Simulator(
                self._envs[dataset], self._config, policy.observation_fields
            )
        return self.simulators[dataset]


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


def latest_step(folder: Path) -> int | None:
    return read_json(folder / EVAL_FILE).get("step") if (folder / EVAL_FILE).exists() else None


def as_metrics(result: Mapping[str, Any]) -> dict[str, float]:
    parts = {"eval": result} | {f"eval/{n}": own for n, own in result.get("datasets", {}).items()}
    chosen = {p: {key: own[key] for key in _LOGGED if key in own} for p, own in parts.items()}
    return flatten(chosen)


def summary(result: Mapping[str, Any]) -> str:
    if "datasets" in result:
        return "; ".join(summary(own) for own in result["datasets"].values())
    figures = [
        "{} {:{form}} ({:{form}} to {:{form}})".format(
            name.replace("_", " "), result[name], *result[f"{name}_interval"], form=form
        )
        for name, form in (("success", ".0%"), ("joint_error", ".3f"), ("return", ".4g"))
        if name in result
    ]
    return f"{result['env']}: {', '.join(figures)} over {result['episodes']} episodes"


def _combined(results: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    shared = [key for key in ("return", "success") if all(key in r for r in results.values())]
    return {
        "episodes": sum(own["episodes"] for own in results.values()),
        **{key: float(np.mean([own[key] for own in results.values()])) for key in shared},
        "datasets": results,
    }


def _illustrate(
    simulator: Any, rollouts: Sequence[Any], result: dict[str, Any], folder: Path, suffix: str
) -> None:
    from train.envs import maze_plots, video

    result["files"] = []
    if simulator.maze:
        result["files"].append(f"rollouts{suffix}.png")
        maze_plots.draw_rollouts(
            simulator.maze, rollouts, summary(result), folder / result["files"][-1]
        )
    if frames := [frame for rollout in rollouts for frame in rollout.frames]:
        result["files"].append(f"video{suffix}.mp4")
        rate = max(10, simulator.frames_per_second / simulator.frame_every)
        video.write_video(folder / result["files"][-1], frames, rate)


def _success_rate(rollouts: Sequence[Any]) -> float:
    return float(np.mean([bool(rollout.success) for rollout in rollouts]))
