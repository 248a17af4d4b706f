"""Records demonstrations as a raw file: `python -m train.record OUT.hdf5`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trackway import flags
from trackway.config import parse
from trackway.errors import TrackwayError, run_command
from trackway.extras import require
from trackway.files import read_json
from train.envs.config import EvalConfig, RecordConfig, RolloutConfig
from train.evaluate import choose_environment

_FOR_THE_ORACLE, _FOR_A_POLICY = {"noise", "wander"}, {"dataset", "only_successful", "images"}


def main(arguments: Sequence[str]) -> None:
    usual = RecordConfig()
    parser = flags.Parser(
        prog="python -m train.record",
        description="Record a point maze's noisy oracle, or a policy.",
    )
    parser.add_argument("out", help="the HDF5 file to write")
    parser.add_argument("--env", help=f"a Gymnasium id (default: {usual.env}, or the run's)")
    parser.add_argument(
        "--episodes", help=f"default: {usual.episodes}, or {RolloutConfig.episodes} of a policy"
    )
    parser.add_argument("--seed", help="fixes starts, goals and noise")
    oracle = parser.add_argument_group("the oracle")
    oracle.add_argument("--noise", help=f"the deviation of each action's (default: {usual.noise})")
    oracle.add_argument("--wander", metavar="STEPS", help="take goal after goal, with no reward")
    policy = parser.add_argument_group("a policy")
    policy.add_argument("--policy", metavar="RUN", help="a run, or one checkpoint folder")
    policy.add_argument("--dataset", metavar="NAME", help="after a mixture, whose units to use")
    policy.add_argument("--only-successful", action="store_true")
    policy.add_argument("--images", action="store_true", help="also keep the rendered frames")
    given = {name: value for name, value in vars(parser.parse_args(arguments)).items() if value}
    out, run = given.pop("out"), given.pop("policy", None)
    if misplaced := given.keys() & (_FOR_THE_ORACLE if run else _FOR_A_POLICY):
        flag = min(misplaced).replace("_", "-")
        raise TrackwayError(f"--{flag} {'does not go with' if run else 'needs'} --policy. Drop it.")
    if run:
        _record_policy(run, out, given)
        return
    config = parse(RecordConfig, given)
    steps = require("train.envs.recording", "sim").record(config, Path(out))
    print(f"{out} holds {config.episodes:,} episodes, {steps:,} steps.")


def _record_policy(run: str, out: str, given: dict[str, Any]) -> None:
    from trackway.policies import checkpoint

    saved = read_json(checkpoint.find_checkpoint(run) / checkpoint.CONFIG_FILE)["eval"]
    if "envs" not in saved:
        raise TrackwayError(f"{run} tracks clips, in no Gymnasium environment. Give another run.")
    chosen: dict[str, Any] = {name: given.pop(name) for name in ("env", "dataset") if name in given}
    env = parse(EvalConfig, choose_environment(saved, chosen))
    config = parse(RolloutConfig, given | {"path": out})
    require("train.envs.policy_recording", "sim").record_policy(run, env, config)


if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
