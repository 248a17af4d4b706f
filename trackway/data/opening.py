"""Opens one dataset of a mixture: its folder, its store, and the shards that its loader keeps to."""

import contextlib
import functools
import logging
from pathlib import Path

from trackway.buckets import as_path, is_remote
from trackway.data.config import DataConfig
from trackway.data.pins import DatasetPin, Pin, ShardPin
from trackway.data.sampling import mixture
from trackway.data.sampling.episodes import Episodes
from trackway.data.splits import choose_splits
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.bucket import BucketPath, is_bucket
from trackway.data.storage.disk_cache import BlockFile, DiskCachedStore
from trackway.data.storage.scan import CannotIndex, NotIndexed, open_split_index
from trackway.data.storage.schema import Shard, find_dataset, read_schema, read_splits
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
        self, name: str, config: DataConfig, open_store: OpenStore | None, pin: Pin
    ) -> None:
        self._name, self._config = name, config.datasets[name]
        self.folder = find_dataset(_locate(self._config.path))
        self.is_local = isinstance(self.folder, Path)
        self._store = (open_store or _default_store(config))(self.folder)
        self._may_scan = not self._config.index and (self.is_local or open_store is not None)
        self._schema, listed = read_schema(self.folder), read_splits(self.folder)

        self.splits = choose_splits(name, self._config, listed)
        self._shards = {role: listed[split] for role, split in self.splits.items()}
        index = self._index("train", self._index_folder() if self._config.index else self.folder)
        if before := pin.datasets.get(name):
            index = self._as_pinned(index, before, listed)
        elif name in pin.selections and not (self._config.filter or self._config.transform):
            index = self._as_selected(index, pin.selections[name])
        self._shards["train"] = self._shards["train"][: len(index.shards)]
        self._train_index = index
        counts = {role: len(shards) for role, shards in self._shards.items()}
        self.pin = DatasetPin(self.splits, counts, index.digest, index.fingerprint)

    @functools.cached_property
    def train(self) -> Episodes:
        return self._episodes("train", self._train_index)

    def validation(self) -> Episodes | None:
        if "val" not in self.splits:
            return None
        return self._episodes("val", self._index("val", self._index_folder()))

    def total_steps(self) -> int:
        """In all of its splits, less those that its config drops from each episode."""
        return int(self.train.lengths.sum())

    def stored_statistics(self) -> Statistics:
        """What `convert` or `index` measured, if that was on exactly the selected episodes."""
        content = self.train.fingerprint
        indexed = self._config.index and mixture.stored_statistics(self._index_folder(), content)
        return indexed or mixture.stored_statistics(self.folder, content)

    def _index_folder(self) -> AnyPath:
        """Located afresh, since an append may have replaced the files that were listed."""
        return locate_folder(self._config.index or str(self.folder))

    def _index(self, role: str, folder: AnyPath) -> SplitIndex:
        split, shards = self.splits[role], self._shards[role]
        try:
            index = open_split_index(
                self.folder, split, self._schema, self._store, shards, folder, self._may_scan
            )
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

    def _as_pinned(
        self, index: SplitIndex, pin: DatasetPin, listed: dict[str, list[Shard]]
    ) -> SplitIndex:
        """Other data is opened as it is, and whoever compares the fingerprints then says so."""
        earlier = index.first_shards(pin.shards["train"], pin.fingerprint)
        if earlier.digest != pin.digest or not listed.keys() >= set(pin.splits.values()):
            return index
        self.splits = pin.splits
        self._shards = {role: listed[s][: pin.shards[role]] for role, s in pin.splits.items()}
        self._report_appended(index, earlier)
        return earlier

    def _as_selected(self, index: SplitIndex, fingerprint: str) -> SplitIndex:
        for count in range(len(index.shards), 0, -1):
            stored = self._stored("train", index.first_shards(count))
            if Episodes(stored, self._config).fingerprint == fingerprint:
                self._report_appended(index, stored.index)
                return stored.index
        return index

    def _report_appended(self, index: SplitIndex, earlier: SplitIndex) -> None:
        if count := len(index.sizes) - len(earlier.sizes):
            log.info("Dataset '%s': %d episodes appended since are left out.", self._name, count)

    def _stored(self, role: str, index: SplitIndex) -> StoredSplit:
        return StoredSplit(self.folder, self.splits[role], self._store, index)

    def _episodes(self, role: str, index: SplitIndex) -> Episodes:
        episodes = Episodes(self._stored(role, index), self._config)
        if left_out := len(index.sizes) - len(episodes.ids):
            log.info(
                "Dataset '%s': %d of %d episodes of %s are left out.",
                *(self._name, left_out, len(index.sizes), self.splits[role]),
            )
        return episodes


def open_datasets(
    config: DataConfig, open_store: OpenStore | None, pin: Pin
) -> dict[str, OpenedDataset]:
    """Those in buckets open side by side, since each waits for a dozen answers in turn."""
    datasets, pool = config.active_datasets(), shared_pool("opening", _OPENED_AT_ONCE)
    early = {
        name: pool.submit(OpenedDataset, name, config, None, pin)
        for name, dataset in datasets.items()
        if is_bucket(dataset.path) and not open_store
    }
    return {
        name: early[name].result()
        if name in early
        else OpenedDataset(name, config, open_store, pin)
        for name in datasets
    }


def pin_local_shards(config: DataConfig) -> Pin:
    """Remote ones are pinned when the stream opens, since only TensorFlow may be able to list them."""
    streams = {}
    for name, dataset in config.active_datasets().items():
        if not is_remote(dataset.path):
            with contextlib.suppress(TrackwayError, OSError):  # Opening will report it.
                listed = read_splits(find_dataset(as_path(dataset.path)))
                streams[name] = ShardPin.of(choose_splits(name, dataset, listed), listed)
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
