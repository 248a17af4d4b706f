"""Reads single steps out of TFRecord shards, wherever a store keeps them."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from trackway.data.storage import examples, records
from trackway.data.storage.examples import INT64_LIST, Span, decode_varints
from trackway.data.storage.index import indexed_lists, string_keys
from trackway.data.storage.intrinsics import CACHE_LINE, copy_bytes, pointer, prefetch
from trackway.data.storage.scan import open_index
from trackway.data.storage.schema import TEXT, Field, read_schema
from trackway.data.storage.stores import ShardStore, default_store
from trackway.files import AnyPath

_SAMPLES_AHEAD = 6
_SHARD_SHIFT = 44  # puts each shard's offsets past those of the one before
_BYTES_BRIDGED = 64  # between ranges that are read as one


class StoredSplit:
    """One split of an RLDS dataset. Episodes are numbered from 0 in shard order."""

    def __init__(self, folder: AnyPath, split: str, store: ShardStore | None = None) -> None:
        self.folder = folder
        self.schema = read_schema(folder)
        self._store = store = store or default_store(folder)
        self._index = index = open_index(folder, split, self.schema, store)
        self.fingerprint = index.fingerprint
        self.lengths = index.lengths
        self.episode_ids = index.episode_ids
        self.has_filler = index.has_filler

        self._names = [shard.name for shard in index.shards]
        episodes = [shard.episodes for shard in index.shards]
        self._shard_of = np.repeat(np.arange(len(episodes)), episodes)
        self._mapped = store.mapped(self._names)
        self._addresses = None
        if self._mapped is not None:
            self._check_sizes(range(len(episodes)), self._mapped, [s.size for s in index.shards])
            # Addresses let one kernel call reach every shard; a list of arrays costs far more.
            self._addresses = _addresses_of(self._mapped)[self._shard_of] + index.offsets
        self._first_steps = np.cumsum(index.lengths) - index.lengths
        lists = list(indexed_lists(self.schema))
        self._columns = {
            key: (lists.index(f"steps/{key}" if key in self.schema.steps else key), field)
            for key, field in self.schema.fields.items()
            if field.encoding != "unsupported"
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
        if key not in self.schema.steps:
            steps, lengths = np.zeros_like(steps), np.ones_like(lengths)
        if self._addresses is not None:
            place = (self._addresses, self._index.spans, column, lengths, episodes, steps)
        else:
            # The kernels see only addresses, so `_pieces` must live until they return.
            _pieces, addresses = self._fetch_steps(key, episodes, steps)
            spans, rows = self._index.spans[episodes, column, None], np.arange(len(episodes))
            place = (addresses, spans, 0, lengths[episodes], rows, steps)
        if examples.list_kind(field) == INT64_LIST:
            integers = np.empty((*steps.shape, field.size), np.uint64)
            _gather_varints(*place, integers)
            return integers.view(np.int64).astype(field.dtype)
        skip, width = examples.row_layout(field)
        out = np.empty((*steps.shape, width), np.uint8)
        _gather_rows(*place, skip, out)
        return out.view(field.dtype if field.encoding == "bytes" else "<f4")

    def addresses(self, key: str) -> np.ndarray | None:
        """Where each episode's values of a field lie in memory, for as long as this object lives.

        None if the store does not map its shards.
        """
        if self._addresses is None:
            return None
        return self._addresses + self._index.spans[:, self._columns[key][0], 0]

    def strings(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> list[np.ndarray]:
        """The bytes of an image or a text at `steps` [N] of `episodes` [N]."""
        if key not in self.schema.steps:
            lists = self._column_lists(*self._columns[key], episodes)
            places = [examples.locate_strings(data, span)[0] for data, span in lists]
            return [
                np.frombuffer(data, np.uint8, size, start)
                for (data, _), (start, size) in zip(lists, places, strict=True)
            ]
        table = self._index.strings[self._first_steps[episodes] + steps]
        starts, sizes = table[:, self._string_keys.index(key)].T
        return self._read(episodes, starts, starts + sizes)

    def column(self, key: str, episode: int) -> np.ndarray:
        """A whole numeric or text field of one episode, [T, ...] or [1, ...]."""
        return self._decoded(*self._columns[key], episode)

    def episode_fields(self, episode: int) -> dict[str, np.ndarray]:
        """An episode's own numeric and text fields, each [1, ...]."""
        return {
            name: self._decoded(column, field, episode)
            for column, (name, field) in enumerate(indexed_lists(self.schema).items())
            if name in self.schema.episode and (field.is_numeric or field == TEXT)
        }

    def describe(self, episode: int) -> dict[str, Any]:
        """Its `shard` and its `metadata`, whose entries also stand by themselves."""
        metadata = {
            key.removeprefix("episode_metadata/"): values.tolist()[0]
            for key, values in self.episode_fields(episode).items()
        }
        shard = self.folder / self._names[self._shard_of[episode]]
        return metadata | {"shard": str(shard), "metadata": metadata}

    def _decoded(self, column: int, field: Field, episode: int) -> np.ndarray:
        ((data, span),) = self._column_lists(column, field, np.array([episode]))
        values = examples.decode_column(data, span, field)
        if isinstance(values, np.ndarray):
            return values
        return np.array([value.decode(errors="replace") for value in values], object)

    def _column_lists(
        self, column: int, field: Field, episodes: np.ndarray
    ) -> list[tuple[bytes, Span]]:
        pieces = self._read(episodes, *self._index.spans[episodes, column].T)
        return [(data.tobytes(), Span(examples.list_kind(field), 0, len(data))) for data in pieces]

    def _fetch_steps(
        self, key: str, episodes: np.ndarray, steps: np.ndarray
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Each sample's bytes, and the address at which its record would start if it were around them."""
        column, field = self._columns[key]
        starts, stops = self._index.spans[episodes, column].T.astype(np.int64)
        if examples.list_kind(field) != INT64_LIST:  # Integers vary in size, so all are needed.
            stride = sum(examples.row_layout(field))
            stops = np.minimum(stops, starts + (steps.max(axis=1) + 1) * stride)
            starts = starts + np.maximum(steps.min(axis=1), 0) * stride
        pieces = self._read(episodes, starts, stops)
        return pieces, _addresses_of(pieces) - starts

    def _read(
        self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> list[np.ndarray]:
        """Byte ranges that count from the start of each episode's record."""
        shards, offsets = self._shard_of[episodes], self._index.offsets[episodes]
        starts, stops = offsets + starts, offsets + stops
        if (pieces := self._mapped) is None:
            merged, shards = _merge_ranges(shards, starts, stops)
            names = [self._names[shard] for shard in merged[0]]
            pieces = list(map(np.ascontiguousarray, self._store.read(names, merged[1], merged[2])))
            self._check_sizes(merged[0], pieces, merged[2] - merged[1])
            starts, stops = starts - merged[1, shards], stops - merged[1, shards]
        places = np.stack([shards, starts, stops], axis=1).tolist()
        return [pieces[piece][start:stop] for piece, start, stop in places]

    def _check_sizes(self, shards: Any, pieces: Sequence[np.ndarray], sizes: Any) -> None:
        """The kernels check no bounds, so nothing that a store gives is taken on trust."""
        for shard, piece, size in zip(shards, pieces, sizes, strict=True):
            if piece.dtype != np.uint8 or piece.shape != (size,):
                cause = f"its store gave {piece.dtype}{list(piece.shape)} where {size} bytes belong"
                raise records.damaged(self.folder / self._names[shard], cause)


def _addresses_of(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([array.ctypes.data for array in arrays], np.int64)


def _merge_ranges(
    shards: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """[3, M]: the shard, start and stop of ranges that cover these N, and [N]: which covers each."""
    bases = shards << _SHARD_SHIFT
    order = np.argsort(bases + starts, kind="stable")
    begins, reach = (bases + starts)[order], np.maximum.accumulate((bases + stops)[order])
    is_first, is_last = np.ones((2, len(order)), bool)
    is_first[1:] = is_last[:-1] = begins[1:] > reach[:-1] + _BYTES_BRIDGED
    covering = np.empty(len(order), np.int64)
    covering[order] = np.cumsum(is_first) - 1
    firsts = order[is_first]
    return np.stack([shards[firsts], starts[firsts], reach[is_last] - bases[firsts]]), covering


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
