"""The dataset that is exported: its shards as they are now, and their records."""

import io
from dataclasses import dataclass
from typing import IO

from pipelines.indexing.dataset import shard_version
from trackway.config import Config
from trackway.data.storage.indexer import ShardStamp
from trackway.data.storage.scan import stamp_shards
from trackway.data.storage.schema import first_episode_ids, read_splits
from trackway.data.storage.shard_file import ShardFile
from trackway.data.storage.stores import default_store
from trackway.errors import TrackwayError
from trackway.files import AnyPath

_REQUEST_BYTES = 4 << 20


@dataclass(frozen=True)
class SourceShard(Config):
    stamp: ShardStamp
    version: str  # changes whenever the file is written
    split: str
    first_place: int  # of its first episode, in the split
    first_id: int  # of that episode, unless the records have ids of their own

    def open(self, folder: AnyPath) -> IO[bytes]:
        file = ShardFile(default_store(folder), self.stamp.name, self.stamp.size)
        return io.BufferedReader(file, _REQUEST_BYTES)


def list_shards(folder: AnyPath, names: tuple[str, ...]) -> list[SourceShard]:
    """Of these splits, or of all, with `train` first."""
    splits = read_splits(folder)
    if unknown := [name for name in names if name not in splits]:
        raise TrackwayError(
            f"{folder} has no split '{unknown[0]}'. Choose from: {', '.join(splits)}."
        )
    shards = []
    for split, first_id in first_episode_ids(splits).items():
        place = 0
        for stamp in stamp_shards(folder, splits[split] if split in (names or splits) else []):
            version = shard_version(folder / stamp.name)
            shards.append(SourceShard(stamp, version, split, place, first_id + place))
            place += stamp.episodes
    return shards
