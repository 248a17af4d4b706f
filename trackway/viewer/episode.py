"""One open episode. With an index, it reads only the fields and the frames that are asked for."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from trackway.data.episode import EpisodeBytes
from trackway.data.storage.schema import OWN_METADATA, TEXT, Schema
from trackway.data.storage.shards import StoredSplit
from trackway.inspection.reading import SOURCE_KEYS, language_key, tidy
from trackway.viewer.summaries import Summary, summary_keys

NARROW = 64  # A field of at most so many dimensions is read when its episode is opened.
_WIDEST_METADATA = 16


class ViewedEpisode:
    def __init__(
        self, schema: Schema, source: EpisodeBytes, stored: StoredSplit | None, place: int
    ) -> None:
        """`stored` is the split through its index, if it has one, and `place` is the episode's."""
        self.schema, self._source, self._stored, self._place = schema, source, stored, place
        self.id, self.length, self.has_filler = source.id, source.length, source.has_filler
        self._columns: dict[str, np.ndarray] = {}
        small = [
            key
            for key, field in schema.fields.items()
            if field == TEXT or (field.is_numeric and field.size <= NARROW)
        ]
        self._held = self.hold(small, range(self.length))

    def hold(self, keys: Iterable[str], steps: range) -> object:
        """Asks a bucket for all of these at once. They stay in memory while the result lives."""
        if not (self._stored and steps):
            return None
        window = np.array([self._place]), np.array([steps[0]]), np.array([steps[-1]])
        return self._stored.hold(dict.fromkeys(keys, window))

    def numbers(self, key: str) -> np.ndarray:
        """[T, D], or [1, D] for a field of the whole episode."""
        if key not in self._columns:
            values = np.asarray(self._whole_list(key))
            self._columns[key] = values.reshape(len(values), self.schema.fields[key].size)
        return self._columns[key]

    def texts(self, key: str) -> list[str]:
        return [text.decode(errors="replace") for text in self._whole_list(key)]

    def frames(self, key: str, steps: np.ndarray) -> list[np.ndarray]:
        """Images still encoded, or the values [D] of a camera that is stored as a tensor."""
        if self.schema.steps[key].is_image:
            return self._source.frames(key, steps)
        if self._stored:
            return list(self._stored.numbers(key, np.array([self._place]), steps[None])[0])
        return list(self.numbers(key)[steps])

    @functools.cached_property
    def summary(self) -> Summary:
        texts = {key: self.texts(key) for key in summary_keys(self.schema)}
        return Summary.of(self.id, self.length, language_key(self.schema), texts)

    def instructions(self) -> list[tuple[int, str]]:
        """Each with the step at which it begins."""
        texts = self.texts(key) if (key := language_key(self.schema)) else []
        runs = itertools.groupby(enumerate(texts), key=lambda pair: pair[1])
        return [(next(steps)[0], tidy(text)) for text, steps in runs]

    def metadata(self) -> dict[str, str]:
        """The short fields of the whole episode, other than those that the page shows anyway."""
        shown = {*SOURCE_KEYS, language_key(self.schema)}
        shown |= set(OWN_METADATA) if self.schema.is_converted else set()
        values: dict[str, Any] = {}
        for key, field in sorted(self.schema.episode.items()):
            if key in shown or key in self.schema.steps:
                continue
            if field == TEXT:
                values[key] = self.texts(key)[0]
            elif field.is_numeric and field.size <= _WIDEST_METADATA:
                values[key] = ", ".join(map(str, self.numbers(key)[0]))
        return {key.removeprefix("episode_metadata/"): text for key, text in values.items()}

    def _whole_list(self, key: str) -> Any:
        return self._source.whole_list(f"steps/{key}" if key in self.schema.steps else key)
