"""A dataset as its edits leave it."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trackway.data.storage.edits import Edits
from trackway.data.storage.schema import LANGUAGE_KEYS, Schema
from trackway.inspection.overview import Overview
from trackway.inspection.reading import Episode, EpisodeReader, language_key, spread


def edited(schema: Schema, episode: Episode, edits: Edits) -> Episode:
    """Trimmed and reworded. It is for the caller to leave out one that is excluded."""
    kept, instruction = edits.kept_steps(episode.id, episode.length), edits[episode.id].instruction
    if len(kept) < episode.length:
        episode = _trimmed(schema, episode, kept)
    if instruction is not None:
        key = language_key(schema) or LANGUAGE_KEYS[0]
        texts = episode.texts | {key: [instruction] * episode.length}
        episode = dataclasses.replace(episode, texts=texts)
    return episode


def spread_over_kept(overview: Overview, count: int | None, edits: Edits) -> dict[str, np.ndarray]:
    """As `spread`, but it passes over excluded episodes where their places are known."""
    excluded = [number for number, edit in edits.episodes.items() if edit.exclude]
    if count is None or not excluded:
        return spread(overview, count)
    reader, kept = EpisodeReader(overview), {}
    for split, size in overview.episodes.items():
        ids = reader.ids(split, range(size))
        kept[split] = np.flatnonzero(~np.isin(ids, excluded)) if ids else np.arange(size)
    sizes = {split: len(places) for split, places in kept.items()}
    return {split: kept[split][at] for split, at in spread(overview, count, sizes).items()}


def kept_episodes(
    overview: Overview, places: Mapping[str, np.ndarray], edits: Edits
) -> Iterator[Episode]:
    """Those that can be read and have steps."""
    reader = EpisodeReader(overview)
    for split, split_places in places.items():
        for _, episode in reader.read(split, split_places):
            if isinstance(episode, Episode) and episode.length and not edits[episode.id].exclude:
                yield edited(overview.schema, episode, edits)


def _trimmed(schema: Schema, episode: Episode, kept: range) -> Episode:
    rows, is_cut_short = slice(kept.start, kept.stop), kept.stop < episode.length

    def cut(columns: Mapping[str, Any]) -> dict[str, Any]:
        return {key: part[rows] if key in schema.steps else part for key, part in columns.items()}

    numbers = cut(episode.numbers)
    # The marks of its ends move with them, and a cut end is a truncation.
    for key, end in (("is_first", 0), ("is_last", -1)):
        if key in numbers and episode.numbers[key][end].any():
            numbers[key] = np.array(numbers[key])
            numbers[key][end] = True
    if is_cut_short and "is_terminal" in numbers:
        numbers["is_terminal"] = np.zeros_like(numbers["is_terminal"])
    return Episode(
        episode.split,
        episode.id,
        len(kept),
        episode.has_filler and not is_cut_short,
        numbers,
        cut(episode.texts),
        cut(episode.frames),
        # These cannot be cut, so they are alike only where the same steps are kept.
        {key: data + repr(kept).encode() for key, data in episode.undecoded.items()},
        kept.start,
    )
