"""The dataset to be indexed as it is now, with one task for each of its shards."""

import dataclasses
from pathlib import Path

from pipelines.indexing.measuring import Measures, choose_measures
from trackway.buckets import file_version
from trackway.data.storage.bucket import BucketPath
from trackway.data.storage.index import INDEX_VERSION
from trackway.data.storage.indexer import ShardStamp, describe_lists
from trackway.data.storage.scan import current_index, stamp_shards
from trackway.data.storage.schema import (
    INFO_FILE,
    find_dataset,
    first_episode_ids,
    read_schema,
    read_splits,
)
from trackway.data.storage.stores import default_store, locate_folder
from trackway.errors import TrackwayError
from trackway.files import AnyPath, fingerprint


@dataclasses.dataclass(frozen=True)
class Task:
    """One shard to read."""

    stamp: ShardStamp
    version: str  # from `shard_version`
    is_measured: bool
    key: str  # of all that its receipt depends on, so that no other shard's is taken for it


def shard_version(path: AnyPath) -> str:
    """Changes whenever a shard is written, even if its size and its time are put back."""
    if isinstance(path, BucketPath):
        return fingerprint([path.stat().st_size, path.stat().etag])
    if isinstance(path, Path):  # No inode: another machine's mount may number it differently.
        status = path.stat()
        return fingerprint([status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return fingerprint(file_version(path))


def address_of(folder: AnyPath) -> str:
    """One spelling of a folder, which means the same to a worker that starts elsewhere."""
    return str(folder.resolve() if isinstance(folder, Path) else folder).rstrip("/")


class Dataset:
    """Making one reads the metadata and lists the shards, but opens none of them."""

    def __init__(self, path: str) -> None:
        self.folder = find_dataset(locate_folder(path))
        self.address = address_of(self.folder)
        self.schema, splits = read_schema(self.folder), read_splits(self.folder)
        if not splits:
            raise TrackwayError(
                f"{self.folder / INFO_FILE} lists no split. Build the dataset first."
            )
        self.first_ids = first_episode_ids(splits)
        self.measured_split = next(iter(self.first_ids))  # `train`, where there is one
        self.measures: Measures = choose_measures(self.folder, self.schema)
        self._layout = [INDEX_VERSION, describe_lists(self.schema), self.schema.is_converted]
        self.tasks = {
            split: [self._task(split, stamp) for stamp in stamp_shards(self.folder, splits[split])]
            for split in self.first_ids
        }

    def split_key(self, split: str) -> str:
        """Of all that a split's index depends on. Episodes added to one renumber those of the next."""
        return fingerprint([self.first_ids[split], [task.key for task in self.tasks[split]]])

    def is_indexed_by(self, path: AnyPath, split: str, shards: int | None = None) -> bool:
        """Whether a loader would accept that index for a split, or for its first `shards`."""
        stamps = [task.stamp for task in self.tasks[split][:shards]]
        store = default_store(self.folder)
        return current_index(path, self.folder, stamps, self.schema, store) is not None

    def _task(self, split: str, stamp: ShardStamp) -> Task:
        version, is_measured = shard_version(self.folder / stamp.name), split == self.measured_split
        measures = is_measured and dataclasses.asdict(self.measures)
        key = fingerprint([self._layout, measures, stamp.name, stamp.episodes, version])
        return Task(stamp, version, is_measured, key)
