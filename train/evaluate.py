"""Scores a trained policy in a simulator: `python -m train.evaluate RUN`."""

import fnmatch
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trackway import buckets, flags
from trackway.config import parse
from trackway.errors import TrackwayError, run_command
from trackway.files import AnyPath, read_json
from train.envs import evaluation
from train.envs.config import EnvConfig, EvalConfig

# The last two tell a tracking run where its files have moved.
_MAY_CHANGE = ("eval.*", "execution.*", "env.model", "data.datasets.*.path")


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser(
        prog="python -m train.evaluate",
        description="Score a policy, and write eval.json into RUN. Defaults come from the run's config.",
        epilog="--config.eval.KEY=VALUE and --config.execution.KEY=VALUE change those settings.",
    )
    parser.add_argument("run", metavar="RUN", help="a run, or one checkpoint folder")
    parser.add_argument("--episodes", metavar="N", type=flags.positive_int)
    parser.add_argument("--env", metavar="ID", help="a Gymnasium id")
    parser.add_argument("--seed", metavar="N", help="the first episode's seed")
    parser.add_argument("--dataset", metavar="NAME", help="after a mixture, whose units to use")
    rest, overrides = flags.split_overrides(arguments)
    given = {
        name: value for name, value in vars(parser.parse_args(rest)).items() if value is not None
    }
    for key in overrides:
        if not any(fnmatch.fnmatchcase(key, pattern) for pattern in _MAY_CHANGE):
            raise TrackwayError(
                f"--config.{key} cannot change after training. These can: {', '.join(_MAY_CHANGE)}."
            )
    evaluate(buckets.as_path(given.pop("run")), given, overrides)


def evaluate(run: AnyPath, given: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    from trackway.policies import checkpoint  # JAX is slow to import, and --help does not need it.

    with checkpoint.open_checkpoint(run) as folder, tempfile.TemporaryDirectory() as scratch:
        saved = read_json(folder / checkpoint.CONFIG_FILE)
        spec = checkpoint.read_spec(folder)
        if spec.network.kind == "intention":
            evaluator = _tracking_evaluator(saved, given, overrides)
        else:
            chosen = {"eval": choose_environment(saved["eval"], given)}
            saved = flags.override(saved | chosen, overrides)
            evaluator = evaluation.Evaluator(parse(EvalConfig, saved["eval"]), spec)
        if not evaluator:
            raise TrackwayError(f"{run} names no environment. Pass one, such as --env Pendulum-v1.")

        def make_policy(dataset: str) -> Any:
            return checkpoint.load_policy(folder, dataset, saved.get("execution"))

        evaluator.check_fits(make_policy)
        out = Path(scratch) if buckets.is_remote(run) else run
        step = int(folder.name) if folder.name.isdigit() else None
        result = evaluation.write_result(out, step, evaluator.evaluate(make_policy, out))
        for path in Path(scratch).iterdir():
            buckets.copy_file(path, run / path.name)
    parts = result.get("datasets", {"": result}).values()
    files = [evaluation.EVAL_FILE, *(name for part in parts for name in part["files"])]
    print(evaluation.summary(result))
    print(f"Wrote {', '.join(files)} in {run}")
    return result


def _tracking_evaluator(
    saved: dict[str, Any], given: dict[str, Any], overrides: dict[str, Any]
) -> Any:
    from train import ppo

    if others := given.keys() & {"env", "dataset"}:
        raise TrackwayError(
            f"A tracking policy is scored on its run's held-out clips. Drop --{min(others)}."
        )
    values = flags.override(saved | {"eval": saved["eval"] | given}, overrides)
    return ppo.open_task(parse(ppo.PPOConfig, values))[1]


def choose_environment(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """--dataset picks one of a mixture's environments, and another --env drops the old one's options."""
    settings = saved | saved["envs"].get(given.get("dataset"), {})
    if given.get("env", settings["env"]) != settings["env"]:
        settings = {key: value for key, value in settings.items() if key not in vars(EnvConfig())}
    return settings | ({"envs": {}} if given.keys() & {"env", "dataset"} else {}) | given


if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
