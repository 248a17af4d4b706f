"""Writes a mixture's statistics for Octo, OpenVLA or openpi, so that they normalise as it does."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from trackway import buckets
from trackway.data.config import DataConfig
from trackway.data.fields.joined import Part, joined_parts
from trackway.data.fields.structure import BatchSpec
from trackway.data.stats.foreign import FORMATS, Format, Vectors, as_json
from trackway.data.stats.statistics import Statistics, quantities
from trackway.data.storage.schema import find_dataset, read_splits
from trackway.data.storage.stores import locate_folder
from trackway.errors import TrackwayError
from trackway.files import AnyPath, read_log, write_json

log = logging.getLogger(__name__)


def export_statistics(
    path: str | os.PathLike[str],
    format: str,
    config: DataConfig,
    structure: BatchSpec,
    statistics: Mapping[str, Statistics],
    steps: Mapping[str, int],
) -> None:
    """Of the datasets in `statistics`."""
    if format not in FORMATS:
        raise TrackwayError(f"`format` cannot be {format!r}. Choose from: {', '.join(FORMATS)}.")
    if format == "openpi" and len(statistics) > 1:
        raise TrackwayError(
            f"openpi's file holds one dataset. Set `dataset` to one of: {', '.join(statistics)}."
        )
    target = _target(path, FORMATS[format])
    entries = {name: _entry(format, structure, name, one) for name, one in statistics.items()}
    first = next(iter(entries.values()))
    if format == "openpi":
        content = {"norm_stats": first}
    else:
        for name, entry in entries.items():
            entry["num_transitions"] = int(steps[name])
            entry["num_trajectories"] = _listed_episodes(config.datasets[name].path)
        content = first if format == "octo" and len(entries) == 1 else entries
    layouts = [structure.layouts[name] for name in statistics]
    modes = {spec.mode for one in layouts for spec in (*one.state.values(), *one.action.values())}
    if unknown := sorted(modes.difference(FORMATS[format].modes)):
        log.warning(
            "%s has no mode like '%s', so it cannot normalise as this loader does. It has: %s.",
            *(format, unknown[0], ", ".join(FORMATS[format].modes)),
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    write_json(target, content)


def _target(path: str | os.PathLike[str], form: Format) -> AnyPath:
    target = buckets.as_path(path)
    if target.suffix.lower() != ".json":
        target = target / form.file
    if "format_version" in read_log(target):  # A run has a dataset_statistics.json too.
        raise TrackwayError(f"{target} is a file that Trackway needs. Choose another `path`.")
    return target


def _entry(
    format: str, structure: BatchSpec, dataset: str, statistics: Statistics
) -> dict[str, Any]:
    form, layout = FORMATS[format], structure.layouts[dataset]
    is_raw = all(spec.mode == "none" for spec in (*layout.state.values(), *layout.action.values()))
    # Without a mask, only neutral numbers keep a field as it is. Raw batches are left to the reader.
    needs_neutral = "mask" not in form.keys and not is_raw
    groups = {}
    for group in form.groups:
        parts = joined_parts(structure, dataset, group, padded=True)
        if not any(part.key in statistics for part in parts):
            continue
        for part in (part for part in parts if part.spec.order):
            log.warning(
                "Dataset '%s': %s is written in the batch's order (%s), and not as it is stored.",
                *(dataset, part.key, ", ".join(part.spec.batch_names)),
            )
        fields = [
            _neutral(part.spec.width, form)
            if needs_neutral and part.spec.mode == "none"
            else _vectors(format, dataset, part, statistics)
            for part in parts
        ]
        if needs_neutral:
            fields = [_neutral_where_unmarked(vectors, form) for vectors in fields]
        groups[group] = _joined(parts, fields)
    if format != "openpi" and "action" not in groups:
        raise TrackwayError(
            f"Dataset '{dataset}' has no statistics of actions, which {format}'s file needs. "
            "Set `dataset` to one that has."
        )
    if format == "openvla" and "state" not in groups:  # Its reader always looks `proprio` up.
        groups["state"] = {key: 0 * row for key, row in groups["action"].items() if key != "mask"}
    return {form.groups[group]: as_json(form, vectors) for group, vectors in groups.items()}


def _vectors(format: str, dataset: str, part: Part, statistics: Statistics) -> Vectors:
    entry, form = statistics.get(part.key, {}), FORMATS[format]
    mask = np.full(part.spec.width, part.spec.mode != "none") & entry.get("mask", True)
    vectors = quantities(entry) | {"mask": mask}
    needed = form.keys if format == "openvla" else ("mean", "std")
    if missing := [name for name in needed if name not in vectors]:
        raise TrackwayError(
            f"Dataset '{dataset}': {format}'s file needs the {' and '.join(missing)} of {part.key}, "
            "which its statistics lack. Choose another format, or measure without `statistics`."
        )
    # The reader adds its epsilon, and must then divide by what this loader divides by.
    std = vectors["std"] + (entry.get("epsilon", 0) - form.epsilon)
    return vectors | {"std": np.where((vectors["std"] > 0) & (std > 0), std, vectors["std"])}


def _neutral(width: int, form: Format) -> Vectors:
    values = {"mean": 0, "std": 1 - form.epsilon, "q01": -1, "q99": 1 - form.epsilon}
    return {name: np.full(width, value) for name, value in values.items()}


def _neutral_where_unmarked(vectors: Vectors, form: Format) -> Vectors:
    neutral, mask = _neutral(len(vectors["mean"]), form), vectors.get("mask", True)
    return {name: np.where(mask, vectors[name], neutral[name]) for name in neutral.keys() & vectors}


def _joined(parts: list[Part], fields: list[Vectors]) -> Vectors:
    """The quantities that every field has. A batch's padding between two fields is zeros here too."""
    names = set.intersection(*map(set, fields))
    joined = {name: np.zeros(parts[-1].columns.stop) for name in names}
    for part, vectors in zip(parts, fields, strict=True):
        for name in names:
            joined[name][part.columns] = vectors[name]
    return joined


def _listed_episodes(path: str) -> int:
    splits = read_splits(find_dataset(locate_folder(path)))
    return sum(shard.episodes for shards in splits.values() for shard in shards)
