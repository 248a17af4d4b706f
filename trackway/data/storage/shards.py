"""Reads single steps out of TFRecord shards, wherever a store keeps them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from trackway.data.storage import examples, gather
from trackway.data.storage.blocks import Ranges, Records
from trackway.data.storage.examples import INT64_LIST, Span
from trackway.data.storage.fetched_records import BYTES_BRIDGED, FetchedRecords
from trackway.data.storage.indexer import indexed_lists
from trackway.data.storage.mapped_records import MappedRecords
from trackway.data.storage.pages import KEPT_BYTES
from trackway.data.storage.ranges import SHARD_BITS, merge_ranges
from trackway.data.storage.scan import open_split_index
from trackway.data.storage.schema import TEXT, Field, Schema, read_schema
from trackway.data.storage.split_index import SplitIndex
from trackway.data.storage.stores import ShardStore, default_store
from trackway.files import AnyPath

# For each key: episodes [N], and the first and the last step [N] that is needed of each.
Windows = Mapping[str, tuple[np.ndarray, np.ndarray, np.ndarray]]

_STEPS_HELD_IN_A_PASS, _EPISODES_HELD_IN_A_PASS = 1 << 17, 2048


class StoredSplit:
    """One split of an RLDS dataset. Episodes are numbered from 0 in shard order."""

    def __init__(
        self,
        folder: AnyPath,
        split: str,
        store: ShardStore | None = None,
        index: SplitIndex | None = None,
        schema: Schema | None = None,
    ) -> None:
        self.folder = folder
        self.schema = schema or read_schema(folder)
        store = store or default_store(folder)
        self.index = index = index or open_split_index(folder, split, self.schema, store)
        self.fingerprint = index.fingerprint
        self.lengths = index.lengths
        self.episode_ids = index.episode_ids
        self.has_filler = index.has_filler

        mapped = store.mapped([shard.name for shard in index.shards])
        self._mapped = None if mapped is None else MappedRecords(folder, index, mapped)
        self.records: Records = self._mapped or FetchedRecords(folder, index, store)
        self.is_mapped = mapped is not None
        self._lists = indexed_lists(self.schema)
        self._numbers = {name: number for number, name in enumerate(self._lists)}

    def numbers(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Values [B, K, D] of a numeric field at `steps` [B, K] of `episodes` [B]."""
        name, field = self._name(key), self.schema.fields[key]
        if field.encoding == "zlib":
            strings = self.strings(key, np.repeat(episodes, steps.shape[1]), steps.ravel())
            values = examples.decode_tensors([string.tobytes() for string in strings], field)
            return values.reshape(*steps.shape, field.size)
        lengths = self.lengths[episodes]
        if key not in self.schema.steps:
            steps, lengths = np.zeros_like(steps), np.ones_like(lengths)
        if examples.list_kind(field) == INT64_LIST:
            return self._integers(name, episodes, steps, lengths).astype(field.dtype)
        skip, width = examples.row_layout(field)
        out = np.empty((*steps.shape, width), np.uint8)
        column, mapped = self._numbers[name], self._mapped
        lists = mapped.column(column, len(out), out.size) if mapped else None
        if lists is not None:
            starts = lists[episodes]
        else:
            firsts, stops = gather.step_bounds(lengths, steps)
            addresses, _memory = self.records.locate(self._ranges(name, episodes, firsts, stops))
            starts = addresses - firsts * (skip + width)
        gather.gather_rows(starts, lengths, steps, skip, out)
        self.records.confirm(episodes)
        return out.view(field.dtype if field.encoding == "bytes" else "<f4")

    def is_checked(self, key: str) -> bool:
        """Whether all of a field has been checked, so that `addresses` reads nothing."""
        column = self._numbers[self._name(key)]
        return self._mapped is not None and self._mapped.column(column) is not None

    def addresses(self, key: str) -> np.ndarray | None:
        """Where each episode's values of a field lie in memory, for as long as this object lives.

        None if the store does not map its shards. The whole field is checked first.
        """
        if self._mapped is None:
            return None
        lists = self._mapped.column(column := self._numbers[self._name(key)])
        return self._mapped.check_column(column) if lists is None else lists

    def strings(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> list[np.ndarray]:
        """The bytes of an image or a text at `steps` [N] of `episodes` [N]."""
        if key not in self.schema.steps:
            lists = self._whole_lists(key, episodes)
            places = [examples.locate_strings(data, span)[0] for data, span in lists]
            return [
                np.frombuffer(data, np.uint8, size, start)
                for (data, _), (start, size) in zip(lists, places, strict=True)
            ]
        episodes, steps = np.asarray(episodes), np.asarray(steps)
        gather.step_bounds(self.lengths[episodes], steps[:, None])
        starts, sizes = self.index.strings(episodes, steps, self.index.string_keys.index(key)).T
        return self._copies(Ranges(episodes, starts, starts + sizes))

    def column(self, key: str, episode: int) -> np.ndarray:
        """A whole numeric or text field of one episode, [T, ...] or [1, ...]."""
        return examples.as_array(self.whole_list(self._name(key), episode))

    def whole_list(self, name: str, episode: int) -> examples.Column:
        """As `examples.decode_column`. A step field's name starts with `steps/`."""
        ((data, span),) = self._whole_lists(name, np.array([episode]))
        return examples.decode_column(data, span, self._lists[name])

    def episode_fields(self, episode: int) -> dict[str, np.ndarray]:
        """An episode's own numeric and text fields, each [1, ...]."""
        return {
            name: examples.as_array(self.whole_list(name, episode))
            for name, field in self._lists.items()
            if name in self.schema.episode and (field.is_numeric or field == TEXT)
        }

    def describe(self, episode: int) -> dict[str, Any]:
        """Its `shard` and its `metadata`, whose entries also stand by themselves."""
        metadata = {
            key.removeprefix("episode_metadata/"): values.tolist()[0]
            for key, values in self.episode_fields(episode).items()
        }
        shard = self.index.shards[self.index.positions[episode] >> SHARD_BITS]
        return metadata | {"shard": str(self.folder / shard.name), "metadata": metadata}

    def bytes_per_step(self, key: str, episodes: np.ndarray) -> float:
        """Of one field, on average over these episodes."""
        starts, stops = self.index.spans(episodes, self._numbers[self._name(key)]).T
        return float((stops - starts).sum() / max(self.lengths[episodes].sum(), 1))

    def hold(self, windows: Windows, only_missing: bool = False) -> object:
        """Read all of these at once. Unless they are mapped, they stay while the result lives."""
        return self.records.hold(self._joined_ranges(windows), only_missing) if windows else None

    def count_requests(self, windows: Windows) -> int:
        """About how many `hold` would make for one run, were the shards in a bucket."""
        if not windows:
            return 0
        episodes, starts, stops = self._joined_ranges(windows)
        origins = self.index.positions[episodes]
        requests = len(merge_ranges(origins + starts, origins + stops, BYTES_BRIDGED)[0])
        # A table too large to keep is asked once more for each run.
        return requests + (4 * self.index.block_count > KEPT_BYTES)

    def in_order(self, keys: Iterable[str], episodes: np.ndarray) -> Iterator[int]:
        """Each of `episodes`, while its `keys` are in memory."""
        keys, ends, first = list(keys), self.lengths[episodes].cumsum(), 0
        while first < len(episodes):
            stop = ends.searchsorted(ends[first] + _STEPS_HELD_IN_A_PASS, "right")
            some = episodes[first : min(stop, first + _EPISODES_HELD_IN_A_PASS)]
            _hold = self.hold(dict.fromkeys(keys, (some, 0 * some, self.lengths[some] - 1)))
            first += len(some)
            yield from some.tolist()

    def prefetch_index(self, windows: Windows) -> None:
        """Read the index's entries for all of these at once."""
        if windows:
            self.index.prefetch(*map(np.concatenate, zip(*windows.values(), strict=True)))

    def _joined_ranges(self, windows: Windows) -> Ranges:
        self.prefetch_index(windows)
        ranges = [
            self._ranges(self._name(key), episodes, firsts, lasts + 1)
            for key, (episodes, firsts, lasts) in windows.items()
        ]
        return Ranges(*map(np.concatenate, zip(*ranges, strict=True)))

    def _name(self, key: str) -> str:
        return f"steps/{key}" if key in self.schema.steps else key

    def _ranges(
        self, name: str, episodes: np.ndarray, firsts: np.ndarray, stops: np.ndarray
    ) -> Ranges:
        """The bytes that hold the steps from `firsts` up to `stops` of a list."""
        field, index = self._lists[name], self.index
        starts, ends = index.spans(episodes, self._numbers[name]).T
        if name in self.schema.episode:
            return Ranges(episodes, starts, ends)
        if field.varies_in_size:
            # With the bytes that come between strings, so that a whole list can be decoded.
            column = index.string_keys.index(name.removeprefix("steps/"))
            begins = np.where(firsts > 0, index.strings(episodes, firsts, column)[:, 0], starts)
            return Ranges(episodes, begins, index.strings(episodes, stops - 1, column).sum(axis=1))
        if examples.list_kind(field) != INT64_LIST:
            stride = sum(examples.row_layout(field))
            return Ranges(episodes, starts + firsts * stride, starts + stops * stride)
        if interval := index.seek_intervals.get(name):
            after = -(-stops // interval)
            is_inside = after * interval < self.lengths[episodes]
            starts = index.seeks(episodes, name, firsts // interval)
            ends = np.where(is_inside, index.seeks(episodes, name, after * is_inside), ends)
        return Ranges(episodes, starts, ends)

    def _integers(
        self, name: str, episodes: np.ndarray, steps: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        field = self._lists[name]
        ranges = self._ranges(name, episodes, *gather.step_bounds(lengths, steps))
        sizes = ranges.stops - ranges.starts
        if interval := self.index.seek_intervals.get(name):
            numbers, skipped = np.divmod(steps, interval)
            seeks = self.index.seeks(episodes[:, None], name, numbers) - ranges.starts[:, None]
        else:  # Only where each takes one byte can a step be found without reading those before.
            is_even = (sizes == lengths.astype(np.int64) * field.size)[:, None]
            seeks, skipped = steps * field.size * is_even, steps * ~is_even
        addresses, _memory = self.records.locate(ranges)
        out = np.empty((*steps.shape, field.size), np.uint64)
        gather.gather_varints(addresses, sizes, seeks, skipped, out)
        self.records.confirm(episodes)
        return out.view(np.int64)

    def _whole_lists(self, name: str, episodes: np.ndarray) -> list[tuple[bytes, Span]]:
        field: Field = self._lists[name]
        pieces = self._copies(Ranges(episodes, *self.index.spans(episodes, self._numbers[name]).T))
        return [(data.tobytes(), Span(examples.list_kind(field), 0, len(data))) for data in pieces]

    def _copies(self, ranges: Ranges) -> list[np.ndarray]:
        """A view would change with its file, after the last chance to notice."""
        addresses, _memory = self.records.locate(ranges)
        sizes = ranges.stops - ranges.starts
        stops = sizes.cumsum()
        buffer = np.empty(sizes.sum(), np.uint8)
        gather.copy_ranges(buffer.ctypes.data + stops - sizes, addresses, sizes)
        self.records.confirm(ranges.episodes)
        places = zip((stops - sizes).tolist(), stops.tolist(), strict=True)
        return [buffer[start:stop] for start, stop in places]
