"""The flags that every trainer takes."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from trackway import flags
from trackway.config import parse
from trackway.data.config import dataset_name
from trackway.errors import TrackwayError, run_command
from train.common.config import TrainConfig

C = TypeVar("C", bound=TrainConfig)


def run_trainer(name: str, config_class: type[C], train: Callable[[C, Path], Any]) -> None:
    run_command(lambda: train(*parse_command(name, config_class, sys.argv[1:])))


def parse_command(name: str, config_class: type[C], arguments: Sequence[str]) -> tuple[C, Path]:
    """Return the settings and the run's folder."""
    parser = flags.Parser(
        prog=f"python -m train.{name}",
        epilog="Any setting can be given as --config.KEY=VALUE. Repeat a command to resume it.",
    )
    parser.add_argument("--config", metavar="FILE", help="a preset, or your own .py or .json")
    parser.add_argument(
        "--data",
        metavar="[NAME=]DATASET",
        action="append",
        help="a dataset to train on, in place of the preset's; repeat it to mix",
    )
    parser.add_argument("--path", default="runs", help="where runs are kept (default: runs)")
    parser.add_argument("--name", default=name, help=f"this run's folder (default: {name})")
    rest, overrides = flags.split_overrides(arguments)
    parsed = parser.parse_args(rest)
    if "://" in parsed.path:
        raise TrackwayError(f"--path {parsed.path} is not on a local disk. Give a local folder.")

    values = flags.read_config(parsed.config)
    if parsed.data:
        data = values.setdefault("data", {})
        data["datasets"] = _datasets(parsed.data, data.get("datasets", {}))
        values.pop("record", None)
    known = values.get("data", {}).get("datasets", {})
    values = flags.override(values, overrides)
    if isinstance(values.setdefault("data", {}), dict):
        values["data"].setdefault("seed", values.get("seed", 0))
        for dataset, settings in values["data"].get("datasets", {}).items():
            if dataset not in known and not (isinstance(settings, dict) and "path" in settings):
                raise TrackwayError(
                    f"Unknown config key 'data.datasets.{dataset}'. "
                    f"The datasets are: {', '.join(known) or 'none'}."
                )
    config = parse(config_class, values)
    if not config.data.datasets:
        raise TrackwayError("There is no data to train on. Pass --data DATASET, or a --config.")
    return config, Path(parsed.path).expanduser() / parsed.name


def _datasets(given: Sequence[str], preset: dict[str, Any]) -> dict[str, Any]:
    """A dataset that has a preset dataset's name keeps that one's field mapping and weight."""
    datasets: dict[str, Any] = {}
    for text in given:
        name, equals, path = text.partition("=")
        if not equals or "/" in name:
            name, path = dataset_name(text if "://" in text else os.path.abspath(text)), text
        if name in datasets:
            raise TrackwayError(f"Two datasets are named '{name}'. Name them: --data NAME=DATASET.")
        datasets[name] = {**preset.get(name, {}), "path": path}
    return datasets
