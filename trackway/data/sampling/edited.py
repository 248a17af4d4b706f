"""A dataset as its edits leave it. All else in the loader sees episodes as if they were stored so."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from trackway.data.config import DatasetConfig
from trackway.data.fields.instructions import find_instruction
from trackway.data.storage import examples
from trackway.data.storage.edits import Edits, check_kept
from trackway.data.storage.schema import HAS_FILLER, LANGUAGE_KEYS, TEXT, Schema
from trackway.data.storage.shards import StoredSplit
from trackway.errors import TrackwayError
from trackway.files import fingerprint

# The fields that say where an episode begins and how it ends.
BOUNDARY_KEYS = frozenset({"is_first", "is_last", "is_terminal", "discount", HAS_FILLER})


@dataclasses.dataclass(frozen=True)
class Curation:
    """What a dataset's edits and its choice of labels come to. Notes come to nothing."""

    excluded: list[int]
    only: list[int] | None  # With `labels`, the episodes that are left.
    trims: dict[int, tuple[int, int]]
    instructions: dict[int, str]

    @classmethod
    def of(
        cls, edits: Edits, labels: Sequence[str] = (), exclude_labels: Sequence[str] = ()
    ) -> "Curation":
        edits.check_labels([*labels, *exclude_labels])
        ordered = sorted(edits.episodes.items())
        kept = {n: edit for n, edit in ordered if edit.is_selected(labels, exclude_labels)}
        return cls(
            [] if labels else [n for n, _ in ordered if n not in kept],
            list(kept) if labels else None,
            {n: edit.keep for n, edit in kept.items() if edit.keep},
            {n: edit.instruction for n, edit in kept.items() if edit.instruction is not None},
        )

    @property
    def changes_anything(self) -> bool:
        return bool(self.excluded or self.trims or self.instructions) or self.only is not None

    def selects(self, ids: np.ndarray) -> np.ndarray:
        is_selected = ~np.isin(ids, self.excluded)
        return is_selected if self.only is None else is_selected & np.isin(ids, self.only)

    def rewording(self, config: DatasetConfig, schema: Schema) -> tuple[Schema, str | None]:
        """The schema with a place for new instructions, and the stored text that they replace.

        There is none where `language` is a constant, a row of codes or a transform's result.
        A transform gets no new field either: that would hide the instruction that it makes.
        """
        if not self.instructions:
            return schema, None
        try:
            instruction = find_instruction(config, schema)
        except TrackwayError:  # If no transform makes it either, `resolve` says so.
            return schema, None
        if instruction:
            return schema, None if instruction.is_coded else instruction.key
        if config.transform:
            return schema, None
        key = LANGUAGE_KEYS[0]
        return dataclasses.replace(schema, steps=schema.steps | {key: TEXT}), key

    def after_transform(self, config: DatasetConfig, schema: Schema) -> Schema:
        """With a place for new instructions, if neither the shards nor the transform gave one."""
        return self.rewording(dataclasses.replace(config, transform=None), schema)[0]


def at_boundaries(
    key: str, values: Any, is_start: Any, is_end: Any, is_truncated: Any, xp: Any = np
) -> Any:
    """One of `BOUNDARY_KEYS` after trimming. The masks are of the new start, end and whole episode."""
    zeros, ones = xp.zeros_like(values), xp.ones_like(values)
    if key == "is_first":
        return xp.where(is_start, ones, values)
    if key == "is_last":
        return xp.where(is_truncated, xp.where(is_end, ones, zeros), values)
    if key == "discount":
        return xp.where(is_truncated & (values == zeros), ones, values)
    return xp.where(is_truncated, zeros, values)


class EditedSplit:
    """Reads as a `StoredSplit` does, but steps count from the first that is kept."""

    def __init__(self, stored: StoredSplit, config: DatasetConfig, curation: Curation) -> None:
        self._stored = stored
        self.schema, self.reworded_key = curation.rewording(config, stored.schema)
        self.instructions = _by_row(stored, curation.instructions)
        self.trims = {
            row: keep
            for row, keep in _by_row(stored, curation.trims).items()
            if keep != (0, stored.lengths[row])
        }
        self.lengths, self.has_filler = stored.lengths, stored.has_filler
        self.firsts = np.broadcast_to(np.int64(0), self.lengths.shape)
        self.is_truncated = np.broadcast_to(False, self.lengths.shape)
        if self.trims:
            self._trim()
        self.fingerprint = stored.fingerprint
        if self.trims or self.instructions:
            changes = [list(self.trims.items()), list(self.instructions.items()), self.reworded_key]
            self.fingerprint = fingerprint([stored.fingerprint, changes])

    def numbers(self, key: str, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Values [B, K, D] at `steps` [B, K] of `rows` [B]."""
        if not self.trims:
            return self._stored.numbers(key, rows, steps)
        values = self._stored.numbers(key, rows, steps + self.firsts[rows, None])
        return self._at_boundaries(key, values, rows[:, None, None], steps[..., None])

    def texts(self, key: str, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """At `steps` [N] of `rows` [N]."""
        texts = np.full(len(rows), "", object)
        if key in self._stored.schema.fields:
            strings = self._stored.strings(key, rows, steps + self.firsts[rows])
            texts[:] = [string.tobytes().decode(errors="replace") for string in strings]
        return self.reworded(texts, rows) if key == self.reworded_key else texts

    def reworded(self, texts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        pairs = zip(rows.tolist(), texts, strict=True)
        return np.array([self.instructions.get(row, text) for row, text in pairs], object)

    def columns(self, row: int) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """An episode's numbers and texts: those of its steps [T, ...], and its own [1, ...]."""
        stored, first, length = self._stored, self.firsts[row], self.lengths[row]
        of_steps = {
            key: stored.column(key, row)[first : first + length].copy()
            for key, field in stored.schema.steps.items()
            if field.is_numeric or field == TEXT
        }
        of_episode = stored.episode_fields(row)
        for columns in (of_steps, of_episode) if row in self.trims else ():
            for key in BOUNDARY_KEYS & columns.keys():
                steps = np.arange(len(columns[key])).reshape(-1, *[1] * (columns[key].ndim - 1))
                columns[key] = self._at_boundaries(key, columns[key], row, steps)
        if text_key := self.reworded_key:
            columns = of_steps if text_key in self.schema.steps else of_episode
            texts = columns.get(text_key, np.full(length, "", object))
            columns[text_key] = self.reworded(texts, np.full(len(texts), row))
        return of_steps, of_episode

    def addresses(self, key: str) -> np.ndarray | None:
        """Of each episode's first kept step, for a field whose steps are all of one size."""
        if (addresses := self._stored.addresses(key)) is None or not self.trims:
            return addresses
        stride = sum(examples.row_layout(self.schema.steps[key]))
        return None if key in BOUNDARY_KEYS else addresses + self.firsts * stride

    def _trim(self) -> None:
        stored, rows = self._stored, list(self.trims)
        firsts, stops = np.zeros(len(stored.lengths), np.int64), stored.lengths.copy()
        for row, keep in self.trims.items():
            check_kept(keep, int(stored.episode_ids[row]), int(stops[row]))
        firsts[rows], stops[rows] = np.array(list(self.trims.values())).T
        self.firsts, self.lengths = firsts, (stops - firsts).astype(stops.dtype)
        self.is_truncated = stops < stored.lengths
        self.has_filler = stored.has_filler & ~self.is_truncated

    def _at_boundaries(self, key: str, values: np.ndarray, rows: Any, steps: Any) -> np.ndarray:
        if key not in BOUNDARY_KEYS:
            return values
        is_start, is_end = (steps == 0) & (self.firsts[rows] > 0), steps == self.lengths[rows] - 1
        return at_boundaries(key, values, is_start, is_end, self.is_truncated[rows])


def longest_edited(stored: StoredSplit, config: DatasetConfig, edits: Edits) -> int:
    """The most actions in an episode. No label counts, so that the parts of a dataset agree."""
    curation = Curation.of(edits)
    edited = EditedSplit(stored, config, curation)
    actions = edited.lengths - edited.has_filler
    return int(actions[curation.selects(stored.episode_ids)].max(initial=1))


def _by_row(stored: StoredSplit, by_id: dict[int, Any]) -> dict[int, Any]:
    rows = np.flatnonzero(np.isin(stored.episode_ids, list(by_id))).tolist()
    return {row: by_id[int(stored.episode_ids[row])] for row in rows}
