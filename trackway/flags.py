"""Settings at the command line: a file of differences, then `--config.key=value` overrides."""

import argparse
import contextvars
import difflib
import importlib
import re
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from trackway.config import merged, to_json_data, types_at
from trackway.errors import TrackwayError
from trackway.files import read_json, shipped_folder
from trackway.literals import read_literal, read_setting

OVERRIDES_HELP = "Any setting can be given as --config.KEY=VALUE."
_PREFIX = "--config."
# Settings that may be one word, and the part of their longer form that the word stands for.
_SHORTHANDS = dict.fromkeys(("encoder", "head", "network"), "kind")
_SHORTHANDS |= {"env": "env", "goal": "source", "normalize": "default"}

# What the user typed, where `trackway train` and its like run a module's own command.
INVOKED_AS: contextvars.ContextVar[str] = contextvars.ContextVar("INVOKED_AS")


class Overrides(dict[str, Any]):
    """Dotted keys and their values as literals. `typed` reads them again, by their settings' types."""

    def __init__(self, texts: Mapping[str, str] | None = None) -> None:
        self.texts = dict(texts or {})
        super().__init__({key: read_literal(text) for key, text in self.texts.items()})


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line. An unknown flag gets the nearest known one, or else `hint`."""

    def __init__(self, *args: Any, hint: str = "", **kwargs: Any) -> None:
        kwargs["allow_abbrev"] = False
        super().__init__(*args, **kwargs)
        self.prog = INVOKED_AS.get(self.prog)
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


def add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        metavar="FILE_OR_MODULE",
        action="append",
        help="first run this, which registers the run's own network or environment",
    )


def import_plugins(names: Sequence[str] | None) -> None:
    for name in names or ():
        try:
            if name.endswith(".py"):
                runpy.run_path(str(Path(name).expanduser()))
            else:
                importlib.import_module(name)
        except (FileNotFoundError, ModuleNotFoundError) as error:
            raise TrackwayError(
                f"--plugin {name} cannot be run ({error}). Give a .py file, or an installed module."
            ) from None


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


def split_overrides(arguments: Sequence[str]) -> tuple[list[str], Overrides]:
    """Take `--config.key=value` and `--config.key value` out of a command line."""
    rest, texts = [], {}
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith(_PREFIX):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix(_PREFIX).partition("=")
        text = value if equals else next(remaining, None)
        if text is None or (text.startswith("--") and not equals):
            raise TrackwayError(f"{argument} has no value. Write {argument}=VALUE.")
        texts[key] = text
    return rest, Overrides(texts)


def typed(overrides: Mapping[str, Any], config_class: Any, prefix: str = "") -> Overrides:
    """Read flags by the types of `config_class`, whose settings lie under `prefix`.

    A text setting then keeps its characters, even where they look like a number.
    """
    values = Overrides()
    values.update(overrides)
    for key, text in getattr(overrides, "texts", {}).items():
        kinds = types_at(config_class, key.removeprefix(prefix)) if key.startswith(prefix) else []
        if kinds and Any not in kinds:
            values[key] = read_setting(text, kinds)
        else:
            values.texts[key] = text  # Another class may yet know it.
    return values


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
    values = to_json_data(get_config()) if get_config else None
    if not isinstance(values, dict):
        raise TrackwayError(f"{name} must be JSON, or Python whose get_config() returns a dict.")
    return values


def read_preset(name: str) -> dict[str, Any]:
    """Read a shipped preset, such as `configs/bc/pusht.py`, whatever the working folder holds."""
    return read_config(str(shipped_folder("configs").parent / name))


def extend(preset: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A config that states only how it differs from another, found as `--config` finds it."""
    return merged(read_config(preset), changes)


def override(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Set dotted keys. Whether a key exists is for the dataclass to judge, when it is parsed."""
    config = to_json_data(values)
    # The shallow ones first, so that a whole setting never wipes out a part given beside it.
    for whole_key, value in sorted(overrides.items(), key=lambda item: item[0].count(".")):
        node, key = config, whole_key
        while "." in key and key not in node:
            # A dataset's or a camera's name may itself hold dots.
            fits = [name for name in node if key.startswith(f"{name}.")]
            name = max(fits, key=len, default=key.split(".")[0])
            if not isinstance(node.get(name), dict):
                node[name] = _spelled_out(name, node.get(name), whole_key)
            node, key = node[name], key.removeprefix(f"{name}.")
        node[key] = to_json_data(value)
    return config


def _spelled_out(name: str, value: Any, key: str) -> dict[str, Any]:
    if value is None:
        return {}
    if isinstance(value, str) and name in _SHORTHANDS:
        return {_SHORTHANDS[name]: value}
    raise TrackwayError(
        f"{_PREFIX}{key} cannot be set, because '{name}' is {value!r}. Set all of it."
    )
