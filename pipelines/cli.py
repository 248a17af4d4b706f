"""The `trackway` command."""

import sys
from collections.abc import Sequence

from pipelines.commands import convert, inspect, mix, where
from trackway import flags
from trackway.errors import run_command

_COMMANDS = {"convert": convert, "inspect": inspect, "mix": mix, "where": where}


def main() -> None:
    run_command(lambda: run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> None:
    parser = flags.Parser(
        prog="trackway",
        description="Convert, inspect and mix recorded trajectories.",
        epilog="To train, run `python -m train.bc`, or tseq, skills, supe, spirl or ppo.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        text = command.__doc__ or ""
        command.add_flags(commands.add_parser(name, help=text.split(". ")[0], description=text))
    arguments = list(arguments)
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    rest, overrides = flags.split_overrides(arguments[:cut])
    parsed = parser.parse_args(rest or ["--help"])
    for name, given, what in (
        ("overrides", overrides, "--config.KEY"),
        ("beam_options", arguments[cut + 1 :], "options after `--`"),
    ):
        if given and name not in parsed:
            parser.error(f"{parsed.command} takes no {what}")
        setattr(parsed, name, given)
    _COMMANDS[parsed.command].run(parsed)


if __name__ == "__main__":
    main()
