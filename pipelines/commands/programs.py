"""`trackway train`, `evaluate` and `record`, which run the modules of the `train` package."""

import os
import runpy
import sys
from collections.abc import Sequence

from trackway import flags

TRAINERS = {
    "bc": "behaviour cloning, from state and cameras",
    "tseq": "a multiscale planner, which can learn from data without actions",
    "gciql": "goal-conditioned IQL: offline RL towards any goal, from data without rewards",
    "skills": "a skill VAE with its prior",
    "supe": "SUPE: online RL over skills, with offline data",
    "spirl": "SPiRL: online RL over skills, held near their prior",
    "ppo": "intention PPO: a body that tracks motion capture",
}
SUMMARIES = {
    "train": "Train a policy",
    "evaluate": "Score a trained policy in a simulator",
    "record": "Record a point maze's oracle, or a policy",
}


def run(command: str, arguments: Sequence[str]) -> None:
    """As `python -m train.NAME` does, but a `train.py` in the working folder hides nothing."""
    name, typed = command, f"trackway {command}"
    if command == "train":
        name, arguments = _trainer(arguments[:1]), arguments[1:]
        typed += f" {name}"
    here, before = os.getcwd(), (sys.path[:], sys.argv[:])
    # Last, so that the user's own modules can be imported, but never in place of ours.
    if not os.path.isfile(os.path.join(here, "trackway", "__init__.py")):
        sys.path[:] = [*(entry for entry in sys.path if entry not in ("", here)), here]
    sys.argv[1:] = arguments
    token = flags.INVOKED_AS.set(typed)
    try:
        runpy.run_module(f"train.{name}", run_name="__main__", alter_sys=True)
    finally:
        flags.INVOKED_AS.reset(token)
        sys.path[:], sys.argv[:] = before


def _trainer(words: Sequence[str]) -> str:
    parser = flags.Parser(
        prog="trackway train",
        description="Train a policy. `trackway train TRAINER --help` lists the flags.",
    )
    trainers = parser.add_subparsers(dest="trainer", metavar="TRAINER", required=True)
    for name, summary in TRAINERS.items():
        trainers.add_parser(name, help=summary)
    return parser.parse_args(words or ["--help"]).trainer
