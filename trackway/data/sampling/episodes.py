"""The episodes of one split that a config selects, after its edits, filter and transform."""

import functools
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trackway.data import windows
from trackway.data.config import DatasetConfig
from trackway.data.fields.derivation import derivations
from trackway.data.fields.instructions import Instruction, decode_codes, find_instruction
from trackway.data.sampling.derived import DerivedColumn
from trackway.data.sampling.edited import Curation, EditedSplit
from trackway.data.sampling.functions import FRAME_INDEX, UserFunctions, noted_longest
from trackway.data.sampling.labelled import labelled
from trackway.data.storage.edits import Edits
from trackway.data.storage.manifest import Manifest
from trackway.data.storage.schema import Field, Schema, read_splits
from trackway.data.storage.shards import StoredSplit, Windows
from trackway.errors import TrackwayError
from trackway.files import AnyPath, fingerprint
from trackway.text import counted

log = logging.getLogger(__name__)


class Episodes:
    """Numbered from 0. A transform's results are stored once, then read as quickly as shards."""

    def __init__(
        self,
        stored: StoredSplit,
        config: DatasetConfig,
        sliced: np.ndarray | None = None,
        longest: int | None = None,
        edits: Edits | None = None,
    ) -> None:
        """`sliced` are the stored episodes to choose from, in their order. By default all.

        `longest` is the length of the dataset's longest episode, should the transform ask for it.
        """
        self.stored, self._config = stored, config
        curation = Curation.of(edits or Edits(), config.labels, config.exclude_labels)
        self._edited = edited = EditedSplit(stored, config, curation)
        self._first, dropped_last = config.dropped_steps
        dropped = self._first + dropped_last
        is_kept = edited.lengths >= max(config.min_length, dropped + 1)
        is_kept &= curation.selects(stored.episode_ids)
        if ids := excluded_ids(config):
            is_kept &= ~np.isin(stored.episode_ids, ids)
        if config.fraction < 1:
            is_kept &= config.is_in_fraction(stored.episode_ids)
        self._rows = np.flatnonzero(is_kept) if sliced is None else sliced[is_kept[sliced]]
        if config.require_language:
            self._rows = self._rows[labelled(stored, edited, self._rows, config, sliced)]
        functions = UserFunctions(stored, edited, config)
        if config.filter:
            self._rows = functions.filtered(config.filter, self._rows)
        is_all = len(self._rows) == len(is_kept) and (self._rows[1:] > self._rows[:-1]).all()
        rows = slice(None) if is_all else self._rows  # A slice copies none.
        self.ids, self.lengths = stored.episode_ids[rows], edited.lengths[rows]
        self.has_filler = edited.has_filler[rows]
        if config.last_action != "recorded":
            self.has_filler = ~edited.is_truncated[rows] & (config.last_action == "filler")
        self.schema, self.is_trimmed = edited.schema, bool(edited.trims)
        self.fingerprint = stored.fingerprint
        if not is_all or (self.has_filler != stored.has_filler).any():
            self.fingerprint = fingerprint(
                [self.fingerprint, self.ids.tolist(), config.last_action]
            )
        self.fingerprint = self._with_changes(self.fingerprint, edited.trims)

        self._table, self._keeps_end = None, np.ones(len(self._rows), bool)
        self.longest: int | None = None  # if the transform did ask
        if config.transform and len(self._rows):
            self._table = table = functions.transformed(config.transform, self._rows, longest)
            self.longest, self.lengths = noted_longest(table), table.lengths
            cameras = {key: field for key, field in stored.schema.steps.items() if field.is_image}
            self.schema = Schema(table.fields | cameras, stored.schema.episode)
            if not edited.reworded_key:
                self.schema = curation.after_transform(config, self.schema)
            self.fingerprint = fingerprint([self.fingerprint, table.fingerprint])
            last = self.lengths - 1 - self._first  # Steps count from the first that is not dropped.
            self.has_filler = self.has_filler & self._is_end(last)
        self._before_dropping = self.lengths, self.has_filler  # as operations see the episodes
        if self._table or dropped:
            self.lengths = self.lengths - dropped
            self._keeps_end = self._is_end(self.lengths - 1)
            self.has_filler = self.has_filler & self._keeps_end
        if config.operations:
            self.fingerprint = fingerprint([self.fingerprint, config.operations])

    @property
    def fingerprint_with_instructions(self) -> str:
        """Rewording is kept out of `fingerprint`, since it changes no statistic."""
        return self._with_changes(self.fingerprint, self._edited.instructions)

    def _with_changes(self, digest: str, by_row: Mapping[int, Any]) -> str:
        rows = np.intersect1d(list(by_row), self._rows).astype(int).tolist() if by_row else []
        return fingerprint([digest, [(row, by_row[row]) for row in rows]]) if rows else digest

    @functools.cached_property
    def _derived(self) -> dict[str, DerivedColumn]:
        """Not made at once, so that `resolve` is the one to report a mistake, with the dataset's name."""
        declared = derivations(self._config, self.schema).items()
        return {name: DerivedColumn(one, *self._before_dropping) for name, one in declared}

    @functools.cached_property
    def _instruction(self) -> Instruction | None:
        return find_instruction(self._config, self.schema)

    def field(self, key: str) -> Field:
        """Of a stored or a derived key."""
        derived = self._derived.get(key)
        return derived.derivation.field if derived else self.schema.fields[key]

    def values(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Values [B, K, D] at `steps` [B, K] of `episodes` [B], in their stored type."""
        if self._first:
            steps = steps + self._first
        if derived := self._derived.get(key):
            return derived.values(self._before_operations, episodes, steps)
        return self._before_operations(key, episodes, steps)

    def _before_operations(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        if self._table and key in self._table.fields:
            return self._table.read(key, episodes, steps)
        return self._edited.numbers(key, self._rows[episodes], steps)

    def _in_shards(self, key: str) -> list[str]:
        """The keys that reading this one reads from the shards."""
        keys = [key]
        if derived := self._derived.get(key):
            keys = list(derived.derivation.inputs)
        elif (instruction := self._instruction) and key == instruction.name:
            keys = [instruction.key] if instruction.key else []
        stored, transformed = self.stored.schema.fields, self._table.fields if self._table else ()
        return [key for key in keys if key in stored and key not in transformed]

    def numbers(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """As `values`, in a float type that holds them."""
        values = self.values(key, episodes, steps)
        return (
            values
            if values.dtype == np.float32
            else values.astype(windows.delta_dtype(values.dtype), copy=False)
        )

    def addresses(self, key: str) -> np.ndarray | None:
        """Of a step field in the shards. None if they are not mapped, or a transform replaces it."""
        is_stored = self._table is None and key in self.schema.steps
        addresses = self._edited.addresses(key) if is_stored else None
        return None if addresses is None else addresses[self._rows]

    def is_checked(self, key: str) -> bool:
        """Whether `addresses` would give those of a step field, without reading any."""
        return self._table is None and key in self.schema.steps and self.stored.is_checked(key)

    def confirm(self, episodes: np.ndarray) -> None:
        """Call after reading from `addresses`. It raises if a shard has changed under the read."""
        self.stored.records.confirm(self._rows[episodes])

    def bytes_per_step(self, key: str) -> float:
        """Read from the shards, on average over a fixed sample of episodes."""
        rows = self._rows[:: -(-len(self._rows) // 64)]
        return sum(self.stored.bytes_per_step(stored, rows) for stored in self._in_shards(key))

    def as_stored(self, windows: Windows) -> Windows:
        """The same steps as the shards number them, less the fields that a transform supplies."""
        parts: dict[str, list[np.ndarray]] = {}
        for key, (episodes, *bounds) in windows.items():
            derived, rows = self._derived.get(key), self._rows[episodes]
            for stored in self._in_shards(key):
                if derived and derived.derivation.looks_along_time:
                    ends = [0 * rows, (self.stored.lengths[rows] - 1) * ~derived.is_kept(episodes)]
                else:
                    ends = [self.stored_steps(episodes, steps) for steps in bounds]
                window = np.stack([rows, np.minimum(*ends), np.maximum(*ends)])
                parts.setdefault(stored, []).append(window)
        return {key: tuple(np.hstack(some)) for key, some in parts.items()}

    def hold(self, windows: Windows, only_missing: bool = False) -> object:
        """As `StoredSplit.hold`."""
        return self.stored.hold(self.as_stored(windows), only_missing)

    def in_order(self, keys: Iterable[str]) -> Iterator[int]:
        """Each episode, while the whole of its `keys` is in memory."""
        keys = sorted({stored for key in keys for stored in self._in_shards(key)})
        return (episode for episode, _ in enumerate(self.stored.in_order(keys, self._rows)))

    def texts(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        texts, edited = self._texts(key, episodes, steps), self._edited
        if edited.instructions and not edited.reworded_key:  # They had no stored text to replace.
            return edited.reworded(texts, self._rows[episodes])
        return texts

    def _texts(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        if (instruction := self._instruction) and key == instruction.name:
            if instruction.key is None:
                return np.full(len(steps), instruction.constant, object)
            if instruction.is_coded:
                codes = self.values(instruction.key, episodes, steps[:, None])[:, 0]
                return decode_codes(codes, instruction.key)
        if self._table and key in self._table.fields:
            return self.values(key, episodes, steps[:, None])[:, 0, 0]
        return self._edited.texts(key, self._rows[episodes], self._first + steps)

    def frames(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> list[np.ndarray]:
        """Encoded images at `steps` [N] of `episodes` [N]."""
        return self.stored.strings(key, self._rows[episodes], self.stored_steps(episodes, steps))

    def stored_steps(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Where steps [N] lie in the stored episode, should some have been dropped."""
        steps = self._edited_steps(episodes, steps)
        return steps + self._edited.firsts[self._rows[episodes]] if self.is_trimmed else steps

    def _edited_steps(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        if self._table is None:
            return np.add(steps, self._first)
        return self._table.read(FRAME_INDEX, episodes, steps[:, None] + self._first)[:, 0, 0]

    def _is_end(self, steps: np.ndarray) -> np.ndarray:
        """Whether a step of each episode was its last, before any transform or dropping."""
        episodes = np.arange(len(self._rows))
        return self._edited_steps(episodes, steps) == self._edited.lengths[self._rows] - 1

    def terminal(self) -> np.ndarray:
        if self._table is None and (noted := self.stored.index.terminal) is not None:
            return noted[self._rows] & ~self._edited.is_truncated[self._rows] & self._keeps_end
        last = self.lengths - 1
        episodes = np.arange(len(last))
        if "is_terminal" in self.schema.steps:
            return self.numbers("is_terminal", episodes, last[:, None])[:, 0, 0] > 0
        if "is_terminal" not in self.stored.schema.steps:
            return np.zeros(len(last), bool)
        ends = self._edited_steps(episodes, last)[:, None]  # A transform left the flag out.
        return self._edited.numbers("is_terminal", self._rows, ends)[:, 0, 0] > 0

    def lost_terminals(self) -> int:
        """How many episodes terminated at a step that was dropped, and now do not."""
        if self._keeps_end.all() or "is_terminal" not in self.stored.schema.steps:
            return 0
        ends = self._edited.lengths[self._rows, None] - 1
        was_terminal = self._edited.numbers("is_terminal", self._rows, ends)[:, 0, 0] > 0
        return int((was_terminal & ~self._keeps_end & ~self.terminal()).sum())

    def origin(self, episode_id: int) -> dict[str, Any] | None:
        """An episode's shard and its metadata, or None if this split does not have it."""
        for row in self._rows[self.ids == episode_id][:1]:
            return self.stored.describe(row) | {"episode_id": episode_id}
        return None


def warn_of_lost_terminals(name: str, count: int) -> None:
    if count:
        log.warning(
            "Dataset '%s': its config drops the terminal step of %s, so they now count as "
            "truncated, and a critic would bootstrap past their ends. Keep the last step, or set "
            "`is_terminal` and the reward on the new last one.",
            *(name, counted(count, "episode")),
        )


def check_exclusions(name: str, config: DatasetConfig, folder: AnyPath) -> None:
    if not (excluded := set(excluded_ids(config))):
        return
    total = sum(shard.episodes for shards in read_splits(folder).values() for shard in shards)
    if unknown := Manifest(folder).unknown_ids(excluded, total):
        log.warning(
            "Dataset '%s' has no episode %d, which `exclude` names. Is it another dataset's list?",
            *(name, min(unknown)),
        )


def excluded_ids(config: DatasetConfig) -> list[int]:
    if not isinstance(config.exclude, str):
        return list(config.exclude)
    try:
        ids = json.loads(Path(config.exclude).expanduser().read_bytes())
        if isinstance(ids, list) and all(type(item) is int for item in ids):
            return ids
        cause = "it holds something else. Give a file of edits as `edits`"
    except (OSError, ValueError) as error:
        cause = str(error)
    raise TrackwayError(f"`exclude` needs a JSON list of episode ids in {config.exclude}: {cause}.")
