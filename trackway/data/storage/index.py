"""Where each column and each frame lies inside unmodified TFRecord shards."""

import dataclasses
import hashlib
import json
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trackway.buckets import file_version
from trackway.cache import cached
from trackway.data.storage import examples
from trackway.data.storage.examples import MalformedRecord, Span
from trackway.data.storage.schema import EPISODE_ID, HAS_FILLER, Field, Schema
from trackway.files import AnyPath, NewerFormat, atomic_file, check_version

INDEX_VERSION = 1
_BYTES_ALWAYS_CHECKED = 64 << 20  # of a string table. A larger one is read whole only once.

# One row per episode. `spans` and the string table count bytes from the start of the record.
_EPISODE_ARRAYS = {
    "offsets": np.int64,
    "checksums": np.uint32,
    "lengths": np.int64,
    "episode_ids": np.int64,
    "has_filler": np.bool_,
    "spans": np.uint32,
}


def index_name(split: str) -> str:
    return f"index-{split}.zip"


def indexed_lists(schema: Schema) -> dict[str, Field]:
    """The Example lists that an index locates, in its column order."""
    lists = {f"steps/{key}": field for key, field in schema.steps.items()} | schema.episode
    return {name: f for name, f in sorted(lists.items()) if f.encoding != "unsupported"}


def string_keys(schema: Schema) -> list[str]:
    """The step fields that the string table locates, in its column order."""
    return sorted(key for key, field in schema.steps.items() if field.varies_in_size)


@dataclasses.dataclass(frozen=True)
class ShardStamp:
    """What tells that a shard is still the file that was indexed."""

    name: str
    episodes: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: AnyPath, episodes: int) -> "ShardStamp":
        status = path.stat()
        return cls(path.name, episodes, status.st_size, getattr(status, "st_mtime_ns", 0))


class Located(NamedTuple):
    spans: dict[str, Span]
    strings: np.ndarray  # [T, string keys, 2]
    length: int
    episode_id: int
    has_filler: bool


class EpisodeLocator:
    """Finds the parts of a record, checking that they match the schema."""

    def __init__(self, schema: Schema) -> None:
        self._lists, self._is_converted = indexed_lists(schema), schema.is_converted
        self._string_names = [f"steps/{key}" for key in string_keys(schema)]

    def locate(self, record: bytes, fallback_id: int) -> Located:
        spans = examples.locate_lists(record)
        if missing := self._lists.keys() - spans.keys():
            raise MalformedRecord(f"an episode lacks {min(missing)}")
        length = self._length(record, spans)
        strings = np.empty((length, len(self._string_names), 2), np.uint32)
        for column, name in enumerate(self._string_names):
            strings[:, column] = examples.locate_strings(record, spans[name])

        def last_value(name: str, default: int) -> int:
            field = self._lists.get(name)
            if field is None or not field.is_numeric or not length:
                return default
            return int(np.ravel(examples.decode_column(record, spans[name], field))[-1])

        if self._is_converted:
            episode_id, has_filler = last_value(EPISODE_ID, fallback_id), last_value(HAS_FILLER, 0)
        else:  # Another tool wrote it, and RLDS says that the action at `is_last` is invalid.
            episode_id, has_filler = fallback_id, last_value("steps/is_last", 0)
        return Located(spans, strings, length, episode_id, bool(has_filler))

    def _length(self, record: bytes, spans: Mapping[str, Span]) -> int:
        length = None
        for name, field in self._lists.items():
            rows = examples.count_rows(record, spans[name], field)
            if name.startswith("steps/") and length is None:
                length = rows
            expected = length if name.startswith("steps/") else 1
            if rows != expected:
                raise MalformedRecord(f"{name} has {rows} values where {expected} belong")
        return length or 0


class ShardIndexer:
    """Indexes one shard, a record at a time."""

    def __init__(self, schema: Schema) -> None:
        self._locator, self._lists = EpisodeLocator(schema), indexed_lists(schema)
        self._rows: list[tuple] = []
        self._strings = [np.empty((0, len(string_keys(schema)), 2), np.uint32)]

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, record: bytes, offset: int, checksum: int, fallback_id: int) -> None:
        spans, strings, *episode_info = self._locator.locate(record, fallback_id)
        self._rows.append(
            (offset, checksum, *episode_info, [spans[name][1:] for name in self._lists])
        )
        self._strings.append(strings)

    def arrays(self) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {
            name: np.array([row[column] for row in self._rows], dtype)
            for column, (name, dtype) in enumerate(_EPISODE_ARRAYS.items())
        }
        arrays["spans"] = arrays["spans"].reshape(len(self), len(self._lists), 2)
        return arrays | {"strings": np.concatenate(self._strings)}


@dataclasses.dataclass(frozen=True)
class Index:
    shards: list[ShardStamp]
    lists: dict[str, str]  # list name -> the field that it was indexed as
    fingerprint: str  # of the content, so it survives a copy
    offsets: np.ndarray  # [E] of the record in its shard
    checksums: np.ndarray  # [E]
    lengths: np.ndarray  # [E] steps, counting a filler
    episode_ids: np.ndarray  # [E]
    has_filler: np.ndarray  # [E]
    spans: np.ndarray  # [E, lists, 2]: start, stop
    strings: np.ndarray  # [steps, string keys, 2]: start, length. Mapped, never loaded.

    def describes(self, shards: list[ShardStamp], schema: Schema) -> bool:
        return self.shards == shards and self.lists == _describe(schema)


def write_index(
    path: AnyPath, schema: Schema, shards: Iterable[tuple[ShardStamp, Mapping[str, np.ndarray]]]
) -> str:
    """Join the shards' indexes into one file, and return its fingerprint."""
    stamps, parts = [], [ShardIndexer(schema).arrays()]
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("strings.u32", "w", force_zip64=True) as table:
            for stamp, arrays in shards:
                table.write(arrays["strings"].astype("<u4").tobytes())
                stamps.append(dataclasses.asdict(stamp))
                parts.append({name: arrays[name] for name in _EPISODE_ARRAYS})
        lists = _describe(schema)
        digest = hashlib.sha256(json.dumps(lists).encode())
        for name in _EPISODE_ARRAYS:
            joined = np.concatenate([part[name] for part in parts])
            digest.update(joined.tobytes())
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, joined, allow_pickle=False)
        header: dict[str, Any] = {
            "format_version": INDEX_VERSION,
            "fingerprint": digest.hexdigest()[:16],
            "shards": stamps,
            "lists": lists,
            "string_keys": string_keys(schema),
        }
        archive.writestr("index.json", json.dumps(header))
    return header["fingerprint"]


def read_index(path: AnyPath) -> Index | None:
    """Return None for a missing or damaged index, which a scan can replace."""
    try:
        return _read_index(path)
    except (NewerFormat, PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged zip file raises many kinds.
        is_a_failed_request = isinstance(error, OSError) and not isinstance(path, Path)
        if is_a_failed_request and not isinstance(error, FileNotFoundError):
            raise
        return None


def _read_index(path: AnyPath) -> Index | None:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        header = json.loads(archive.read("index.json"))
        check_version(path, header["format_version"], INDEX_VERSION)
        arrays = {name: np.load(archive.open(f"{name}.npy")) for name in _EPISODE_ARRAYS}
        mapped: Any = (
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if isinstance(path, Path)
            else path.read_bytes()
        )
        member = archive.getinfo("strings.u32")
    # A zip member's data follows 30 fixed bytes, the last four of which size two more fields.
    start = (
        member.header_offset
        + 30
        + sum(struct.unpack_from("<HH", mapped, member.header_offset + 26))
    )
    shape = (int(arrays["lengths"].sum()), len(header["string_keys"]), 2)
    strings = np.ndarray(shape, "<u4", mapped, start)
    key = file_version(path) if strings.nbytes > _BYTES_ALWAYS_CHECKED else None
    if cached("checksums", key, lambda: zlib.crc32(strings.ravel().data)) != member.CRC:
        return None
    shards = [ShardStamp(**stamp) for stamp in header["shards"]]
    return Index(shards, header["lists"], header["fingerprint"], strings=strings, **arrays)


def _describe(schema: Schema) -> dict[str, str]:
    return {name: f"{field} {field.encoding}" for name, field in indexed_lists(schema).items()}
