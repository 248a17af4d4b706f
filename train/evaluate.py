"""Scores a trained policy in a simulator: `python -m train.evaluate RUN`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from trackway import flags
from trackway.config import parse
from trackway.errors import TrackwayError, run_command
from trackway.files import read_json
from train.envs import evaluation
from train.envs.config import EvalConfig


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser(
        prog="python -m train.evaluate",
        description="Score a policy, and write eval.json into RUN. Defaults come from the run's config.",
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="a run, or one checkpoint folder")
    parser.add_argument("--episodes", metavar="N", type=flags.positive_int)
    parser.add_argument("--env", metavar="ID", help="a Gymnasium id")
    parser.add_argument("--seed", metavar="N", help="the first episode's seed")
    parser.add_argument("--dataset", metavar="NAME", help="after a mixture, whose units to use")
    given = {
        name: value
        for name, value in vars(parser.parse_args(arguments)).items()
        if value is not None
    }
    run = given.pop("run").expanduser()

    from trackway.policies import checkpoint  # JAX is slow to import, and --help does not need it.

    folder = checkpoint.find_checkpoint(run)
    saved = read_json(folder / checkpoint.CONFIG_FILE).get("eval", {})
    if given.get("env", saved.get("env")) != saved.get("env"):
        saved.pop("env_options", None)
    config = parse(EvalConfig, saved | given)
    if config.env is None:
        raise TrackwayError(f"{run} names no environment. Pass one, such as --env Pendulum-v1.")
    policy = checkpoint.load_policy(folder, config.dataset)
    simulator = evaluation.Simulator(config)
    simulator.check_fits(policy)
    result = simulator.evaluate(policy, run, int(folder.name) if folder.name.isdigit() else None)
    print(evaluation.summary(result))
    pictures = [run / evaluation.PICTURE_FILE] if "success_by_task" in result else []
    print("Wrote", " and ".join(map(str, [run / evaluation.EVAL_FILE, *pictures])))


if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
