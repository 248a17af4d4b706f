"""Finds a dataset's index, or makes one by reading every record once."""

import dataclasses
import io
import logging
import os
import shlex
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from trackway import cache
from trackway.buckets import file_version
from trackway.data.storage import records
from trackway.data.storage.examples import MalformedRecord
from trackway.data.storage.index import Index, index_name, open_index_file, write_index
from trackway.data.storage.indexer import ShardIndexer, ShardStamp, describe_lists
from trackway.data.storage.pages import DamagedIndex
from trackway.data.storage.ranges import OFFSET_MASK, SHARD_BITS
from trackway.data.storage.schema import INFO_FILE, Schema, Shard, first_episode_ids, read_splits
from trackway.data.storage.shard_file import ShardFile
from trackway.data.storage.split_index import SplitIndex
from trackway.data.storage.stores import ShardStore, default_store
from trackway.errors import TrackwayError
from trackway.files import AnyPath

log = logging.getLogger(__name__)

SCAN_BYTES_PER_SECOND = 100e6  # of one worker that reads a bucket in its own region

_SCAN_BYTES = 8 << 20
# How many records' checksums are compared on opening. The rest are checked as they are read.
_RECORDS_COMPARED, _RECORDS_COMPARED_FAR_AWAY, _RECORDS_COMPARED_IN_A_COPY = 64, 16, 1024


class CannotIndex(TrackwayError):
    """Sound shards that cannot be read by offset. The `stream` feed can still read them."""


class NotIndexed(CannotIndex):
    """A remote dataset whose index would take too long to make in passing."""


def open_index(
    folder: AnyPath, split: str, schema: Schema, store: ShardStore | None = None
) -> Index:
    """Return an index of the shards as they are now. A stale one is replaced."""
    index = open_split_index(folder, split, schema, store or default_store(folder))
    return Index.of(index)


def open_split_index(
    folder: AnyPath,
    split: str,
    schema: Schema,
    store: ShardStore,
    shards: Sequence[Shard] | None = None,
    index_folder: AnyPath | None = None,
    may_scan: bool = True,
    listed: Mapping[str, list[Shard]] | None = None,
) -> SplitIndex:
    """An index of `shards`, which begin the split. By default all that it has now.

    It is looked for in `index_folder`, which is the dataset's own by default, and then in the cache.
    `listed` is what `read_splits` gave, which is then called only if no index fits.
    """
    splits = listed or read_splits(folder)
    shards = splits[split] if shards is None else shards
    stamps, first_id = stamp_shards(folder, shards), first_episode_ids(splits)[split]
    if index := find_index(folder, split, schema, store, stamps, first_id, index_folder):
        return index
    if listed and (now := read_splits(folder)) != listed and split in now:  # It has grown.
        return open_split_index(folder, split, schema, store, shards, index_folder, may_scan)

    beside = (index_folder or folder) / index_name(split)
    elsewhere = cached_index_folder(folder) / index_name(split)
    why = "its index is damaged or of other shards" if beside.exists() else "it has no index"
    if not may_scan:
        raise NotIndexed(_how_to_index(folder, split, why))
    log.info("Scanning split %s of %s once, because %s.", split, folder, why)
    is_whole = len(stamps) == len(splits[split])
    path = beside if is_whole and is_writable(beside.parent) else elsewhere
    _hold = cache.Hold(elsewhere.parent) if path is elsewhere else None
    path.parent.mkdir(parents=True, exist_ok=True)
    write_index(path, schema, _scan(folder, store, stamps, schema, first_id))
    index = open_index_file(path)  # It stays mapped, whatever is evicted.
    assert index is not None
    if path is elsewhere:
        cache.trim()
    return index


def find_index(
    folder: AnyPath,
    split: str,
    schema: Schema,
    store: ShardStore,
    stamps: list[ShardStamp],
    first_id: int,
    index_folder: AnyPath | None = None,
) -> SplitIndex | None:
    """As `open_split_index`, but none is made."""

    def usable(path: AnyPath) -> SplitIndex | None:
        index = current_index(path, folder, stamps, schema, store)
        # Episodes that carry no id are renumbered when an earlier split grows.
        is_renumbered = (
            index and not schema.is_converted and (index.episode_ids[:1] != first_id).any()
        )
        return None if is_renumbered else index

    if index := usable((index_folder or folder) / index_name(split)):
        return index
    elsewhere = cached_index_folder(folder) / index_name(split)
    _hold = cache.Hold(elsewhere.parent) if elsewhere.exists() else None
    return usable(elsewhere)


def current_index(
    path: AnyPath, folder: AnyPath, stamps: list[ShardStamp], schema: Schema, store: ShardStore
) -> SplitIndex | None:
    """The index at `path`, if its first shards are these. A copy's new times do not count."""
    index = open_index_file(path)
    if index is None or not _lists_shards(index, stamps, schema):
        return None
    ends = np.cumsum([0] + [stamp.episodes for stamp in stamps])
    is_local, key = isinstance(folder, Path), None
    episodes = _spread(ends[-1], _RECORDS_COMPARED if is_local else _RECORDS_COMPARED_FAR_AWAY)
    if is_local and len(episodes) < ends[-1] and index.shards[: len(stamps)] != stamps:
        episodes = np.union1d(_spread(ends[-1], _RECORDS_COMPARED_IN_A_COPY), ends[ends > 0] - 1)
        key = [index.fingerprint, [file_version(folder / stamp.name) for stamp in stamps]]
    try:
        is_same = cache.cached("current", key, lambda: _has_records(index, episodes, store))
    except DamagedIndex:
        return None
    return index.first_shards(len(stamps)) if is_same else None


def indexed_content(
    folder: AnyPath, split: str, schema: Schema, shards: Sequence[Shard] | None = None
) -> str | None:
    """The fingerprint in a dataset's own index, if `shards`, by default all, hold those records."""
    if (index := open_index_file(folder / index_name(split))) is None:
        return None
    stamps = stamp_shards(folder, read_splits(folder)[split] if shards is None else shards)
    if not _lists_shards(index, stamps, schema):
        return None
    try:
        index = index.first_shards(len(stamps))
        is_same = _has_records(index, np.arange(len(index.sizes)), default_store(folder))
        return index.fingerprint if is_same else None
    except DamagedIndex:
        return None


def indexed_digests(
    folder: AnyPath, split: str, schema: Schema, shards: Sequence[Shard]
) -> list[str] | None:
    """As `indexed_content`, for each of any of a split's shards. No other is touched."""
    index = open_index_file(folder / index_name(split))
    if index is None or index.lists != describe_lists(schema):
        return None
    numbers = {stamp: number for number, stamp in enumerate(_untimed(index.shards))}
    places = [numbers.get(stamp, -1) for stamp in _untimed(stamp_shards(folder, shards))]
    episodes = np.flatnonzero(np.isin(index.positions >> SHARD_BITS, places))
    try:
        is_same = -1 not in places and _has_records(index, episodes, default_store(folder))
    except DamagedIndex:
        return None
    return [index.digests[place] for place in places] if is_same else None


def scan_shard(
    folder: AnyPath, store: ShardStore, stamp: ShardStamp, indexer: ShardIndexer, first_id: int
) -> Iterator[bytes]:
    """Each record, once it is verified and added to `indexer`."""
    path = folder / stamp.name
    with io.BufferedReader(ShardFile(store, stamp.name, stamp.size), _SCAN_BYTES) as file:
        for offset, length in records.find_records(file, path):
            record, checksum = records.read_record(file, path, offset, length)
            try:
                indexer.add(record, offset, checksum, first_id + len(indexer))
            except MalformedRecord as error:
                raise CannotIndex(f"{path}, record {len(indexer)}: {error}") from None
            yield record
    if len(indexer) != stamp.episodes:
        raise miscounted_shard(path, len(indexer), stamp.episodes)


def stamp_shards(folder: AnyPath, shards: Sequence[Shard]) -> list[ShardStamp]:
    stamps = []
    for shard in shards:
        try:
            stamps.append(ShardStamp.of(folder / shard.name, shard.episodes))
        except FileNotFoundError:
            raise missing_shard(folder / shard.name) from None
    return stamps


def missing_shard(path: object) -> TrackwayError:
    return TrackwayError(
        f"{path} is missing, though {INFO_FILE} lists it. Copy or download it again."
    )


def miscounted_shard(path: object, count: int, listed: int) -> TrackwayError:
    return records.damaged(path, f"it holds {count} episodes where {INFO_FILE} lists {listed}")


def _how_to_index(folder: AnyPath, split: str, why: str) -> str:
    shards = [shard for shards in read_splits(folder).values() for shard in shards]
    files = (folder / shard.name for shard in shards)
    size = sum(file.stat().st_size for file in files if file.is_file())
    minutes = size / SCAN_BYTES_PER_SECOND / 60
    time = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{max(round(minutes), 1)} min"
    return (
        f"Split {split} of {folder} cannot be read by step, because {why}. Indexing reads its "
        f"{size / 1e6:,.0f} MB once, which takes one worker about {time} at "
        f"{SCAN_BYTES_PER_SECOND / 1e6:.0f} MB/s. Run `trackway index {shlex.quote(str(folder))} "
        "--out DIR`, and set the dataset's `index` to DIR"
    )


def _spread(total: int, count: int) -> np.ndarray:
    return np.unique(np.linspace(0, total - 1, min(total, count)).round().astype(np.int64))


def cached_index_folder(folder: AnyPath) -> Path:
    """Where a dataset's indexes go if its own folder is read-only."""
    address = str(folder.resolve() if isinstance(folder, Path) else folder)
    return cache.entry_path("indexes", address)


def _untimed(stamps: list[ShardStamp]) -> list[ShardStamp]:
    return [dataclasses.replace(stamp, modified=0) for stamp in stamps]


def _lists_shards(index: SplitIndex, stamps: list[ShardStamp], schema: Schema) -> bool:
    listed = index.shards[: len(stamps)]
    return index.lists == describe_lists(schema) and _untimed(listed) == _untimed(stamps)


def _has_records(index: SplitIndex, episodes: np.ndarray, store: ShardStore) -> bool:
    """Whether each record still ends in the checksum that it was indexed with."""
    ends = index.positions[episodes] + index.sizes[episodes]
    names, starts = [index.shards[n].name for n in ends >> SHARD_BITS], ends & OFFSET_MASK
    footers = store.read(names, starts, starts + records.FOOTER_BYTES) if names else []
    expected = index.record_checksums(episodes).astype("<u4")
    return b"".join(footer.tobytes() for footer in footers) == expected.tobytes()


def is_writable(folder: AnyPath) -> bool:
    if not isinstance(folder, Path):  # Loading never writes to a bucket.
        return False
    # Root may write anywhere, but a folder without write bits asks not to be written to.
    write_bits = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
    return os.access(folder, os.W_OK) and bool(folder.stat().st_mode & write_bits)


def _scan(
    folder: AnyPath, store: ShardStore, stamps: list[ShardStamp], schema: Schema, next_id: int
) -> Iterator[tuple[ShardStamp, dict[str, np.ndarray]]]:
    for stamp in stamps:
        indexer = ShardIndexer(schema)
        for _ in scan_shard(folder, store, stamp, indexer, next_id):
            pass
        next_id += stamp.episodes
        yield stamp, indexer.arrays()
