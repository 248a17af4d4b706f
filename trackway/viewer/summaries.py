"""What the list shows of an episode, and how an index gives that without reading whole records."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trackway.data.storage.schema import TEXT, Schema
from trackway.data.storage.shards import StoredSplit
from trackway.errors import TrackwayError
from trackway.inspection.reading import SOURCE_KEYS, language_key, source_of, tidy

_LONGEST_TEXT, _STEPS_HELD = 2000, 500


class Summary(NamedTuple):
    id: int | None  # None where only a damaged record knew it
    length: int | None
    instruction: str = ""  # Several are joined, in their order.
    source: str = ""

    @classmethod
    def of(
        cls, number: int, length: int, language: str | None, texts: Mapping[str, Sequence[str]]
    ) -> "Summary":
        """`texts` has the fields of `summary_keys`, and `language` is the instruction's."""
        said = dict.fromkeys(tidy(text) for text in dict.fromkeys(texts.get(language or "", ())))
        return cls(number, length, " → ".join(filter(None, said))[:_LONGEST_TEXT], source_of(texts))


def summary_keys(schema: Schema) -> list[str]:
    keys = (language_key(schema), *SOURCE_KEYS)
    return [key for key in keys if key and schema.fields.get(key) == TEXT]


def read_summaries(stored: StoredSplit, places: np.ndarray) -> list[Summary]:
    """An episode whose texts are damaged gets none. Opening it gives the reason."""
    try:
        texts = _read_texts(stored, places)
    except OSError:  # A failure of the machine or the network says nothing about the data.
        raise
    except TrackwayError:
        if len(places) > 1:
            return [s for half in np.array_split(places, 2) for s in read_summaries(stored, half)]
        texts = [{}]
    ids, lengths = stored.episode_ids[places].tolist(), stored.lengths[places].tolist()
    language = language_key(stored.schema)
    return [
        Summary.of(number, length, language, of_episode)
        for number, length, of_episode in zip(ids, lengths, texts, strict=True)
    ]


def _read_texts(stored: StoredSplit, places: np.ndarray) -> list[dict[str, list[str]]]:
    """A step field is read whole only where its first and its last step differ."""
    texts: dict[int, dict[str, list[str]]] = {place: {} for place in places.tolist()}
    places = places[stored.lengths[places] > 0]
    keys, ends = summary_keys(stored.schema) if len(places) else [], stored.lengths[places] - 1
    # One request then serves both ends of a short episode.
    _held = stored.hold(dict.fromkeys(keys, (places, 0 * places, ends * (ends < _STEPS_HELD))))
    for key in keys:
        firsts = lasts = stored.strings(key, places, 0 * places)
        if key in stored.schema.steps:
            lasts = stored.strings(key, places, ends)
        for place, first, last in zip(places.tolist(), firsts, lasts, strict=True):
            if first.tobytes() == last.tobytes():
                texts[place][key] = [first.tobytes().decode(errors="replace")]
            else:
                texts[place][key] = stored.column(key, place).tolist()
    return list(texts.values())
