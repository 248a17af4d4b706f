"""Settings at the command line: a file of differences, then `--config.key=value` overrides."""

import argparse
import ast
import difflib
import re
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from trackway.config import merged, plain
from trackway.errors import TrackwayError
from trackway.files import read_json, shipped_folder

OVERRIDES_HELP = "Any setting can be given as --config.KEY=VALUE."
_PREFIX = "--config."
# Settings that may be one word, and the part of their longer form that the word stands for.
_SHORTHANDS = {"encoder": "kind", "env": "env", "head": "kind", "normalize": "default"}


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line. An unknown flag gets the nearest known one, or else `hint`."""

    def __init__(self, *args: Any, hint: str = "", **kwargs: Any) -> None:
        kwargs["allow_abbrev"] = False
        super().__init__(*args, **kwargs)
        self.hint = hint

    @property
    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: .*?(--[\w-]+)", message):
            close = difflib.get_close_matches(unknown[1], self.flags, n=1, cutoff=0.75)
            if advice := f"The nearest is {close[0]}" if close else self.hint:
                message += f". {advice}"
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def add_data_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        metavar="[NAME=]DATASET",
        action="append",
        help="a dataset, in place of the config's own; repeat it to mix",
    )


def positive_int(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def output_file(text: str) -> Path:
    """Checked at once, because it is written only after the work."""
    path = Path(text).expanduser()
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a folder, and a file's name belongs here")
    return path


def split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Take `--config.key=value` and `--config.key value` out of a command line."""
    rest, overrides = [], {}
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith(_PREFIX):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix(_PREFIX).partition("=")
        text = value if equals else next(remaining, None)
        if text is None or text.startswith("--"):
            raise TrackwayError(f"{argument} has no value. Write {argument}=VALUE.")
        overrides[key] = _literal(text)
    return rest, overrides


def read_config(name: str | None) -> dict[str, Any]:
    """Read a JSON file, or a Python file's `get_config()`. Shipped presets are found anywhere."""
    if name is None:
        return {}
    path = Path(name).expanduser()
    if not path.exists() and path.parts[:1] == ("configs",):
        path = shipped_folder("configs").joinpath(*path.parts[1:])
    if path.is_dir():
        raise TrackwayError(f"{name} is a folder. A config is a .json or .py file.")
    if not path.is_file():
        raise TrackwayError(f"The config file {name} does not exist. Check the path.")
    if path.suffix == ".json":
        return read_json(path)
    get_config = runpy.run_path(str(path)).get("get_config") if path.suffix == ".py" else None
    values = plain(get_config()) if get_config else None
    if not isinstance(values, dict):
        raise TrackwayError(f"{name} must be JSON, or Python whose get_config() returns a dict.")
    return values


def extend(preset: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A config that states only how it differs from another, such as a shipped preset."""
    return merged(read_config(preset), changes)


def override(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Set dotted keys. Whether a key exists is for the dataclass to judge, when it is parsed."""
    from ml_collections import ConfigDict

    config = ConfigDict(dict(values), type_safe=False, allow_dotted_keys=True)
    # The shallow ones first, so that a whole setting never wipes out a part given beside it.
    for whole_key, value in sorted(overrides.items(), key=lambda item: item[0].count(".")):
        node, key = config, whole_key
        while "." in key and key not in list(node):
            # A dataset's or a camera's name may itself hold dots.
            fits = [name for name in node if key.startswith(f"{name}.")]
            name = max(fits, key=len, default=key.split(".")[0])
            if not isinstance(node.get(name), ConfigDict):
                parts = _spelled_out(name, node.get(name), whole_key)
                node[name] = ConfigDict(parts, type_safe=False, allow_dotted_keys=True)
            node, key = node[name], key.removeprefix(f"{name}.")
        node[key] = value
    return plain(config)


def _spelled_out(name: str, value: Any, key: str) -> dict[str, Any]:
    if value is None:
        return {}
    if isinstance(value, str) and name in _SHORTHANDS:
        return {_SHORTHANDS[name]: value}
    raise TrackwayError(
        f"{_PREFIX}{key} cannot be set, because '{name}' is {value!r}. Set all of it."
    )


def _literal(text: str) -> Any:
    if text.lower() in ("true", "false", "null"):
        return {"true": True, "false": False, "null": None}[text.lower()]
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
