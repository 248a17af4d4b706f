"""Scores a policy in its environments, with pictures and videos, and keeps `eval.json`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trackway.errors import TrackwayError
from trackway.extras import needs_extra
from trackway.files import read_log, write_json
from trackway.trees import flatten
from train.envs.config import EnvConfig, EvalConfig
from train.envs.scores import score

log = logging.getLogger("trackway.train")

EVAL_FILE = "eval.json"

_LOGGED = (
    *("return", "success", "length", "best_reward", "score", "score_std"),
    *("coverage", "training_coverage", "reward", "reward_terms", "terminations"),
    *("joint_error", "joint_error_holding_still"),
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
            if not (layout := spec.structure.layouts[dataset]).stride.is_one:
                log.warning(
                    "The policy acts at %g Hz, and dataset '%s' was recorded at %g Hz. It takes one "
                    "action for each step of %s, so scores hold only if that runs at %g Hz.",
                    *(layout.fps, dataset, layout.stored_fps, env.env, layout.fps),
                )
        self.simulators: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._envs)

    def check_fits(self, make_policy: MakePolicy) -> None:
        for dataset in self._envs:
            policy = make_policy(dataset)
            self._simulator(dataset, policy).check_fits(policy)

    def evaluate(self, make_policy: MakePolicy, folder: Path) -> dict[str, Any]:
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
        return _combined(results) if len(results) > 1 else results.popitem()[1]

    def _simulator(self, dataset: str, policy: Any) -> Any:
        if dataset not in self.simulators:
            with needs_extra("sim"):
                from train.envs.rollouts import Simulator
            self.simulators[dataset] = Simulator(
                self._envs[dataset], self._config, policy.observation_fields, policy.longest_episode
            )
        return self.simulators[dataset]


def write_result(folder: Path, step: int | None, result: Mapping[str, Any]) -> dict[str, Any]:
    write_json(folder / EVAL_FILE, content := {"step": step, **result})
    return content


def latest_step(folder: Path) -> int | None:
    return read_log(folder / EVAL_FILE).get("step")


def as_metrics(result: Mapping[str, Any]) -> dict[str, float]:
    parts = {"eval": result} | {
        f"eval/{n}": scores for n, scores in result.get("datasets", {}).items()
    }
    logged = {
        p: {key: scores[key] for key in _LOGGED if key in scores} for p, scores in parts.items()
    }
    return flatten(logged)


def summary(result: Mapping[str, Any]) -> str:
    if "datasets" in result:
        return "; ".join(summary(scores) for scores in result["datasets"].values())
    figures = [
        "{} {:{form}} ({:{form}} to {:{form}})".format(
            name.replace("_", " "), result[name], *result[f"{name}_interval"], form=form
        )
        for name, form in (("success", ".0%"), ("joint_error", ".3f"), ("return", ".4g"))
        if name in result
    ]
    line = f"{result['env']}: {', '.join(figures)} over {result['episodes']} episodes"
    if (still := result.get("joint_error_holding_still")) is not None:
        line += f"; holding still has a joint error of {still:.3f}"
    return line


def _combined(results: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    shared = [key for key in ("return", "success") if all(key in r for r in results.values())]
    return {
        "episodes": sum(scores["episodes"] for scores in results.values()),
        **{key: float(np.mean([scores[key] for scores in results.values()])) for key in shared},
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
