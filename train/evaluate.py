"""Scores a trained policy in a simulator: `trackway evaluate RUN`."""

import fnmatch
import sys
from collections.abc import Sequence
from typing import Any

from trackway import buckets, checkpoints, flags
from trackway.config import parse
from trackway.errors import TrackwayError, run_command
from trackway.files import AnyPath
from train.envs import evaluation
from train.envs.config import EnvConfig, EvalConfig
from train.envs.imports import check_may_import
from train.runs.results import writing_to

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
    flags.add_plugin_flag(parser)
    rest, overrides = flags.split_overrides(arguments)
    options = {
        name: value for name, value in vars(parser.parse_args(rest)).items() if value is not None
    }
    for key in overrides:
        if not any(fnmatch.fnmatchcase(key, pattern) for pattern in _MAY_CHANGE):
            raise TrackwayError(
                f"--config.{key} cannot change after training. These can: {', '.join(_MAY_CHANGE)}."
            )
    flags.import_plugins(options.pop("plugin", None))
    evaluate(buckets.as_path(options.pop("run")), options, overrides)


def evaluate(run: AnyPath, options: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    from trackway.policies import checkpoint  # JAX is slow to import, and --help does not need it.
    from trackway.policies.networks.intention import TrackingNetwork

    with checkpoints.open_checkpoint(run) as folder:
        with checkpoints.naming_earlier(run):
            checkpoints.verify_checksums(folder, checkpoints.POLICY_PARTS)
            saved = checkpoints.read_config(folder)
        spec = checkpoint.read_spec(folder)
        if isinstance(spec.build_network(), TrackingNetwork):
            evaluator = _tracking_evaluator(saved, options, overrides)
        else:
            environment = {"eval": choose_environment(saved["eval"], options)}
            overrides = flags.typed(overrides, EvalConfig, "eval.")
            saved = flags.override(saved | environment, overrides)
            config = parse(EvalConfig, saved["eval"])
            check_may_import(
                [env.env for env in (config, *config.envs.values())], [options, overrides]
            )
            evaluator = evaluation.Evaluator(config, spec)
        if not evaluator:
            raise TrackwayError(f"{run} names no environment. Pass one, such as --env Pendulum-v1.")

        def make_policy(dataset: str) -> Any:
            return checkpoint.load_policy(folder, dataset, saved.get("execution"))

        evaluator.check_fits(make_policy)
        step = int(folder.name) if folder.name.isdigit() else None
        with writing_to(run) as out:
            result = evaluation.write_result(out, step, evaluator.evaluate(make_policy, out))
            print(evaluation.summary(result))
    parts = result.get("datasets", {"": result}).values()
    files = [evaluation.EVAL_FILE, *(name for part in parts for name in part["files"])]
    print(f"Wrote {', '.join(files)} in {run}")
    return result


def _tracking_evaluator(
    saved: dict[str, Any], options: dict[str, Any], overrides: dict[str, Any]
) -> Any:
    from train import ppo

    if others := options.keys() & {"env", "dataset"}:
        raise TrackwayError(
            f"A tracking policy is scored on its run's held-out clips. Drop --{min(others)}."
        )
    # Callbacks watch training alone, so their kinds need not be registered here.
    saved = saved | {"eval": saved["eval"] | options, "callbacks": []}
    values = flags.override(saved, flags.typed(overrides, ppo.PPOConfig))
    config = parse(ppo.PPOConfig, values)
    check_may_import([recording.env for recording in config.record.values()], overrides)
    return ppo.open_task(config)[1]


def choose_environment(saved: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """--dataset picks one of a mixture's environments, and another --env drops the old one's options."""
    settings = saved | saved["envs"].get(options.get("dataset"), {})
    if options.get("env", settings["env"]) != settings["env"]:
        settings = {key: value for key, value in settings.items() if key not in vars(EnvConfig())}
    return settings | ({"envs": {}} if options.keys() & {"env", "dataset"} else {}) | options


if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
