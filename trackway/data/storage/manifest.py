"""A converted dataset's manifest, read only as far as it is asked for."""

import bisect
import codecs
import collections
import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trackway.data.storage.schema import MANIFEST_FILE, MANIFEST_VERSION, read_manifest
from trackway.errors import TrackwayError
from trackway.files import AnyPath, check_version

_VERSION_KEY, _LONGEST_KEY = "format_version", "episodes"
# Earlier versions lack these. Each is written before `sources`, the first list that grows.
_ADDED_KEYS = ("build_flags", "reader", "fps", "names", "id_ranges", "train_lengths")
_FIRST_READ_BYTES, _BLOCK_BYTES = 8 << 10, 4 << 20
_KEY = re.compile(r'\s*[{,]\s*"(\w+)"\s*:\s*')
_END_OF_VALUE = re.compile(r"\s*[,}]")
# Neither can match inside a string, where a quote is escaped.
_EPISODE_ID = re.compile(rb'"episode_id":\s*(\d+)')
_TRAIN_LENGTH = re.compile(
    rb'"split":\s*"train",\s*"steps":\s*(\d+),\s*"has_filler":\s*(\w+),\s*"terminated":\s*(\w+)\s*}'
)


class Manifest(Mapping[str, Any]):
    """What `read_manifest` returns, but a look-up reads the file only up to its key.

    The converter writes the lists that grow with the data last. Asking for `episodes` or for a key
    that the converter never writes reads everything, and so do `len` and iterating. It is empty for
    a dataset that another tool wrote.

    Args:
        folder: The dataset's folder, local or remote.
    """

    def __init__(self, folder: AnyPath) -> None:
        self._folder, self._path = folder, folder / MANIFEST_FILE
        self._entries: Mapping[str, Any] = {}
        self._next_key: str | None = None
        self._is_whole = False
        self._read(_VERSION_KEY)  # A newer format is refused at once.

    def __getitem__(self, key: str) -> Any:
        return self._read(key)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read(_LONGEST_KEY))

    def __len__(self) -> int:
        return len(self._read(_LONGEST_KEY))

    def unknown_ids(self, ids: Iterable[int], episodes: int) -> set[int]:
        """Those of `ids` that no episode has. Without a manifest, the `episodes` count from 0.

        Where no `id_ranges` are stored, an episode that the conversion set aside may count as known.
        """
        if "id_ranges" in self:
            ranges = self["id_ranges"]
        elif not self._is_whole and (stop := _last_id(self._path) + 1) >= max(episodes, 1):
            ranges = [[0, stop]]
        else:
            ranges = id_ranges(e["episode_id"] for e in self.get("episodes", ())) or [[0, episodes]]
        bounds = [bound for pair in ranges for bound in pair]
        return {number for number in ids if bisect.bisect(bounds, number) % 2 == 0}

    def train_lengths(self) -> list[list[Any]]:
        """As the function of this name. If they are not stored, the file is read in blocks."""
        if "train_lengths" in self:
            return self["train_lengths"]
        rows = [] if self._is_whole else _scan_train_lengths(self._path)
        if sum(row[-1] for row in rows) == self["splits"].get("train", {}).get("episodes"):
            return rows
        return train_lengths(self["episodes"])  # Another program has saved it in its own way.

    def _read(self, key: str) -> Mapping[str, Any]:
        if self._is_whole or _is_settled(key, self._entries, self._next_key):
            return self._entries
        head, next_key = ({}, None) if key == _LONGEST_KEY else _read_head(self._path, key)
        entries = head or read_manifest(self._folder)
        if any(entries.get(known) != value for known, value in self._entries.items()):
            raise TrackwayError(f"{self._path} changed while it was being read. Open it again.")
        self._entries, self._next_key, self._is_whole = entries, next_key, not head
        return entries


def id_ranges(ids: Iterable[int]) -> list[list[int]]:
    """The start and the exclusive stop of each run of consecutive ids."""
    ranges: list[list[int]] = []
    for number in sorted(ids):
        if not ranges or ranges[-1][1] != number:
            ranges.append([number, number])
        ranges[-1][1] += 1
    return ranges


def train_lengths(episodes: Iterable[Mapping[str, Any]]) -> list[list[Any]]:
    """Rows of `steps`, `has_filler`, `terminated`, and how many training episodes have them."""
    counts = collections.Counter(
        (e["steps"], e["has_filler"], e["terminated"]) for e in episodes if e["split"] == "train"
    )
    return [[*kind, count] for kind, count in sorted(counts.items())]


def _is_settled(key: str, entries: Mapping[str, Any], next_key: str | None) -> bool:
    """Whether the first `entries` hold `key`, or show that the file does not."""
    has_passed = "counts" in entries and ("sources" in entries or next_key == "sources")
    return key in entries or (key in _ADDED_KEYS and has_passed)


def _read_head(path: AnyPath, key: str) -> tuple[dict[str, Any], str | None]:
    """As `_leading_entries`, but none unless they hold the version and settle `key`."""
    if not path.is_file():
        return {}, None
    text, decoder = "", codecs.getincrementaldecoder("utf-8-sig")()
    with contextlib.suppress(UnicodeDecodeError), path.open("rb") as file:
        while block := file.read(len(text) or _FIRST_READ_BYTES):
            text += decoder.decode(block)
            entries, next_key = _leading_entries(text)
            if isinstance(entries.get(_VERSION_KEY), int) and _is_settled(key, entries, next_key):
                check_version(path, entries[_VERSION_KEY], MANIFEST_VERSION)
                return entries, next_key
            if next_key == _LONGEST_KEY:
                break
    return {}, None


def _last_id(path: AnyPath) -> int:
    """The episodes end the file, in the order of their ids. -1 if none is there."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _FIRST_READ_BYTES))
        return max(map(int, _EPISODE_ID.findall(file.read())), default=-1)


def _scan_train_lengths(path: AnyPath) -> list[list[Any]]:
    counts: collections.Counter[tuple[bytes, ...]] = collections.Counter()
    rest = b""
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            whole, brace, rest = (rest + block).rpartition(b"}")
            counts.update(_TRAIN_LENGTH.findall(whole + brace))
    return sorted([*map(json.loads, kind), count] for kind, count in counts.items())


def _leading_entries(text: str) -> tuple[dict[str, Any], str | None]:
    """The whole entries at the start of a JSON object that is cut short, and the key after them."""
    entries: dict[str, Any] = {}
    end = 0
    while (key := _KEY.match(text, end)) and key[1] != _LONGEST_KEY:
        try:
            value, end = json.JSONDecoder().raw_decode(text, key.end())
        except ValueError:
            break
        if not _END_OF_VALUE.match(text, end):  # A number may have lost its last digits.
            break
        entries[key[1]] = value
    return entries, key[1] if key else None
