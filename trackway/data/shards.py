"""Reads single steps out of memory-mapped TFRecord shards."""

import contextlib
import mmap
import resource
from pathlib import Path
from typing import Any

import numba
import numpy as np

from trackway.data import examples
from trackway.data.examples import INT64_LIST, Span, decode_varints
from trackway.data.index import indexed_lists, string_keys
from trackway.data.intrinsics import CACHE_LINE, copy_bytes, pointer, prefetch
from trackway.data.scan import open_index
from trackway.data.schema import TEXT, Field, read_schema

_SAMPLES_AHEAD = 6


class StoredSplit:
    """One split of an RLDS dataset. Episodes are numbered from 0 in shard order."""

    def __init__(self, folder: Path, split: str) -> None:
        self.folder = folder
        self.schema = read_schema(folder)
        self._index = index = open_index(folder, split, self.schema)
        self.fingerprint = index.fingerprint
        self.lengths = index.lengths
        self.episode_ids = index.episode_ids
        self.has_filler = index.has_filler

        _allow_open_files(len(index.shards))
        self._shards = [_map(folder / shard.name) for shard in index.shards]
        episodes = [shard.episodes for shard in index.shards]
        self._shard_of = np.repeat(np.arange(len(episodes)), episodes)
        # Addresses let one kernel call reach every shard; a list of arrays costs far more.
        bases = np.array([shard.ctypes.data for shard in self._shards], np.int64)
        self._addresses = bases[self._shard_of] + index.offsets
        self._first_steps = np.cumsum(index.lengths) - index.lengths
        self._columns = {
            name.removeprefix("steps/"): (column, field)
            for column, (name, field) in enumerate(indexed_lists(self.schema).items())
        }
        self._string_keys = string_keys(self.schema)

    def numbers(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Values [B, K, D] of a numeric field at `steps` [B, K] of `episodes` [B]."""
        column, field = self._columns[key]
        if field.encoding == "zlib":
            strings = self.strings(key, np.repeat(episodes, steps.shape[1]), steps.ravel())
            values = examples.decode_tensors([string.tobytes() for string in strings], field)
            return values.reshape(*steps.shape, field.size)
        lengths = self.lengths
        if key in self.schema.episode:
            steps, lengths = np.zeros_like(steps), np.ones_like(lengths)
        place = (self._addresses, self._index.spans, column, lengths, episodes, steps)
        if examples.list_kind(field) == INT64_LIST:
            integers = np.empty((*steps.shape, field.size), np.uint64)
            _gather_varints(*place, integers)
            return integers.view(np.int64).astype(field.dtype)
        skip, width = examples.row_layout(field)
        out = np.empty((*steps.shape, width), np.uint8)
        _gather_rows(*place, skip, out)
        return out.view(field.dtype if field.encoding == "bytes" else "<f4")

    def addresses(self, key: str) -> np.ndarray:
        """Where each episode's values of a field lie in memory, for as long as this object lives."""
        return self._addresses + self._index.spans[:, self._columns[key][0], 0]

    def strings(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> list[np.ndarray]:
        """The bytes of an image or a text at `steps` [N] of `episodes` [N], without a copy."""
        if key in self.schema.episode:
            lists = [self._list(key, episode) for episode in episodes]
            places = [examples.locate_strings(data, span)[0] for data, span in lists]
            return [
                np.frombuffer(data, np.uint8, size, start)
                for (data, _), (start, size) in zip(lists, places, strict=True)
            ]
        table = self._index.strings[self._first_steps[episodes] + steps]
        starts, sizes = table[:, self._string_keys.index(key)].T
        starts = starts + self._index.offsets[episodes]
        places = np.stack([self._shard_of[episodes], starts, starts + sizes], axis=1).tolist()
        return [self._shards[shard][start:stop] for shard, start, stop in places]

    def column(self, key: str, episode: int) -> np.ndarray:
        """A whole numeric or text field of one episode, [T, ...] or [1, ...]."""
        field: Field = self._columns[key][1]
        values = examples.decode_column(*self._list(key, episode), field)
        if isinstance(values, np.ndarray):
            return values
        return np.array([value.decode(errors="replace") for value in values], object)

    def describe(self, episode: int) -> dict[str, Any]:
        keys = [
            key for key, field in self.schema.episode.items() if field.is_numeric or field == TEXT
        ]
        metadata = {
            key.removeprefix("episode_metadata/"): self.column(key, episode).tolist()[0]
            for key in keys
        }
        return metadata | {
            "shard": str(self.folder / self._index.shards[self._shard_of[episode]].name)
        }

    def _list(self, key: str, episode: int) -> tuple[bytes, Span]:
        column, field = self._columns[key]
        start, stop = self._index.spans[episode, column] + self._index.offsets[episode]
        data = self._shards[self._shard_of[episode]][start:stop].tobytes()
        return data, Span(examples.list_kind(field), 0, len(data))


def _map(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        if file.seek(0, 2) == 0:
            return np.empty(0, np.uint8)
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _allow_open_files(count: int) -> None:
    """Each mapping holds a file descriptor, and large datasets have thousands of shards."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 1 << 16 and count > 16:
        with contextlib.suppress(ValueError, OSError):
            wanted = soft + count
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
            )


@numba.njit(cache=True, nogil=True)
def _list_bytes(addresses: np.ndarray, spans: np.ndarray, column: int, episode: int) -> np.ndarray:
    assert 0 <= episode < len(addresses)
    start, stop = np.int64(spans[episode, column, 0]), np.int64(spans[episode, column, 1])
    return numba.carray(pointer(addresses[episode] + start), stop - start, np.uint8)


@numba.njit(cache=True, nogil=True)
def _gather_rows(
    addresses: np.ndarray,
    spans: np.ndarray,
    column: int,
    lengths: np.ndarray,
    episodes: np.ndarray,
    steps: np.ndarray,
    skip: int,
    out: np.ndarray,
) -> None:
    count, slots, width = out.shape
    starts = np.empty(count, np.intp)
    for sample in range(count):
        assert 0 <= episodes[sample] < len(addresses)
        starts[sample] = addresses[episodes[sample]] + spans[episodes[sample], column, 0] + skip
    stride, target = skip + width, np.intp(out.ctypes.data)
    for sample in range(-_SAMPLES_AHEAD, count):
        # Each sample misses the processor's caches, so ask for later ones while copying this one.
        later = sample + _SAMPLES_AHEAD
        if later < count:
            first = starts[later] + steps[later, 0] * stride
            for line in range(first, first + min(slots * stride, 1024) + CACHE_LINE, CACHE_LINE):
                prefetch(line)
        slot = 0 if sample >= 0 else slots
        while slot < slots:
            step, run = steps[sample, slot], 1
            while not skip and slot + run < slots and steps[sample, slot + run] == step + run:
                run += 1
            assert step >= 0 and step + run <= lengths[episodes[sample]]
            copy_bytes(target, starts[sample] + step * stride, run * width)
            target += run * width
            slot += run


@numba.njit(cache=True, nogil=True)
def _gather_varints(
    addresses: np.ndarray,
    spans: np.ndarray,
    column: int,
    lengths: np.ndarray,
    episodes: np.ndarray,
    steps: np.ndarray,
    out: np.ndarray,
) -> None:
    width = out.shape[2]
    for sample in range(len(episodes)):
        data = _list_bytes(addresses, spans, column, episodes[sample])
        length = lengths[episodes[sample]]
        position = passed = 0
        for slot in range(steps.shape[1]):
            step = steps[sample, slot]
            assert 0 <= step < length
            if len(data) == length * width:  # One byte each: flags, and small integers.
                position = passed = step * width
            elif passed > step * width:
                position = passed = 0
            while passed < step * width:
                passed += data[position] < 0x80
                position += 1
            decode_varints(data, position, out[sample, slot])
