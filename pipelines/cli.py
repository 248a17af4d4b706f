"""The `trackway` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from pipelines.commands import convert, export, index, inspect, mix, programs, serve, view, where
from trackway import __version__, flags
from trackway.errors import run_command

_COMMANDS = {
    "convert": convert,
    "export": export,
    "index": index,
    "inspect": inspect,
    "mix": mix,
    "serve": serve,
    "view": view,
    "where": where,
}


def main() -> None:
    run_command(lambda: run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> None:
    parser = flags.Parser(
        prog="trackway",
        description="From recorded trajectories to a policy that acts.",
    )
    parser.add_argument("--version", action="version", version=f"trackway {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers: dict[str, Any] = {}
    for name, command in _COMMANDS.items():
        text = command.__doc__ or ""
        parsers[name] = commands.add_parser(name, help=text.split(".")[0], description=text)
        command.add_flags(parsers[name])
    for name, summary in programs.SUMMARIES.items():
        commands.add_parser(name, help=summary)
    if arguments and arguments[0] in programs.SUMMARIES:
        programs.run(arguments[0], arguments[1:])
        return
    if not arguments or arguments[0] not in parsers:
        parser.parse_args(arguments[:1] or ["--help"])  # It exits, with the help or the choices.
    name, *arguments = arguments
    _COMMANDS[name].run(_parse(parsers[name], arguments))


def _parse(parser: flags.Parser, arguments: list[str]) -> argparse.Namespace:
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    rest, overrides = flags.split_overrides(arguments[:cut])
    parsed, beam_options = parser.parse_args(rest), arguments[cut + 1 :]
    if overrides and "overrides" not in parsed:
        parser.error("it takes no --config.KEY")
    if beam_options and "beam_options" not in parsed:
        parser.error("it takes nothing after `--`")
    for flag in (option.split("=")[0] for option in beam_options):
        if flag in parser.flags or flag.startswith("--config."):
            parser.error(f"{flag} is not Beam's. Put it before the lone `--`")
    parsed.overrides, parsed.beam_options = overrides, beam_options
    return parsed


if __name__ == "__main__":
    main()
