"""Opens one dataset of a mixture: its folder, its store, and the shards that its loader keeps to."""

import contextlib
import functools
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trackway.buckets import as_path, is_remote
from trackway.data.config import DataConfig, DatasetConfig
from trackway.data.pins import DatasetPin, Pin, ShardPin
from trackway.data.sampling import mixture
from trackway.data.sampling.edited import longest_edited
from trackway.data.sampling.episodes import Episodes
from trackway.data.splits import Selection
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.bucket import BucketPath, is_bucket
from trackway.data.storage.description import Description
from trackway.data.storage.disk_cache import BlockFile, DiskCachedStore
from trackway.data.storage.edits import Edits, read_edits
from trackway.data.storage.joined_index import JoinedIndex
from trackway.data.storage.manifest import Manifest
from trackway.data.storage.scan import CannotIndex, NotIndexed, open_split_index
from trackway.data.storage.schema import Shard, find_splits, read_schema
from trackway.data.storage.sequences import as_indexed
from trackway.data.storage.shards import StoredSplit
from trackway.data.storage.split_index import SplitIndex, WholeIndex
from trackway.data.storage.stores import OpenStore, ShardStore, default_store, locate_folder
from trackway.errors import TrackwayError
from trackway.files import AnyPath, cache_folder
from trackway.threads import shared_pool

log = logging.getLogger(__name__)

_OPENED_AT_ONCE = 16


class OpenedDataset:
    """Its shards are listed once. Whatever is appended later is not seen, in any split."""

    def __init__(
        self,
        name: str,
        config: DataConfig,
        open_store: OpenStore | None,
        pin: Pin,
        edits: Edits | None = None,
    ) -> None:
        """`edits` are those that an earlier loader read, since their file may have changed."""
        self._name, self._config = name, config.datasets[name]
        self.folder, self._listed = find_splits(_locate(self._config.path))
        self.is_local = isinstance(self.folder, Path)
        self._store = (open_store or _default_store(config))(self.folder)
        self._may_scan = not self._config.index and (self.is_local or open_store is not None)
        self._indexes: dict[str, SplitIndex] = {}
        self._opened: dict[tuple[str, ...], StoredSplit] = {}
        # Whatever is opened along with the dataset shares one listing of this folder.
        self._first_index_folder = self._index_folder() if self._config.index else self.folder
        stored = read_schema(self.folder)
        self._schema = as_indexed(stored, self.folder, self._listed, self._first_index_folder)
        self.description = Description.of(Manifest(self.folder))
        self.edits = edits or read_edits(self._config.edits, self.folder)

        before = pin.datasets.get(name)
        selection = before and self._as_pinned(before)
        self._selection = selection = selection or Selection.of(name, self._config, self._listed)
        is_plain = not (self._config.filter or self._config.transform)
        if not before and name in pin.selections and is_plain and not selection.is_sliced("train"):
            self._selection = selection = self._as_selected(pin.selections[name])
        self.splits = selection.splits
        train = self._stored("train", self._first_index_folder)
        index, self._longest = train.index, before.longest_episode if before else None
        # A run that began without it keeps each return to go over its episode's own steps.
        if self._config.transform and not (before or name in pin.selections):
            self._longest = longest_edited(train, self._config, self.edits)
        shards = ShardPin.of(selection)
        self.pin = DatasetPin(
            self.splits,
            shards.shards,
            index.digest,
            index.fingerprint,
            listed=shards.listed,
            longest_episode=self._longest,
        )
        self._report_appended()
        selection.warn_of_validation()

    @functools.cached_property
    def train(self) -> Episodes:
        return self._episodes("train")

    def validation(self) -> Episodes | None:
        if "val" not in self.splits:
            return None
        self._selection.refuse_empty("val")
        return self._episodes("val")

    def total_steps(self) -> int:
        """In all of its splits, less those that its config drops from each episode."""
        try:
            indexes = [
                self._index(split, shards, self._first_index_folder)
                for split, shards in self._selection.listed.items()
                if any(shard.episodes for shard in shards)
            ]
        except NotIndexed as error:  # It is no reason to fall back to streaming.
            raise TrackwayError(
                f"Dataset '{self._name}': `weight_by_size` counts the steps of every split. "
                f"{error}. Or set `weight_by_size` to true, which counts training samples alone."
            ) from None
        return sum(steps_left(index.lengths, self._config) for index in indexes)

    def stored_statistics(self) -> Statistics:
        """What `convert` or `index` measured, if that was on exactly the selected episodes."""
        content = self.train.fingerprint
        indexed = self._config.index and mixture.stored_statistics(self._index_folder(), content)
        return indexed or mixture.stored_statistics(self.folder, content)

    def _index_folder(self) -> AnyPath:
        """Located afresh, since an append may have replaced the files that were listed."""
        return locate_folder(self._config.index or str(self.folder))

    def _index(self, split: str, shards: list[Shard], folder: AnyPath | None) -> SplitIndex:
        """Of a split's first shards. `folder` is where indexes lie, or None to locate that afresh."""
        if split not in self._indexes or len(self._indexes[split].shards) < len(shards):
            self._indexes[split] = self._open_index(split, shards, folder or self._index_folder())
        return self._indexes[split].first_shards(len(shards))

    def _open_index(self, split: str, shards: list[Shard], folder: AnyPath) -> SplitIndex:
        dataset = self.folder, split, self._schema, self._store
        try:
            index = open_split_index(*dataset, shards, folder, self._may_scan, self._listed)
        except NotIndexed as error:
            if self._config.index:
                raise TrackwayError(f"Dataset '{self._name}', in {folder}: {error}.") from None
            raise
        if isinstance(index, WholeIndex) and not self.is_local:
            log.warning(
                "The index of %s has format 1, so it is read whole, and so is each episode once. "
                "`trackway index` writes a newer one.",
                self.folder,
            )
        return index

    def _joined(self, selection: Selection, role: str, folder: AnyPath | None) -> SplitIndex:
        """One index of all the splits that hold a role's episodes."""
        splits = selection.stored_splits(role)
        indexes = [self._index(split, selection.listed[split], folder) for split in splits]
        if len({type(index) for index in indexes}) > 1:
            raise TrackwayError(
                f"Dataset '{self._name}': the indexes of {' and '.join(splits)} have different "
                f"formats, so they cannot be read together. Run `trackway index {self.folder}`."
            )
        return indexes[0] if len(indexes) == 1 else JoinedIndex(indexes)

    def _as_pinned(self, pin: DatasetPin) -> Selection | None:
        """Other data is opened as it is, and whoever compares the fingerprints then says so."""
        if not (selection := pin.selection(self._name, self._config, self._listed)):
            return None
        splits = selection.stored_splits("train")
        for split in splits:  # Should it need a scan, one of all its shards serves others too.
            self._index(split, self._listed[split], self._first_index_folder)
        index = self._joined(selection, "train", self._first_index_folder)
        if index.digest != pin.digest:
            return None
        index.fingerprint = pin.fingerprint  # Measuring it would read the whole table.
        self._opened[splits] = self._stored_split(splits, index)
        return selection

    def _as_selected(self, fingerprint: str) -> Selection:
        split = self._config.split
        shards = self._listed[split]
        for count in range(len(shards), 0, -1):
            index = self._index(split, shards[:count], self._first_index_folder)
            stored = self._stored_split((split,), index)
            if Episodes(stored, self._config, edits=self.edits).fingerprint == fingerprint:
                self._opened[split,] = stored
                listed = self._listed | {split: shards[:count]}
                return Selection(self._name, self._selection.splits, listed)
        return self._selection

    def _report_appended(self) -> None:
        count = sum(
            shard.episodes
            for split in self._selection.stored_splits("train")
            for shard in self._listed[split][len(self._selection.listed[split]) :]
        )
        if count:
            log.info("Dataset '%s': %d episodes appended since are left out.", self._name, count)

    def _stored_split(self, splits: tuple[str, ...], index: SplitIndex) -> StoredSplit:
        return StoredSplit(self.folder, "+".join(splits), self._store, index, self._schema)

    def _stored(self, role: str, folder: AnyPath | None = None) -> StoredSplit:
        """Slices of one split share it."""
        if (splits := self._selection.stored_splits(role)) not in self._opened:
            index = self._joined(self._selection, role, folder)
            self._opened[splits] = self._stored_split(splits, index)
        return self._opened[splits]

    def _episodes(self, role: str) -> Episodes:
        stored = self._stored(role)
        rows = self._selection.rows(role) if self._selection.is_sliced(role) else None
        episodes = Episodes(stored, self._config, rows, self._longest, self.edits)
        count = len(stored.lengths if rows is None else rows)
        if left_out := count - len(episodes.ids):
            log.info(
                "Dataset '%s': %d of %d episodes of %s are left out.",
                *(self._name, left_out, count, self.splits[role]),
            )
        return episodes


def steps_left(lengths: np.ndarray, config: DatasetConfig) -> int:
    """In episodes of these lengths, once the config has dropped some from each."""
    return int(np.maximum(lengths - sum(config.dropped_steps), 0).sum(dtype=np.int64))


def open_datasets(
    config: DataConfig, open_store: OpenStore | None, pin: Pin, edits: Mapping[str, Edits]
) -> dict[str, OpenedDataset]:
    """Those in buckets open side by side, since each waits for a dozen answers in turn."""
    datasets, pool = config.active_datasets(), shared_pool("opening", _OPENED_AT_ONCE)
    early = {
        name: pool.submit(OpenedDataset, name, config, None, pin, edits.get(name))
        for name, dataset in datasets.items()
        if is_bucket(dataset.path) and not open_store
    }
    try:
        return {
            name: early[name].result()
            if name in early
            else OpenedDataset(name, config, open_store, pin, edits.get(name))
            for name in datasets
        }
    except NotIndexed as first:
        errors = {name: opening.exception() for name, opening in early.items()}
        if others := [n for n, e in errors.items() if isinstance(e, NotIndexed) and e is not first]:
            raise NotIndexed(f"{first}. Do the same for {', '.join(others)}") from None
        raise


def pin_local_shards(config: DataConfig) -> Pin:
    """Remote ones are pinned when the stream opens, since only TensorFlow may be able to list them."""
    streams = {}
    for name, dataset in config.active_datasets().items():
        if not is_remote(dataset.path):
            with contextlib.suppress(TrackwayError, OSError):  # Opening will report it.
                _, listed = find_splits(as_path(dataset.path))
                streams[name] = ShardPin.of(Selection.of(name, dataset, listed))
    return Pin(streams=streams)


def _locate(path: str) -> AnyPath:
    try:
        return locate_folder(path)
    except TrackwayError as error:
        if is_remote(path) and not is_bucket(path):  # TensorFlow may know what fsspec does not.
            raise CannotIndex(str(error).removesuffix(".")) from None
        raise


def _default_store(config: DataConfig) -> OpenStore:
    def open_store(folder: AnyPath) -> ShardStore:
        if isinstance(folder, BucketPath) and config.disk_cache_bytes:
            blocks = BlockFile(cache_folder() / "blocks", config.disk_cache_bytes)
            return DiskCachedStore(folder, blocks)
        return default_store(folder)

    return open_store
