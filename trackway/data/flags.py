"""What `--data` does to a config."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from trackway import flags
from trackway.buckets import is_remote
from trackway.errors import TrackwayError


def with_data(
    config: Mapping[str, Any], paths: Sequence[str] | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """A trainer's config with the datasets at `paths` in place of its own, and then `overrides`."""
    values = dict(config)
    if not isinstance(data := values.setdefault("data", {}), dict):
        raise TrackwayError(f"Config key 'data' cannot be {data!r}. Give the loader's settings.")
    if paths:
        values["data"] = data | {"datasets": _datasets(paths, data.get("datasets", {}))}
        values.pop("record", None)
    known = values["data"].get("datasets", {})
    values = flags.override(values, overrides)
    if isinstance(values["data"], dict):
        values["data"].setdefault("seed", values.get("seed", 0))
        for dataset, settings in values["data"].get("datasets", {}).items():
            if dataset not in known and not (isinstance(settings, dict) and "path" in settings):
                raise TrackwayError(
                    f"Unknown config key 'data.datasets.{dataset}'. "
                    f"The datasets are: {', '.join(known) or 'none'}."
                )
    return values


def dataset_name(path: str) -> str:
    """A dataset's default name: its folder's, skipping a version folder."""
    *parents, name = (path if is_remote(path) else os.path.abspath(path)).rstrip("/").split("/")
    return parents[-1] if parents and re.fullmatch(r"\d+\.\d+\.\d+", name) else name


def dataset_flag(name: str, setting: str, value: object) -> str:
    """The flag that gives a trainer's dataset a setting, ready to paste into a shell."""
    return shlex.quote(f"--config.data.datasets.{name}.{setting}={value}")


def _datasets(paths: Sequence[str], preset: dict[str, Any]) -> dict[str, Any]:
    """Each keeps the settings of the preset's dataset of that name, or else of its only one."""
    if (
        len(paths) == 1 < len(preset)
        and len({dataset.get("path") for dataset in preset.values()}) == 1
    ):
        # The preset's datasets are views of one, such as it and its mirror image.
        (replacement,) = _datasets(paths, {}).values()
        return {name: dataset | replacement for name, dataset in preset.items()}
    only = next(iter(preset.values())) if len(preset) == 1 else {}
    datasets: dict[str, Any] = {}
    for text in paths:
        name, equals, path = text.partition("=")
        if not equals or "/" in name or (os.path.exists(text) and not os.path.exists(path)):
            name, path = dataset_name(text), text
        if name in datasets:
            raise TrackwayError(f"Two datasets are named '{name}'. Name them: --data NAME=DATASET.")
        datasets[name] = {**preset.get(name, only), "path": path}
    return datasets
