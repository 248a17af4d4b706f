"""`trackway.episodes`: a dataset's episodes as they are stored, with or without an index."""

import bisect
import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from trackway.data.episode import Episode, EpisodeBytes
from trackway.data.slices import Listing
from trackway.data.splits import Selection, ShardPart
from trackway.data.storage.examples import Column, MalformedRecord
from trackway.data.storage.scan import find_index, stamp_shards
from trackway.data.storage.schema import find_splits, first_episode_ids, read_schema
from trackway.data.storage.shards import StoredSplit
from trackway.data.storage.stores import default_store, locate_folder
from trackway.data.storage.whole_records import RecordParser, ShardRecords, WholeRecord
from trackway.errors import TrackwayError


def episodes(
    path: str | os.PathLike[str],
    split: str = "train",
    *,
    index: str | os.PathLike[str] | None = None,
) -> Sequence[Episode]:
    """Read the episodes of any RLDS dataset, as they are stored.

    It needs no TensorFlow, and writes no index. With an index, only the fields and frames that you
    ask for are read. Without one, an episode's whole record is read when it is first used.

    Args:
        path: The dataset's folder, on a disk or in a bucket.
        split: A split, or a slice as TFDS writes it, such as `"train[:10%]"` or `"train+test"`.
        index: The folder that `trackway index --out` wrote. An index beside the shards is found
            without it.

    Returns:
        A sequence of episodes in file order. Each is a nested mapping of its T stored steps:

        - A step field is a NumPy array `[T, ...]` in its stored shape, type and units. Text is an
          array of `str`.
        - An image field acts as an array `[T, H, W, C]`. It decodes only the frames that you index,
          and `np.asarray` decodes all.
        - `episode.id` is the `episode_id` of batches, and `episode.length` is T.
        - `episode.metadata` has the fields that belong to the whole episode.
        - `episode.has_filler` says that the last step holds only the final observation. Its action
          and reward are then placeholders. In another tool's dataset this follows `is_last`,
          although Open X's datasets keep a real action there.

    Examples:
        >>> import trackway
        >>> episodes = trackway.episodes("data/demos", split="train")
        >>> episode = episodes[0]
        >>> len(episodes), episode.id, episode.length, episode.metadata["source_episode"]
        (7, 0, 20, 'demo_0')
        >>> episode["action"][: episode.length - episode.has_filler].shape
        (20, 2)
        >>> episode["observation"]["wrist"][5].shape
        (32, 32, 3)
    """
    return StoredEpisodes(str(path), split, None if index is None else str(index))


class StoredEpisodes(Sequence[Episode]):
    """Its shards are listed once, so neither it nor a pickled copy sees what is appended later."""

    def __init__(
        self, path: str, split: str, index: str | None, listed: Listing | None = None
    ) -> None:
        self._folder, now = find_splits(locate_folder(path))
        self._split, self._index, self._listed = split, index, listed or now
        self._schema = read_schema(self._folder)
        selection = Selection(path, {"train": split}, self._listed)
        self._parts = selection.shard_parts("train")
        self._firsts = [0, *itertools.accumulate(part.stop - part.start for part in self._parts)]
        self._first_ids = first_episode_ids(self._listed)
        self._indexed = {name: self._open(name) for name in selection.stored_splits("train")}
        self._parser = RecordParser(self._schema)
        self._shards = {part.shard: ShardRecords(self._folder, part.shard) for part in self._parts}

    def __len__(self) -> int:
        return self._firsts[-1]

    @overload
    def __getitem__(self, at: int) -> Episode: ...
    @overload
    def __getitem__(self, at: slice) -> list[Episode]: ...
    def __getitem__(self, at: int | slice) -> Episode | list[Episode]:
        if isinstance(at, slice):
            return [self[place] for place in range(len(self))[at]]
        if not -len(self) <= at < len(self):
            raise IndexError(f"'{self._split}' has {len(self)} episodes, and none at {at}.")
        place = range(len(self))[at]
        number = bisect.bisect(self._firsts, place) - 1
        part = self._parts[number]
        locate = functools.partial(self._locate, part, part.start + place - self._firsts[number])
        return Episode(self._schema, locate, str(self._folder))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the shards for itself: mapped addresses mean nothing there."""
        return type(self), (str(self._folder), self._split, self._index, self._listed)

    def __repr__(self) -> str:
        return f"<{len(self)} episodes of '{self._split}' in {self._folder}>"

    def _open(self, split: str) -> StoredSplit | None:
        """The split through its index, if it has one."""
        folder, schema, shards = self._folder, self._schema, self._listed[split]
        if not (self._index or all((folder / shard.name).is_file() for shard in shards)):
            return None  # The first shards of a download are enough for a slice of them.
        store, stamps = default_store(folder), stamp_shards(folder, shards)
        where = locate_folder(self._index) if self._index else None
        index = find_index(folder, split, schema, store, stamps, self._first_ids[split], where)
        if self._index and not index:
            raise TrackwayError(
                f"{self._index} has no index of split {split} of {folder} as it is now. Run "
                f"`trackway index {folder} --out {self._index}`, or drop `index`."
            )
        return StoredSplit(folder, split, store, index, schema) if index else None

    def _locate(self, part: ShardPart, number: int) -> EpisodeBytes:
        """A shard's episode of this number."""
        if stored := self._indexed[part.split]:
            return _Indexed(stored, part.first_id - self._first_ids[part.split] + number)
        shard = self._shards[part.shard]
        try:
            return WholeRecord(self._parser, shard.read(number), part.first_id + number)
        except MalformedRecord as error:
            raise TrackwayError(
                f"{shard.path}, record {number}: {error}. Read it with TFDS."
            ) from None


class _Indexed:
    def __init__(self, stored: StoredSplit, row: int) -> None:
        self._stored, self._row = stored, row
        self.id, self.length = int(stored.episode_ids[row]), int(stored.lengths[row])
        self.has_filler = bool(stored.has_filler[row])

    def whole_list(self, name: str) -> Column:
        return self._stored.whole_list(name, self._row)

    def frames(self, key: str, steps: np.ndarray) -> list[np.ndarray]:
        return self._stored.strings(key, np.full(len(steps), self._row), steps)
