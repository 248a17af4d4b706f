"""Finds a dataset's index, or makes one by reading every record once."""

import logging
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trackway.data import records
from trackway.data.examples import MalformedRecord
from trackway.data.index import (
    Index,
    ShardIndexer,
    ShardStamp,
    index_name,
    read_index,
    write_index,
)
from trackway.data.schema import INFO_FILE, Schema, first_episode_ids, read_splits
from trackway.errors import TrackwayError
from trackway.files import cache_folder, fingerprint

log = logging.getLogger(__name__)


class CannotIndex(TrackwayError):
    """Sound shards that cannot be read by offset. The `stream` feed can still read them."""


def open_index(folder: Path, split: str, schema: Schema) -> Index:
    """Return an index of the shards as they are now. A stale one is replaced."""
    splits = read_splits(folder)
    stamps = [_stamp(folder / shard.name, shard.episodes) for shard in splits[split]]
    beside = folder / index_name(split)
    cached = cache_folder() / "indexes" / fingerprint(str(folder.resolve())) / index_name(split)
    for path in (beside, cached):
        index = read_index(path)
        if index is not None and index.describes(stamps, schema):
            return index

    why = "its shards were copied or changed" if beside.exists() else "it has no index"
    log.info("Scanning split %s of %s once, because %s.", split, folder, why)
    path = beside if _is_writable(folder) else cached
    path.parent.mkdir(parents=True, exist_ok=True)
    write_index(path, schema, _scan(folder, stamps, schema, first_episode_ids(splits)[split]))
    index = read_index(path)
    assert index is not None
    return index


def missing_shard(path: object) -> TrackwayError:
    return TrackwayError(
        f"{path} is missing, though {INFO_FILE} lists it. Copy or download it again."
    )


def miscounted_shard(path: object, found: int, listed: int) -> TrackwayError:
    return records.damaged(path, f"it holds {found} episodes where {INFO_FILE} lists {listed}")


def _stamp(path: Path, episodes: int) -> ShardStamp:
    try:
        return ShardStamp.of(path, episodes)
    except FileNotFoundError:
        raise missing_shard(path) from None


def _is_writable(folder: Path) -> bool:
    # Root may write anywhere, but a folder without write bits asks not to be written to.
    write_bits = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
    return os.access(folder, os.W_OK) and bool(folder.stat().st_mode & write_bits)


def _scan(
    folder: Path, stamps: list[ShardStamp], schema: Schema, next_id: int
) -> Iterator[tuple[ShardStamp, dict[str, np.ndarray]]]:
    for stamp in stamps:
        path = folder / stamp.name
        indexer = ShardIndexer(schema)
        with path.open("rb") as file:
            for offset, length in records.find_records(file, path):
                record, checksum = records.read_record(file, path, offset, length)
                try:
                    indexer.add(record, offset, checksum, next_id + len(indexer))
                except MalformedRecord as error:
                    raise CannotIndex(f"{path}, record {len(indexer)}: {error}") from None
        if len(indexer) != stamp.episodes:
            raise miscounted_shard(path, len(indexer), stamp.episodes)
        next_id += stamp.episodes
        yield stamp, indexer.arrays()
