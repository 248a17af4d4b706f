"""What a dataset's metadata says. No record is read and numba is not loaded, so this is instant."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from trackway import buckets
from trackway.data.storage import schema as stored
from trackway.data.storage.description import Description
from trackway.data.storage.manifest import Manifest
from trackway.data.storage.schema import Schema, Shard
from trackway.files import AnyPath, read_json


def column_names(schema: Schema, key: str, names: Sequence[str] = ()) -> list[str]:
    size = schema.fields[key].size
    labels = [key] if size == 1 else [f"{key}[{column}]" for column in range(size)]
    if not names or list(names) == [key.rpartition("/")[2]]:  # A log's column is its field's name.
        return labels
    return [f"{label} {name}" for label, name in zip(labels, names, strict=True)]


@dataclasses.dataclass(frozen=True)
class Overview:
    folder: AnyPath
    name: str
    schema: Schema
    shards: dict[str, list[Shard]]  # by split, `train` first
    sizes: dict[str, int]  # of each split, in bytes
    manifest: Mapping[str, Any]  # empty if another tool wrote the dataset

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Overview":
        folder = stored.find_dataset(buckets.as_path(path))
        splits, info = stored.read_splits(folder), read_json(folder / stored.INFO_FILE)
        return cls(
            folder,
            f"{info['name']} {info.get('version', '')}".strip(),
            stored.read_schema(folder),
            {split: splits[split] for split in stored.first_episode_ids(splits)},
            {split["name"]: int(split.get("numBytes", 0)) for split in info.get("splits", [])},
            Manifest(folder),
        )

    @property
    def description(self) -> Description:
        return Description.of(self.manifest)

    def column_names(self, key: str) -> list[str]:
        """Such as `action[2]`, followed by the dimension's own name if the dataset has it."""
        return column_names(self.schema, key, self.description.names.get(key, ()))

    @property
    def episodes(self) -> dict[str, int]:
        return {
            name: sum(shard.episodes for shard in shards) for name, shards in self.shards.items()
        }
