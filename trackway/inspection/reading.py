"""Reads whole episodes in stored order, from a disk or a bucket, going on past any damage."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trackway import buckets
from trackway.data.storage import records
from trackway.data.storage.examples import MalformedRecord
from trackway.data.storage.index import index_name, open_index_file
from trackway.data.storage.scan import miscounted_shard, missing_shard
from trackway.data.storage.schema import (
    FILLER_GROUPS,
    LANGUAGE_KEYS,
    TEXT,
    Schema,
    first_episode_ids,
)
from trackway.data.storage.whole_records import RecordParser, WholeRecord
from trackway.errors import TrackwayError
from trackway.files import AnyPath
from trackway.inspection.overview import Overview

SOURCE_KEYS = [f"episode_metadata/{key}" for key in ("file_path", "source_file", "source_episode")]
_LONGEST_SOURCE = 60


@dataclasses.dataclass(frozen=True)
class Episode:
    split: str
    id: int  # as the loader numbers it
    length: int
    has_filler: bool
    numbers: dict[str, np.ndarray]  # [T, D], or [1, D] for the episode's metadata
    texts: dict[str, list[str]]
    frames: dict[str, list[np.ndarray]]  # still encoded
    undecoded: dict[str, bytes]  # the lists of step fields that have no fixed shape
    start: int = 0  # the stored step of its first row, which is later if it has been trimmed

    @property
    def source(self) -> str:
        """Short enough for a line of a report."""
        text = source_of(self.texts)
        return text if len(text) <= _LONGEST_SOURCE else f"...{text[-_LONGEST_SOURCE:]}"

    def real(self, key: str) -> np.ndarray:
        """A field without the filler that follows the last action."""
        has_filler = self.has_filler and key.split("/")[0] in FILLER_GROUPS
        return self.numbers[key][: self.length - has_filler]


class Unread(NamedTuple):
    split: str
    ids: list[int]  # empty where only the lost records knew them
    reason: str
    is_damaged: bool  # or else sound, but laid out in a way that only TensorFlow reads

    @property
    def kind(self) -> str:
        """Of its finding."""
        return "damaged" if self.is_damaged else "unreadable"


def tidy(text: str) -> str:
    """Some datasets pad their instructions."""
    return text.replace("\0", "").strip()


def source_of(texts: Mapping[str, Sequence[str]]) -> str:
    """Where an episode came from, if its texts say, such as `demos.hdf5:demo_12`."""
    *files, name = (texts.get(key, [""])[0] for key in SOURCE_KEYS)
    file = next((file for file in files if file not in ("", ".")), "")
    is_alone = file and name == "0"  # as readers name the one episode of a file
    return ":".join(filter(None, [file, "" if is_alone else name]))


def language_key(schema: Schema) -> str | None:
    """The loader's default, or else a likely text: there is no config here to name it."""
    texts = [key for key, field in schema.fields.items() if field == TEXT]
    likely = [key for key in sorted(texts) if "instruction" in key]
    return next((key for key in (*LANGUAGE_KEYS, *likely) if key in texts), None)


def spread(
    overview: Overview, count: int | None, sizes: Mapping[str, int] | None = None
) -> dict[str, np.ndarray]:
    """The places of about `count` episodes, evenly through every split. None takes all.

    `sizes` stands in for the splits' own numbers of episodes.
    """
    sizes = sizes or overview.episodes
    total, places = max(1, sum(sizes.values())), {}
    for split, size in sizes.items():
        sample_size = size if count is None else min(size, max(1, round(count * size / total)))
        places[split] = np.arange(sample_size) * size // max(1, sample_size)
    return places


class EpisodeReader:
    def __init__(self, overview: Overview) -> None:
        self._overview, self._parser = overview, RecordParser(overview.schema)
        self._first_ids = first_episode_ids(overview.shards)

    def read(
        self, split: str, places: Sequence[int] | np.ndarray
    ) -> Iterator[tuple[int, Episode | Unread]]:
        """Each of `places` with its episode, having verified its checksum."""
        for place, record in self.records(split, places):
            try:
                yield (
                    place,
                    record if isinstance(record, Unread) else self._parse(split, place, record),
                )
            except MalformedRecord as error:
                yield place, Unread(split, self.ids(split, [place]), str(error), is_damaged=False)

    def records(
        self, split: str, places: Sequence[int] | np.ndarray
    ) -> Iterator[tuple[int, bytes | Unread]]:
        shards, targets = self._overview.shards[split], np.sort(places)
        firsts = itertools.accumulate((shard.episodes for shard in shards), initial=0)
        for shard, first in zip(shards, firsts, strict=False):
            low, high = targets.searchsorted([first, first + shard.episodes])
            if low < high:
                path = self._overview.folder / shard.name
                span = range(first, first + shard.episodes)
                yield from self._shard(split, path, span, set(targets[low:high].tolist()))

    def _shard(
        self, split: str, path: AnyPath, span: range, targets: set[int]
    ) -> Iterator[tuple[int, bytes | Unread]]:
        place = span.start
        try:
            with path.open("rb") as file:
                for offset, length in records.find_records(file, path):
                    if place in targets:
                        try:
                            yield place, records.read_record(file, path, offset, length)[0]
                        except TrackwayError as error:
                            yield place, Unread(split, self.ids(split, [place]), str(error), True)
                    place += 1
            if place != span.stop:
                raise miscounted_shard(path, place - span.start, len(span))
        except (FileNotFoundError, TrackwayError) as error:
            reason = error if isinstance(error, TrackwayError) else missing_shard(path)
            yield place, Unread(split, self.ids(split, range(place, span.stop)), str(reason), True)

    def _parse(self, split: str, place: int, record: bytes) -> Episode:
        whole = WholeRecord(self._parser, record, self._first_ids[split] + place)
        episode = Episode(split, whole.id, whole.length, whole.has_filler, {}, {}, {}, {})
        for name, field in self._parser.lists.items():
            if field.is_numeric or field == TEXT:
                column = whole.whole_list(name)
                key = name.removeprefix("steps/")
                if isinstance(column, np.ndarray):
                    episode.numbers[key] = column.reshape(len(column), field.size)
                else:
                    episode.texts[key] = [text.decode(errors="replace") for text in column]
        for name, span in sorted(whole.spans.items()):
            if name.startswith("steps/") and name not in self._parser.lists:
                episode.undecoded[name.removeprefix("steps/")] = record[span.start : span.stop]
        for key in self._parser.string_keys:
            if self._overview.schema.steps[key].is_image:
                episode.frames[key] = whole.frames(key, np.arange(whole.length))
        return episode

    def ids(self, split: str, places: Sequence[int]) -> list[int]:
        """Without reading them, or else none. Our own carry their ids, which only the index repeats."""
        overview = self._overview
        if not overview.schema.is_converted:
            return [self._first_ids[split] + place for place in places]
        is_local = not buckets.is_remote(overview.folder)
        index = open_index_file(overview.folder / index_name(split)) if is_local else None
        if index is None or len(index.episode_ids) != overview.episodes[split]:
            return []
        return index.episode_ids[list(places)].tolist()
