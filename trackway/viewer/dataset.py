"""The dataset being viewed. A *row* is an episode's place in it, through all splits, `train` first."""

import bisect
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from trackway.buckets import file_version
from trackway.data.episode import EpisodeBytes
from trackway.data.flags import dataset_name
from trackway.data.storage.bucket import BucketPath
from trackway.data.storage.description import Description
from trackway.data.storage.manifest import Manifest
from trackway.data.storage.schema import find_splits, first_episode_ids, read_schema
from trackway.data.storage.shards import StoredSplit
from trackway.data.storage.split_index import WholeIndex
from trackway.data.storage.stores import locate_folder
from trackway.data.stored_episodes import StoredEpisodes
from trackway.errors import TrackwayError
from trackway.files import AnyPath, fingerprint
from trackway.viewer.episode import ViewedEpisode
from trackway.viewer.summaries import Summary, read_summaries

_EPISODES_KEPT = 2  # Without an index, each holds its whole record.
_ROWS_AT_ONCE = 4096


class _Split(StoredEpisodes):
    """Gives frames as they are encoded, and the index itself."""

    @property
    def stored(self) -> StoredSplit | None:
        return self._indexed[self._split]

    def source(self, place: int) -> EpisodeBytes:
        number = bisect.bisect(self._firsts, place) - 1
        return self._locate(self._parts[number], place - self._firsts[number])


class Dataset:
    def __init__(self, path: str, index: str | None = None) -> None:
        self.folder, listed = find_splits(locate_folder(path))
        self.name, self.schema = dataset_name(str(self.folder)), read_schema(self.folder)
        self.description = Description.of(Manifest(self.folder))
        self.splits = {
            split: range(first, first + count)
            for split, first in first_episode_ids(listed).items()
            if (count := sum(shard.episodes for shard in listed[split]))
        }
        if not self.splits:
            raise TrackwayError(f"{self.folder} has no episodes, so there is nothing to view.")
        self._splits = {name: _Split(str(self.folder), name, index, listed) for name in self.splits}
        self.is_indexed = all(split.stored for split in self._splits.values())

        shards = [shard for split in self.splits for shard in listed[split]]
        self._shard_stops = list(itertools.accumulate(shard.episodes for shard in shards))
        files = [file for shard in shards if (file := self.folder / shard.name).is_file()]
        self.bytes = sum(file.stat().st_size for file in files)
        # It changes when any shard does, as when a damaged one is replaced.
        self.version = fingerprint(
            [repr(self.schema), self._shard_stops, self.is_indexed, [*map(_version, files)]]
        )
        self.episode = functools.lru_cache(_EPISODES_KEPT)(self._open)

    def __len__(self) -> int:
        return self._shard_stops[-1]

    def place(self, row: int) -> tuple[str, int]:
        """A row's split, and its place in that."""
        for split, rows in self.splits.items():
            if row in rows:
                return split, row - rows.start
        raise TrackwayError(f"{self.folder} has {len(self):,} episodes, and none in row {row}.")

    def rest_of_shard(self, row: int) -> range:
        return range(row, self._shard_stops[bisect.bisect(self._shard_stops, row)])

    def indexed_rows(self) -> list[range]:
        """Those whose `summaries` are cheap. With format 1, a bucket must send whole records."""
        return [
            rows
            for split, rows in self.splits.items()
            if (stored := self._splits[split].stored)
            and (stored.is_mapped or not isinstance(stored.index, WholeIndex))
        ]

    def rows(self) -> Iterator[tuple[int, str, int | None, int | None]]:
        """Each row with its split, and with its id and length if no record must be read for them."""
        for split, rows in self.splits.items():
            if (stored := self._splits[split].stored) is None:
                # Our own episodes carry their ids. Other tools' are numbered by their rows.
                yield from ((r, split, None if self.schema.is_converted else r, None) for r in rows)
                continue
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                part = slice(first, first + _ROWS_AT_ONCE)
                ids, lengths = stored.episode_ids[part].tolist(), stored.lengths[part].tolist()
                yield from zip(rows[part], itertools.repeat(split), ids, lengths)

    def summaries(self, rows: range) -> list[Summary]:
        """Of rows of one indexed split."""
        split, place = self.place(rows.start)
        stored = self._splits[split].stored
        assert stored
        return read_summaries(stored, np.arange(place, place + len(rows)))

    def _open(self, row: int) -> ViewedEpisode:
        name, place = self.place(row)
        split = self._splits[name]
        return ViewedEpisode(self.schema, split.source(place), split.stored, place)


def _version(path: AnyPath | BucketPath) -> object:
    return [str(path), path.stat().etag] if isinstance(path, BucketPath) else file_version(path)
