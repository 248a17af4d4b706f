"""The flags that every trainer takes. Nothing here needs JAX, so `--help` answers at once."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from trackway import flags
from trackway.errors import run_command
from trackway.extras import check_installed
from trackway.files import shipped_folder


def check_command(name: str, description: str | None) -> None:
    """A trainer calls this before its own imports, which take seconds and need the extra."""

    def check() -> None:
        parse_flags(name, sys.argv[1:], description)
        check_installed(["optax"], "train")

    run_command(check)


def parse_flags(
    name: str, arguments: Sequence[str], description: str | None = None
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Return the flags, and the `--config.KEY=VALUE` overrides."""
    presets = sorted(path.name for path in (shipped_folder("configs") / name).glob("*.py"))
    parser = flags.Parser(
        prog=f"python -m train.{name}",
        description=description and description.split("\n\n")[0],
        hint="Settings are given as in --config.steps=200",
        epilog=f"{flags.OVERRIDES_HELP} Repeat a command to resume it. "
        f"The presets in configs/{name}/ are {', '.join(presets)}.",
    )
    parser.add_argument("--config", metavar="FILE", help="a preset, or your own .py or .json")
    flags.add_data_flag(parser)
    parser.add_argument(
        "--init",
        metavar="RUN",
        help="in bc, start from its weights, and without --config its model",
    )
    parser.add_argument("--path", default="runs", help="a folder or bucket of runs (default: runs)")
    parser.add_argument("--name", default=name, help=f"this run's folder (default: {name})")
    parser.add_argument("--project", help="also log to this Weights & Biases project")
    parser.add_argument("--debug", action="store_true", help="a trial that saves nothing")
    several = parser.add_argument_group("several hosts")
    several.add_argument(
        "--coordinator", metavar="HOST:PORT", help="process 0's address, or `auto` on a cluster"
    )
    several.add_argument("--process-count", metavar="N", type=flags.positive_int)
    several.add_argument("--process-index", metavar="I", type=int)
    rest, overrides = flags.split_overrides(arguments)
    parsed = parser.parse_args(rest)
    if parsed.init and name != "bc":
        parser.error("only bc takes --init. ppo has `transfer`, and supe and spirl have `skills`")
    return parsed, overrides
