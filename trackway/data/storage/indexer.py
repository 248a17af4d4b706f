"""Finds where each column and each frame lies in a shard's records, and checksums its blocks."""

import array
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import google_crc32c
import numpy as np

from trackway.data.storage import examples
from trackway.data.storage.examples import MalformedRecord, Span
from trackway.data.storage.pieces import Record, windows
from trackway.data.storage.schema import EPISODE_ID, HAS_FILLER, Field, Schema
from trackway.files import AnyPath

BLOCK_BITS = 12  # A block is the part of a record that lies in one page of its file.
_INTEGERS_PER_SEEK = 256

# One row per episode. `spans` and the string table count bytes from the start of the record.
EPISODE_ARRAYS = {
    "offsets": np.int64,
    "checksums": np.uint32,
    "lengths": np.int64,
    "episode_ids": np.int64,
    "has_filler": np.bool_,
    "spans": np.uint32,
}


def indexed_lists(schema: Schema) -> dict[str, Field]:
    """The Example lists that an index locates, in its column order."""
    lists = {f"steps/{key}": field for key, field in schema.steps.items()} | schema.episode
    return {name: f for name, f in sorted(lists.items()) if f.encoding != "unsupported"}


def string_keys(schema: Schema) -> list[str]:
    """The step fields that the string table locates, in its column order."""
    return sorted(key for key, field in schema.steps.items() if field.varies_in_size)


def seek_intervals(schema: Schema) -> dict[str, int]:
    """Integers vary in size. For each list of them, the steps between the offsets that are noted."""
    return {
        name: max(1, _INTEGERS_PER_SEEK // field.size)
        for name, field in indexed_lists(schema).items()
        if name.startswith("steps/") and field.encoding == "none" and "int" in field.dtype
    }


def cut_off_keys(schema: Schema) -> list[str]:
    """If these end in zeros, envlogger cut the episode off with a filler, and set no `is_last`."""
    numeric = [key for key, field in schema.steps.items() if field.is_numeric]
    if schema.is_converted or not {"is_last", "discount"} <= set(numeric):
        return []
    outcomes = ("action", "reward", "is_terminal")
    return ["discount", *(key for key in numeric if key.split("/")[0] in outcomes)]


def describe_lists(schema: Schema) -> dict[str, str]:
    return {name: f"{field} {field.encoding}" for name, field in indexed_lists(schema).items()}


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
        self._cut_off_names = [f"steps/{key}" for key in cut_off_keys(schema)]
        self._string_names = [f"steps/{key}" for key in string_keys(schema)]

    def locate(self, record: Record, fallback_id: int) -> Located:
        spans = examples.locate_lists(record)
        if missing := self._lists.keys() - spans.keys():
            raise MalformedRecord(f"an episode lacks {min(missing)}")
        length = self._length(record, spans)
        strings = np.empty((length, len(self._string_names), 2), np.uint32)
        for column, name in enumerate(self._string_names):
            strings[:, column] = examples.locate_strings(record, spans[name])

        def last_value(name: str, default: int) -> int:
            values = self.numbers(record, spans, name) if length else None
            return default if values is None else int(np.ravel(values)[-1])

        if self._is_converted:
            episode_id, has_filler = last_value(EPISODE_ID, fallback_id), last_value(HAS_FILLER, 0)
        else:  # Another tool wrote it, and RLDS says that the action at `is_last` is invalid.
            episode_id, has_filler = fallback_id, last_value("steps/is_last", 0)
            if not has_filler and self._cut_off_names:
                columns = (self.numbers(record, spans, name) for name in self._cut_off_names)
                has_filler = not any(np.asarray(column)[-1:].any() for column in columns)
        return Located(spans, strings, length, episode_id, bool(has_filler))

    def numbers(self, record: Record, spans: Mapping[str, Span], name: str) -> np.ndarray | None:
        """The whole of one list, if the schema has it and it is numeric."""
        field = self._lists.get(name)
        if field is None or not field.is_numeric:
            return None
        return np.asarray(examples.decode_column(record, spans[name], field))

    def _length(self, record: Record, spans: Mapping[str, Span]) -> int:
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

    latest: Located  # the parts of the record that was added last

    def __init__(self, schema: Schema) -> None:
        self._locator, self._lists = EpisodeLocator(schema), indexed_lists(schema)
        self._intervals = seek_intervals(schema)
        self._rows: list[tuple] = []
        self._strings = [np.empty((0, len(string_keys(schema)), 2), np.uint32)]
        self._blocks, self._seeks = [np.empty(0, np.uint32)], [np.empty(0, np.uint32)]

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, record: Record, offset: int, checksum: int, fallback_id: int) -> None:
        self.latest = self._locator.locate(record, fallback_id)
        spans, strings, *episode_info = self.latest
        flags = self._locator.numbers(record, spans, "steps/is_terminal")
        is_terminal = flags is not None and len(flags) > 0 and flags[-1].flat[0] > 0
        places = [spans[name][1:] for name in self._lists]
        self._rows.append((offset, checksum, *episode_info, places, len(record), is_terminal))
        self._strings.append(strings)
        self._blocks.append(_block_checksums(record, offset))
        for name, interval in self._intervals.items():
            self._seeks.append(_seeks(record, spans[name], interval * self._lists[name].size))

    def arrays(self) -> dict[str, np.ndarray]:
        dtypes = EPISODE_ARRAYS | {"sizes": np.uint32, "terminal": np.bool_}
        arrays: dict[str, np.ndarray] = {
            name: np.array([row[column] for row in self._rows], dtype)
            for column, (name, dtype) in enumerate(dtypes.items())
        }
        arrays["spans"] = arrays["spans"].reshape(len(self), len(self._lists), 2)
        ragged: dict[str, list] = {
            "strings": self._strings,
            "blocks": self._blocks,
            "seeks": self._seeks,
        }
        return arrays | {name: np.concatenate(parts) for name, parts in ragged.items()}


def _block_checksums(record: Record, offset: int) -> np.ndarray:
    size = 1 << BLOCK_BITS
    checksums = array.array("I")
    for window in windows(record, skew := offset % size):
        starts = range(-skew, max(len(window), 1), size)
        checksums.extend([google_crc32c.value(window[max(s, 0) : s + size]) for s in starts])
        skew = 0  # Every later window starts a block.
    return np.array(checksums, np.uint32)


def _seeks(record: Record, span: Span, values: int) -> np.ndarray:
    """The offset in the record of every so many values of a list of varints."""
    data = examples.list_bytes(record, span)
    if not len(data) or data.max() < 0x80:
        return np.arange(span.start, span.stop, values, dtype=np.uint32)
    ends = np.flatnonzero(data < 0x80)[values - 1 : -1 : values]
    return np.append(span.start, span.start + ends + 1).astype(np.uint32)
