"""Records point-maze demonstrations as a raw file: `python -m train.record OUT.hdf5`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from trackway import flags
from trackway.config import parse
from trackway.errors import require, run_command
from train.envs.config import RecordConfig


def main(arguments: Sequence[str]) -> None:
    defaults = RecordConfig()
    parser = flags.Parser(
        prog="python -m train.record", description="Record a point maze's noisy oracle."
    )
    parser.add_argument("out", type=Path, help="the HDF5 file to write")
    for name, text in (
        ("env", "an OGBench point maze"),
        ("episodes", "how many to record"),
        ("noise", "the deviation of the noise on each action"),
        ("seed", "fixes starts, goals and noise"),
    ):
        parser.add_argument(
            f"--{name}", default=getattr(defaults, name), help=f"{text} (default: %(default)s)"
        )
    values = vars(parser.parse_args(arguments))
    out = values.pop("out")
    config = parse(RecordConfig, values)
    steps = require("train.envs.recording", "sim").record(config, out)
    print(f"{out} holds {config.episodes:,} episodes, {steps:,} steps.")


if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
