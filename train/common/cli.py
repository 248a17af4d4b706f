"""From a trainer's command line to its settings and its run."""

import argparse
import atexit
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from trackway import buckets, cache, flags
from trackway.config import merged, parse, type_hints
from trackway.data.flags import with_data
from trackway.errors import run_command
from trackway.extras import check_installed
from trackway.files import AnyPath, cache_folder
from train.common.arguments import parse_flags
from train.common.config import TrainConfig
from train.distributed import hosts
from train.finetuning.config import inherited_settings

C = TypeVar("C", bound=TrainConfig)


def run_trainer(name: str, config_class: type[C], train: Callable[[C, AnyPath], Any]) -> None:
    def command() -> None:
        parsed, overrides = parse_flags(name, sys.argv[1:])
        config = _config(config_class, parsed, overrides)
        check_installed(["tensorboardX"] if config.tensorboard else [], "train")
        cache_compiled_code()
        with hosts.joined(parsed.coordinator, parsed.process_count, parsed.process_index):
            train(config, buckets.as_path(parsed.path) / parsed.name)

    run_command(command)


def parse_command(name: str, config_class: type[C], arguments: Sequence[str]) -> tuple[C, AnyPath]:
    """Return the settings and the run's folder."""
    parsed, overrides = parse_flags(name, arguments)
    return _config(config_class, parsed, overrides), buckets.as_path(parsed.path) / parsed.name


def cache_compiled_code() -> None:
    """Keep it between runs, unless the user has told JAX where to."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        # JAX's own limit fails on entries written without it, and would not share ours.
        cache.trim()
        atexit.register(cache.trim)


def _config(config_class: type[C], parsed: argparse.Namespace, overrides: dict[str, Any]) -> C:
    values = flags.read_config(parsed.config)
    init = parsed.init or getattr(overrides, "texts", {}).get("init.run")
    if init and "init" in type_hints(config_class):
        if not parsed.config:
            names = with_data({}, parsed.data, {})["data"].get("datasets", {})
            values = inherited_settings(init, buckets.as_path(parsed.path) / parsed.name, names)
        values = merged(values, {"init": {"run": init}})
    values |= {key: getattr(parsed, key) for key in ("project", "debug") if getattr(parsed, key)}
    # After the config file has run, because it may register kinds with settings of their own.
    overrides = flags.typed(overrides, config_class)
    return parse(config_class, with_data(values, parsed.data, overrides))
