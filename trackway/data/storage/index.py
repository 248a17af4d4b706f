"""The index file: where each column and each frame lies inside unmodified TFRecord shards."""

import dataclasses
import io
import json
import struct
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import google_crc32c
import numpy as np

from trackway.buckets import file_version
from trackway.cache import cached
from trackway.data.storage.bucket import BucketError, BucketPath, BucketStore
from trackway.data.storage.indexer import (
    EPISODE_ARRAYS,
    ShardIndexer,
    ShardStamp,
    describe_lists,
    seek_intervals,
    string_keys,
)
from trackway.data.storage.pages import (
    PAGE_BYTES,
    DamagedIndex,
    FetchedWords,
    MappedIndexFile,
    MappedWords,
    Words,
)
from trackway.data.storage.ranges import counting
from trackway.data.storage.schema import Schema
from trackway.data.storage.split_index import (
    PagedIndex,
    SplitIndex,
    WholeIndex,
    content_fingerprint,
    shard_digest,
    table_rows,
)
from trackway.data.storage.stores import FsspecStore
from trackway.errors import TrackwayError
from trackway.files import AnyPath, NewerFormat, atomic_file, check_version

INDEX_VERSION = 2
_HEADER, _TABLE, _ARRAYS = "index.json", "table.u32", "episodes.npz"
_BYTES_ALWAYS_CHECKED = 64 << 20  # of format 1's string table. A larger one is read only once.
_WORDS_ALWAYS_CHECKED = 1 << 16  # of a local table, so that a small damaged one is simply replaced
_KEPT_IN_MEMORY = {
    "sizes": np.uint32,
    "lengths": np.int32,
    "episode_ids": np.int64,
    "has_filler": np.bool_,
    "terminal": np.bool_,
}


def index_name(split: str) -> str:
    return f"index-{split}.zip"


@dataclasses.dataclass(frozen=True)
class Index:
    """The whole of an index in memory. Loaders use a `SplitIndex`, which reads what it needs."""

    shards: list[ShardStamp]
    lists: dict[str, str]  # list name -> the field that it was indexed as
    fingerprint: str  # of the content, so it survives a copy
    offsets: np.ndarray  # [E] of the record in its shard
    checksums: np.ndarray  # [E]
    lengths: np.ndarray  # [E] steps, counting a filler
    episode_ids: np.ndarray  # [E]
    has_filler: np.ndarray  # [E]
    spans: np.ndarray  # [E, lists, 2]: start, stop
    strings: np.ndarray  # [steps, string keys, 2]: start, length

    @classmethod
    def of(cls, index: SplitIndex) -> "Index":
        episodes = np.repeat(np.arange(len(index.lengths)), index.lengths)
        steps = counting(np.zeros_like(index.lengths), index.lengths)
        strings = np.empty((len(steps), len(index.string_keys), 2), np.uint32)
        for column in range(len(index.string_keys)):
            strings[:, column] = index.strings(episodes, steps, column)
        arrays = index.episode_arrays()
        return cls(index.shards, index.lists, index.fingerprint, strings=strings, **arrays)

    def describes(self, shards: list[ShardStamp], schema: Schema) -> bool:
        return self.shards == shards and self.lists == describe_lists(schema)


def write_index(
    path: AnyPath, schema: Schema, shards: Iterable[tuple[ShardStamp, Mapping[str, np.ndarray]]]
) -> str:
    """Join the shards' indexes into one file, and return its fingerprint."""
    stamps, parts, intervals = [], [], seek_intervals(schema)
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open(_aligned_member(), "w", force_zip64=True) as member:
            table = _PageWriter(member)
            for stamp, arrays in shards:
                table.write(table_rows(arrays, intervals.values()).tobytes())
                stamps.append(dataclasses.asdict(stamp))
                parts.append({name: arrays[name] for name in (*EPISODE_ARRAYS, *_KEPT_IN_MEMORY)})
        archive.getinfo(_TABLE).extra = b""  # The directory need not repeat the padding.
        empty = ShardIndexer(schema).arrays()
        joined: dict[str, Any] = {
            name: np.concatenate([part[name] for part in (empty, *parts)], dtype=dtype)
            for name, dtype in _KEPT_IN_MEMORY.items()
        }
        # Ids mostly count up, so that their differences compress to nothing.
        joined["episode_ids"] = np.diff(joined["episode_ids"], prepend=0)
        buffer = io.BytesIO()
        np.savez_compressed(buffer, pages=table.checksums(), **joined)
        archive.writestr(_ARRAYS, buffer.getvalue())
        header: dict[str, Any] = {
            "format_version": INDEX_VERSION,
            "fingerprint": content_fingerprint(describe_lists(schema), parts),
            "shards": stamps,
            "digests": [shard_digest(part) for part in parts],
            "endings": [int(part["checksums"][-1:].sum()) for part in parts],
            "lists": describe_lists(schema),
            "string_keys": string_keys(schema),
            "seek_intervals": intervals,
        }
        archive.writestr(_HEADER, json.dumps(header), zipfile.ZIP_DEFLATED)
    return header["fingerprint"]


def read_index(path: AnyPath) -> Index | None:
    """Return None for a missing or damaged index, which a scan can replace."""
    try:
        return Index.of(index) if (index := open_index_file(path)) else None
    except DamagedIndex:
        return None


def open_index_file(path: AnyPath) -> SplitIndex | None:
    """As `read_index`, but the table stays in the file, and damage to it may show only later."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            header = json.loads(archive.read(_HEADER))
            check_version(path, header["format_version"], INDEX_VERSION)
            read = _read_format_1 if header["format_version"] == 1 else _read_format_2
            return read(path, archive, header)
    except (NewerFormat, PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged zip file raises many kinds.
        if isinstance(error.__context__, BucketError):  # zipfile takes it for damage.
            raise error.__context__ from None
        is_far = not isinstance(path, Path) and not isinstance(error, DamagedIndex)
        is_a_failed_request = is_far and isinstance(error, OSError | TrackwayError)
        if is_a_failed_request and not isinstance(error, FileNotFoundError):
            raise
        return None


def _read_format_2(path: AnyPath, archive: zipfile.ZipFile, header: dict) -> SplitIndex:
    with np.load(io.BytesIO(archive.read(_ARRAYS))) as stored:
        arrays = dict(stored)
    np.cumsum(arrays["episode_ids"], out=arrays["episode_ids"])
    table = PAGE_BYTES, archive.getinfo(_TABLE).file_size // 4, arrays["pages"]
    words: Words
    if isinstance(path, Path):
        words = MappedWords(path, *table)
        if words.count <= _WORDS_ALWAYS_CHECKED:
            words.prefetch(np.array([0]), np.array([words.count]))
    elif isinstance(path, BucketPath):
        # An append replaces the file, but leaves every word of the old table where it was.
        words = FetchedWords(path, *table, BucketStore(path.parent, is_pinned=False))
    else:
        words = FetchedWords(path, *table, FsspecStore(path.parent))
    return PagedIndex(header, arrays, words)


def _read_format_1(path: AnyPath, archive: zipfile.ZipFile, header: dict) -> SplitIndex | None:
    arrays = {name: np.load(archive.open(f"{name}.npy")) for name in EPISODE_ARRAYS}
    shape = (int(arrays["lengths"].sum()), len(header["string_keys"]), 2)
    member = archive.getinfo("strings.u32")
    if not isinstance(path, Path) or member.file_size <= _BYTES_ALWAYS_CHECKED:
        return WholeIndex(header, arrays, np.ndarray(shape, "<u4", archive.read(member)))

    def checksum() -> int:
        total = 0
        with archive.open(member) as file:
            while block := file.read(8 << 20):
                total = zlib.crc32(block, total)
        return total

    if cached("checksums", file_version(path), checksum) != member.CRC:
        return None
    file = MappedIndexFile(path)
    mapped: Any = file.content
    # A zip member's data follows 30 fixed bytes, the last four of which size two more fields.
    sizes = struct.unpack_from("<HH", mapped, member.header_offset + 26)
    strings = np.ndarray(shape, "<u4", mapped, member.header_offset + 30 + sum(sizes))
    return WholeIndex(header, arrays, strings, file)


def _aligned_member() -> zipfile.ZipInfo:
    """The first member, padded so that the table's pages are those of the disk."""
    member = zipfile.ZipInfo(_TABLE)
    padding = PAGE_BYTES - 30 - len(_TABLE) - 20 - 4  # the fixed part, the ZIP64 field, our own
    member.extra = struct.pack("<HH", 0xD935, padding) + bytes(padding)
    return member


class _PageWriter:
    """Notes the checksum of each page that passes through it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._rest, self._checksums = file, b"", [np.empty(0, np.uint32)]

    def write(self, data: bytes) -> None:
        self._file.write(data)
        data = self._rest + data
        whole = len(data) - len(data) % PAGE_BYTES
        pages = (data[start : start + PAGE_BYTES] for start in range(0, whole, PAGE_BYTES))
        self._checksums.append(np.fromiter(map(google_crc32c.value, pages), np.uint32))
        self._rest = data[whole:]

    def checksums(self) -> np.ndarray:
        last = np.array([google_crc32c.value(self._rest)] if self._rest else [], np.uint32)
        return np.concatenate([*self._checksums, last])
