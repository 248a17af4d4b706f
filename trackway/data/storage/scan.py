"""Finds a dataset's index, or makes one by reading every record once."""

import dataclasses
import io
import logging
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trackway.buckets import file_version
from trackway.cache import cached
from trackway.config import to_json_data
from trackway.data.storage import records
from trackway.data.storage.examples import MalformedRecord
from trackway.data.storage.index import (
    Index,
    ShardIndexer,
    ShardStamp,
    index_name,
    read_index,
    write_index,
)
from trackway.data.storage.schema import INFO_FILE, Schema, first_episode_ids, read_splits
from trackway.data.storage.stores import ShardFile, ShardStore, default_store
from trackway.errors import TrackwayError
from trackway.files import AnyPath, cache_folder, fingerprint

log = logging.getLogger(__name__)

_SCAN_BYTES = 4 << 20
_EPISODES_ALWAYS_CHECKED = 64  # Each costs a seek, so for more the verdict is kept.


class CannotIndex(TrackwayError):
    """Sound shards that cannot be read by offset. The `stream` feed can still read them."""


def open_index(
    folder: AnyPath, split: str, schema: Schema, store: ShardStore | None = None
) -> Index:
    """Return an index of the shards as they are now. A stale one is replaced."""
    store, splits = store or default_store(folder), read_splits(folder)
    stamps = [_stamp(folder / shard.name, shard.episodes) for shard in splits[split]]
    beside = folder / index_name(split)
    address = str(folder.resolve() if isinstance(folder, Path) else folder)
    elsewhere = cache_folder() / "indexes" / fingerprint(address) / index_name(split)
    for path in (beside, elsewhere):
        index = read_index(path)
        if index is not None and _is_current(index, folder, stamps, schema, store):
            return index

    why = "its shards were copied or changed" if beside.exists() else "it has no index"
    log.info("Scanning split %s of %s once, because %s.", split, folder, why)
    path = beside if _is_writable(folder) else elsewhere
    path.parent.mkdir(parents=True, exist_ok=True)
    first_id = first_episode_ids(splits)[split]
    write_index(path, schema, _scan(folder, store, stamps, schema, first_id))
    index = read_index(path)
    assert index is not None
    return index


def indexed_content(folder: AnyPath, split: str, schema: Schema) -> str | None:
    """The fingerprint in a dataset's own index, if its shards still hold those records."""
    if (index := read_index(folder / index_name(split))) is None:
        return None
    stamps = [_stamp(folder / shard.name, shard.episodes) for shard in read_splits(folder)[split]]
    is_same = _matches_records(index, stamps, schema, default_store(folder))
    return index.fingerprint if is_same else None


def missing_shard(path: object) -> TrackwayError:
    return TrackwayError(
        f"{path} is missing, though {INFO_FILE} lists it. Copy or download it again."
    )


def miscounted_shard(path: object, count: int, listed: int) -> TrackwayError:
    return records.damaged(path, f"it holds {count} episodes where {INFO_FILE} lists {listed}")


def _stamp(path: AnyPath, episodes: int) -> ShardStamp:
    try:
        return ShardStamp.of(path, episodes)
    except FileNotFoundError:
        raise missing_shard(path) from None


def _is_current(
    index: Index, folder: AnyPath, stamps: list[ShardStamp], schema: Schema, store: ShardStore
) -> bool:
    # A changed time asks for a full scan on a disk. In a bucket it means nothing: uploading sets it.
    if isinstance(folder, Path) and not index.describes(stamps, schema):
        return False
    # An archive or a mount may put other data there under the same size and time.
    key = None
    if len(index.lengths) > _EPISODES_ALWAYS_CHECKED:
        versions = [file_version(folder / stamp.name) for stamp in stamps]
        key = [index.fingerprint, versions, to_json_data(schema), [s.episodes for s in stamps]]
    return cached("current", key, lambda: _matches_records(index, stamps, schema, store))


def _matches_records(
    index: Index, stamps: list[ShardStamp], schema: Schema, store: ShardStore
) -> bool:
    """Whether each record still ends in the checksum that it was indexed with."""
    if len(stamps) != len(index.shards):
        return False
    pairs = zip(stamps, index.shards, strict=True)
    if not index.describes([dataclasses.replace(a, modified=b.modified) for a, b in pairs], schema):
        return False
    first = 0
    for stamp in (stamp for stamp in stamps if stamp.episodes):
        episodes = slice(first, first := first + stamp.episodes)
        stops = np.append(index.offsets[episodes][1:] - records.HEADER_BYTES, stamp.size)
        footers = store.read([stamp.name] * len(stops), stops - records.FOOTER_BYTES, stops)
        if np.concatenate(footers).tobytes() != index.checksums[episodes].astype("<u4").tobytes():
            return False
    return True


def _is_writable(folder: AnyPath) -> bool:
    if not isinstance(folder, Path):  # Loading never writes to a bucket.
        return False
    # Root may write anywhere, but a folder without write bits asks not to be written to.
    write_bits = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
    return os.access(folder, os.W_OK) and bool(folder.stat().st_mode & write_bits)


def _scan(
    folder: AnyPath, store: ShardStore, stamps: list[ShardStamp], schema: Schema, next_id: int
) -> Iterator[tuple[ShardStamp, dict[str, np.ndarray]]]:
    for stamp in stamps:
        path = folder / stamp.name
        indexer = ShardIndexer(schema)
        with io.BufferedReader(ShardFile(store, stamp.name, stamp.size), _SCAN_BYTES) as file:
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
