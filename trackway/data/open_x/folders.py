"""Finds an Open X dataset under a root, and checks that it is the version that the table describes."""

import logging
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from trackway.config import parse
from trackway.data.config import DatasetConfig
from trackway.data.fields.derivation import derive
from trackway.data.fields.instructions import find_instruction
from trackway.data.open_x.datasets import DATASETS
from trackway.data.stats.saved import spellings
from trackway.data.storage.schema import OBSERVATION, Schema, find_splits, read_schema
from trackway.data.storage.stores import locate_folder
from trackway.errors import TrackwayError
from trackway.text import counted

log = logging.getLogger(__name__)

ACTION_FIELDS = {"translation": 3, "rotation": 3, "gripper": 1}


class Folder(NamedTuple):
    path: str
    episodes: dict[str, int]  # in each split


def find_folder(root: str, name: str) -> Folder:
    row = DATASETS[name]
    download = row.download.format(name=name, version=row.version)
    remedy = f"Get {f'version {row.version}' if row.version else 'it'} from {download}."
    names = spellings(name)
    places = (f"{root}/{n}/{version}" for version in (row.version, "") for n in names)
    folder = next((place for place in map(locate_folder, places) if place.exists()), None)
    if folder is None:
        raise TrackwayError(f"'{name}' is not in {root}. {remedy}")
    try:
        folder, splits = find_splits(folder)
        _check_schema(name, read_schema(folder))
    except TrackwayError as error:
        raise TrackwayError(f"'{name}' is not as it was published: {error} {remedy}") from None
    if row.version and folder.name not in (row.version, *names):
        log.warning(
            "%s has the fields of '%s' %s, but may hold other values. Only that version is known.",
            *(folder, name, row.version),
        )
    episodes = {split: sum(shard.episodes for shard in shards) for split, shards in splits.items()}
    return Folder(str(folder), episodes)


def find_indexes(indexes: str, folders: Mapping[str, Folder]) -> dict[str, str]:
    """Each dataset's `index`. One error gives the commands for all that are missing."""
    parent = locate_folder(indexes)
    present = {child.name for child in parent.iterdir()} if parent.is_dir() else set()
    places = {name: str(parent / name) for name in folders}
    commands = [
        shlex.join(["trackway", "index", folder.path, "--out", places[name]])
        for name, folder in folders.items()
        if name not in present
    ]
    if commands:
        lacks = f"{indexes} lacks the index of {counted(len(commands), 'dataset')}. Run:"
        raise TrackwayError("\n  ".join([lacks, *commands]))
    return places


def _check_schema(name: str, schema: Schema) -> None:
    row = DATASETS[name]
    sources = {"action": dict(zip(ACTION_FIELDS, row.action, strict=True))}
    sources["state"] = {"proprio": row.state}
    dataset = parse(DatasetConfig, sources | {"path": name, "language": row.language})
    for key, width in row.widths.items():
        if (field := schema.steps.get(key)) and field.size != width:
            raise TrackwayError(f"its {key} has {field.size} values, and not {width}.")
    for field_name, source in dataset.action.items():
        derivation, width = derive(source, "action", schema), ACTION_FIELDS[field_name]
        if derivation.width != width:
            raise TrackwayError(
                f"its {derivation.name} has {derivation.width} values, and not {width}."
            )
    derive(dataset.state["proprio"], "observation", schema)
    find_instruction(dataset, schema)
    for camera in filter(None, row.cameras):
        if OBSERVATION + camera not in schema.steps:
            raise TrackwayError(
                f"it has no camera '{camera}'. It has: {', '.join(schema.cameras)}."
            )
