"""Records demonstrations as a raw file: `trackway record OUT.hdf5`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trackway import checkpoints, flags
from trackway.config import parse
from trackway.errors import TrackwayError, run_command
from trackway.extras import needs_extra
from train.envs.config import EvalConfig, RecordConfig, RolloutConfig
from train.envs.imports import check_may_import
from train.evaluate import choose_environment

_FOR_THE_ORACLE = {"noise", "wander", "behaviour", "steps"}
_FOR_A_POLICY = {"dataset", "only_successful", "max_attempts", "images"}


def main(arguments: Sequence[str]) -> None:
    usual = RecordConfig()
    parser = flags.Parser(
        prog="python -m train.record",
        description="Record one of OGBench's noisy oracles, or a policy.",
    )
    parser.add_argument("out", help="the HDF5 file to write, or with --behaviour the npz file")
    parser.add_argument("--env", help=f"a Gymnasium id (default: {usual.env}, or the run's)")
    parser.add_argument(
        "--episodes", help=f"default: {usual.episodes}, or {RolloutConfig.episodes} of a policy"
    )
    parser.add_argument("--seed", help="fixes starts, goals and noise")
    oracle = parser.add_argument_group("the oracle")
    oracle.add_argument(
        "--noise", help=f"the deviation of each action's (default: {usual.noise}; 0.1 in play)"
    )
    oracle.add_argument("--wander", metavar="STEPS", help="take goal after goal, with no reward")
    oracle.add_argument(
        "--behaviour",
        help="one of OGBench's datasets, at its published size: navigate, stitch or play",
    )
    oracle.add_argument("--steps", help="in each episode of a --behaviour")
    policy = parser.add_argument_group("a policy")
    policy.add_argument("--policy", metavar="RUN", help="a run, or one checkpoint folder")
    policy.add_argument("--dataset", metavar="NAME", help="after a mixture, whose units to use")
    policy.add_argument(
        "--only-successful", action="store_true", help="play until --episodes have succeeded"
    )
    policy.add_argument(
        "--max-attempts", metavar="N", help="but at most N (default: ten times --episodes)"
    )
    policy.add_argument("--images", action="store_true", help="also keep the rendered frames")
    flags.add_plugin_flag(parser)
    options = {name: value for name, value in vars(parser.parse_args(arguments)).items() if value}
    flags.import_plugins(options.pop("plugin", None))
    out, run = options.pop("out"), options.pop("policy", None)
    if misplaced := options.keys() & (_FOR_THE_ORACLE if run else _FOR_A_POLICY):
        flag = min(misplaced).replace("_", "-")
        raise TrackwayError(f"--{flag} {'does not go with' if run else 'needs'} --policy. Drop it.")
    if run:
        _record_policy(run, out, options)
        return
    config = parse(RecordConfig, options)
    with needs_extra("sim"):
        from train.envs.recording import record
    steps = record(config, Path(out))
    print(f"{out} holds {config.episodes:,} episodes, {steps:,} steps.")
    if config.behaviour and config.episodes >= 10:
        print(f"Its -val.npz holds {config.episodes // 10:,} more, for validation.")


def _record_policy(run: str, out: str, options: dict[str, Any]) -> None:
    saved = checkpoints.read_config(checkpoints.find_checkpoint(run))["eval"]
    if "envs" not in saved:
        raise TrackwayError(f"{run} tracks clips, in no Gymnasium environment. Give another run.")
    environment: dict[str, Any] = {
        name: options.pop(name) for name in ("env", "dataset") if name in options
    }
    env = parse(EvalConfig, choose_environment(saved, environment))
    config = parse(RolloutConfig, options | {"path": out})
    check_may_import([env.env], environment)
    with needs_extra("sim"):
        from train.envs.policy_recording import record_policy
    record_policy(run, env, config)


if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
