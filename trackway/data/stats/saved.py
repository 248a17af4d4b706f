"""Finds saved statistics, ours or another project's, and one dataset's among them."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any

from trackway import checkpoints
from trackway.data.stats.foreign import FORMATS, ForeignStatistics, foreign_datasets
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.stores import locate_folder
from trackway.errors import TrackwayError
from trackway.files import AnyPath, check_version, read_json

log = logging.getLogger(__name__)

# Another name for a dataset, and its usual one. OpenVLA has its users rename Bridge's folder.
OTHER_NAMES = {"bridge_orig": "bridge_dataset"}

_VERSION_FOLDER = re.compile(r"/\d+\.\d+\.\d+$")
_FOREIGN_FILES = sorted({form.file for form in FORMATS.values()})
_SOURCES = (
    "a run, a checkpoint, a processor, the dataset_statistics.json of Octo or OpenVLA, "
    "or openpi's norm_stats.json"
)


@dataclasses.dataclass(frozen=True)
class SavedFields:
    """One dataset's part of a run or a processor."""

    statistics: Statistics
    layout: Any  # its `Layout` as JSON data, where that was saved too


Saved = Mapping[str, SavedFields | ForeignStatistics]


def read_saved(place: str) -> Saved:
    """Each dataset's statistics, from a file or from the folder that holds one."""
    path = locate_folder(place)
    if path.is_file():
        return _read_file(path)
    if not path.exists():
        raise TrackwayError(f"it does not exist. Give {_SOURCES}.")
    if (path / checkpoints.PROCESSOR_FILE).is_file():  # First, as for `load_processor`.
        return _read_file(path / checkpoints.PROCESSOR_FILE)
    if saved := _read_checkpoint(path):
        return saved
    names = [name for name in _FOREIGN_FILES if (path / name).is_file()]
    if len(names) > 1:
        raise TrackwayError(f"it holds both {' and '.join(names)}. Name one.")
    if not names:
        raise TrackwayError(f"that folder holds none. Give {_SOURCES}.")
    return _read_file(path / names[0])


def entry_named_for(saved: Saved, dataset: str, path: str) -> str | None:
    """The entry that has the dataset's name, its folder's, or another name for either."""
    names = [dataset, _VERSION_FOLDER.sub("", path.rstrip("/")).rpartition("/")[2]]
    others = [other for name in names for other in spellings(name)]
    return next((name for name in (*names, *others) if name and name in saved), None)


def spellings(name: str) -> list[str]:
    """Every name of a dataset, the usual one first."""
    usual = OTHER_NAMES.get(name, name)
    return [usual, *(other for other in OTHER_NAMES if OTHER_NAMES[other] == usual)]


def _read_file(path: AnyPath) -> Saved:
    content = read_json(path)
    if {"format_version", "spec", "statistics"} <= content.keys():
        content = checkpoints.read_processor(path)
        return _with_layouts(content["statistics"], content["spec"])
    if {"format_version", "datasets"} <= content.keys():
        if path.name == checkpoints.STATISTICS_FILE and (saved := _read_checkpoint(path.parent)):
            return saved
        check_version(path, content["format_version"], checkpoints.STATISTICS_VERSION)
        log.warning("%s has no checkpoint beside it, so only its fields' widths are checked.", path)
        return {name: SavedFields(fields, None) for name, fields in content["datasets"].items()}
    if datasets := foreign_datasets(content):
        return datasets
    raise TrackwayError(f"that file is of no known kind. Give {_SOURCES}.")


def _read_checkpoint(folder: AnyPath) -> Saved:
    """Of a checkpoint, or of a run's latest. Empty for any other folder."""
    checkpoint = [folder, *checkpoints.list_checkpoints(folder)][-1]
    if not (checkpoint / checkpoints.POLICY_FILE).is_file():
        return {}
    spec = checkpoints.read_saved_spec(checkpoint)
    return _with_layouts(checkpoints.read_statistics(checkpoint), spec)


def _with_layouts(statistics: Mapping[str, Statistics], spec: Mapping[str, Any]) -> Saved:
    layouts = spec["structure"]["layouts"]
    return {name: SavedFields(fields, layouts.get(name)) for name, fields in statistics.items()}
