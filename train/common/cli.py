"""The flags that every trainer takes."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from trackway import buckets, flags
from trackway.config import parse
from trackway.data.config import dataset_name
from trackway.errors import TrackwayError, run_command
from trackway.files import AnyPath, cache_folder
from train.common import hosts
from train.common.config import TrainConfig

C = TypeVar("C", bound=TrainConfig)


def run_trainer(name: str, config_class: type[C], train: Callable[[C, AnyPath], Any]) -> None:
    def command() -> None:
        parsed, overrides = _parse_flags(name, sys.argv[1:])
        config = _config(config_class, parsed, overrides)
        cache_compiled_code()
        with hosts.joined(parsed.coordinator, parsed.process_count, parsed.process_index):
            train(config, buckets.as_path(parsed.path) / parsed.name)

    run_command(command)


def parse_command(name: str, config_class: type[C], arguments: Sequence[str]) -> tuple[C, AnyPath]:
    """Return the settings and the run's folder."""
    parsed, overrides = _parse_flags(name, arguments)
    return _config(config_class, parsed, overrides), buckets.as_path(parsed.path) / parsed.name


def cache_compiled_code() -> None:
    """Keep it between runs, unless the user has told JAX where to."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _parse_flags(name: str, arguments: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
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
    return parser.parse_args(rest), overrides


def _config(config_class: type[C], parsed: argparse.Namespace, overrides: dict[str, Any]) -> C:
    values = flags.read_config(parsed.config)
    values |= {key: getattr(parsed, key) for key in ("project", "debug") if getattr(parsed, key)}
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
    return parse(config_class, values)


def _datasets(given: Sequence[str], preset: dict[str, Any]) -> dict[str, Any]:
    """Each keeps the settings of the preset's dataset of that name, or else of its only one."""
    if len(given) == 1 < len(preset) and len({own.get("path") for own in preset.values()}) == 1:
        # The preset's datasets are views of one, such as it and its mirror image.
        (replacement,) = _datasets(given, {}).values()
        return {name: own | replacement for name, own in preset.items()}
    only = next(iter(preset.values())) if len(preset) == 1 else {}
    datasets: dict[str, Any] = {}
    for text in given:
        name, equals, path = text.partition("=")
        if not equals or "/" in name:
            name, path = dataset_name(text if "://" in text else os.path.abspath(text)), text
        if name in datasets:
            raise TrackwayError(f"Two datasets are named '{name}'. Name them: --data NAME=DATASET.")
        datasets[name] = {**preset.get(name, only), "path": path}
    return datasets
