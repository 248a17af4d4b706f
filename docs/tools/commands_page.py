"""Writes docs/commands.md from the commands' parsers.

It lays the flags out itself, because argparse's own layout differs between versions of Python.
"""

import argparse
import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from pipelines import cli

PAGE = Path(__file__).resolve().parents[1] / "commands.md"

# Each command, with the page of docs/ that is its guide.
GUIDES = {
    "convert": "converting.md",
    "index": "indexing.md",
    "inspect": "inspecting.md",
    "view": "viewing.md",
    "export": "exporting.md",
    "mix": "mixing.md",
    "train": "training.md",
    "train bc": "cloning.md",
    "evaluate": "evaluating.md",
    "record": "recording.md",
    "serve": "serving.md",
    "where": "tfds-build.md",
}
OPENING = """\
<!-- `make reference` writes this page from the commands' help. Edit that, and not this file. -->

# Command line

This page lists the flags of each `trackway` command, as its `--help` does. Every trainer takes the flags
that are shown for `trackway train bc`."""


def parser_of(command: str) -> argparse.ArgumentParser:
    """The parser that answers `trackway COMMAND --help`."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
        warnings.catch_warnings(action="ignore"),  # runpy's, if a trainer is imported already
    ):
        cli.run([*command.split(), "--help"])
    return print_help.call_args.args[0]


def render() -> str:
    return "\n\n".join([OPENING, *(block for name in GUIDES for block in _entry(name))]) + "\n"


def _entry(command: str) -> Iterator[str]:
    parser = parser_of(command)
    yield f"## `trackway {command}`"
    yield _prose(parser.description)
    for group in parser._action_groups[1:]:
        # The first group has the positional arguments, which join the plain flags.
        actions = group._group_actions
        if group is parser._optionals:
            actions = [*parser._positionals._group_actions, *actions]
        if rows := [row for action in actions for row in _rows(action)]:
            title = "Argument" if group is parser._optionals else str(group.title)
            yield "\n".join([f"| {title[0].upper()}{title[1:]} | Meaning |", "|---|---|", *rows])
    if parser.epilog:
        yield _prose(parser.epilog)
    title = (PAGE.parent / GUIDES[command]).read_text().partition("\n")[0].removeprefix("# ")
    yield f"Guide: [{title}]({GUIDES[command]})"


def _rows(action: argparse.Action) -> Iterator[str]:
    if isinstance(action, argparse._SubParsersAction):
        for choice in action._choices_actions:
            yield f"| `{choice.dest}` | {_prose(choice.help)} |"
    elif action.dest != "help" and action.help != argparse.SUPPRESS:
        value = str(action.metavar or "|".join(action.choices or ()) or action.dest.upper())
        # GitHub would end the cell at a bar, and MkDocs would show the backslash that escapes it.
        value = "{" + value.replace("|", ",") + "}" if "|" in value else value
        words = [*action.option_strings[-1:], *[value] * (action.nargs != 0)]
        yield f"| `{' '.join(words)}` | {_prose((action.help or '') % vars(action))} |"


def _prose(text: str | None) -> str:
    """On one line, with flags as code."""
    words = " ".join((text or "").split())
    return re.sub(r"`[^`]*`|(--\w[\w.=-]*\w)", lambda m: f"`{m[1]}`" if m[1] else m[0], words)


if __name__ == "__main__":
    PAGE.write_text(render())
