"""The episodes of one split that a config selects, after its filter and its transform."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trackway.data import windows
from trackway.data.behaviour import behaviour_fingerprint
from trackway.data.config import DatasetConfig
from trackway.data.schema import Schema, read_manifest, read_splits
from trackway.data.shards import StoredSplit
from trackway.data.table import Table
from trackway.errors import TrackwayError
from trackway.files import cache_folder, fingerprint, read_json, write_json
from trackway.trees import flatten, nest

log = logging.getLogger(__name__)

FRAME_INDEX = "_frame_index"
METADATA = "traj_metadata"


class Episodes:
    """Numbered from 0. A transform's results are stored once, then read as quickly as shards."""

    def __init__(self, stored: StoredSplit, config: DatasetConfig) -> None:
        self._stored = stored
        excluded = np.isin(stored.episode_ids, excluded_ids(config))
        excluded |= ~config.is_in_fraction(stored.episode_ids)
        self._rows = np.flatnonzero(~excluded & (stored.lengths >= config.min_length))
        if config.filter:
            self._rows = self._filtered(config.filter)
        self.ids = stored.episode_ids[self._rows]
        self.lengths = stored.lengths[self._rows]
        self.has_filler = stored.has_filler[self._rows]
        if config.last_action != "recorded":
            self.has_filler = np.full(len(self._rows), config.last_action == "filler")
        self.schema = stored.schema
        self.fingerprint = stored.fingerprint
        if len(self._rows) < len(stored.lengths) or (self.has_filler != stored.has_filler).any():
            self.fingerprint = fingerprint(
                [self.fingerprint, self.ids.tolist(), config.last_action]
            )

        self._table = None
        if config.transform and len(self._rows):
            self._table = table = self._transformed(config.transform)
            everything = np.arange(len(self._rows))
            kept_last = table.read(FRAME_INDEX, everything, table.lengths[:, None] - 1)[:, 0, 0]
            self.has_filler = self.has_filler & (kept_last == self.lengths - 1)
            self.lengths = table.lengths
            cameras = {key: field for key, field in stored.schema.steps.items() if field.is_image}
            self.schema = Schema(table.fields | cameras, stored.schema.episode)
            self.fingerprint = fingerprint([self.fingerprint, table.fingerprint])

    def numbers(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Floats [B, K, D] at `steps` [B, K] of `episodes` [B]."""
        if self._table and key in self._table.fields:
            values = self._table.read(key, episodes, steps)
        else:
            values = self._stored.numbers(key, self._rows[episodes], steps)
        return (
            values
            if values.dtype == np.float32
            else values.astype(windows.delta_dtype(values.dtype), copy=False)
        )

    def addresses(self, key: str) -> np.ndarray | None:
        """Of a step field in the shards. None if a transform's results stand in for it."""
        is_stored = self._table is None and key in self.schema.steps
        return self._stored.addresses(key)[self._rows] if is_stored else None

    def texts(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        if self._table and key in self._table.fields:
            return self._table.read(key, episodes, steps[:, None])[:, 0, 0]
        strings = self._stored.strings(key, self._rows[episodes], steps)
        return np.array([string.tobytes().decode(errors="replace") for string in strings], object)

    def frames(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> list[np.ndarray]:
        """Encoded images at `steps` [N] of `episodes` [N]."""
        return self._stored.strings(key, self._rows[episodes], self.stored_steps(episodes, steps))

    def stored_steps(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Where steps [N] lie in the stored episode, should a transform have dropped some."""
        if self._table is None:
            return steps
        return self._table.read(FRAME_INDEX, episodes, steps[:, None])[:, 0, 0]

    def terminal(self) -> np.ndarray:
        last = self.lengths - 1
        episodes = np.arange(len(last))
        if "is_terminal" in self.schema.steps:
            return self.numbers("is_terminal", episodes, last[:, None])[:, 0, 0] > 0
        if "is_terminal" not in self._stored.schema.steps:
            return np.zeros(len(last), bool)
        stored_last = self.stored_steps(episodes, last)[:, None]  # A transform left the flag out.
        return self._stored.numbers("is_terminal", self._rows, stored_last)[:, 0, 0] > 0

    def origin(self, episode_id: int) -> dict[str, Any] | None:
        """An episode's shard and its metadata, or None if this split does not have it."""
        for row in self._rows[self.ids == episode_id][:1]:
            return self._stored.describe(row)
        return None

    def _cache_path(self, kind: str, function: Callable) -> Path:
        inputs = [self._stored.fingerprint, self._rows.tolist(), behaviour_fingerprint(function)]
        folder = cache_folder() / kind
        folder.mkdir(parents=True, exist_ok=True)
        return folder / fingerprint(inputs)

    def _filtered(self, keep: Callable) -> np.ndarray:
        path = self._cache_path("filters", keep)
        if not path.exists():
            write_json(path, {"keep": [bool(kept) for _, kept in self._apply(keep)]}, version=1)
        return self._rows[np.array(read_json(path, version=1)["keep"], bool)]

    def _transformed(self, transform: Callable) -> Table:
        path = self._cache_path("transforms", transform)
        if not path.exists():
            Table.write(path, (self._checked(*result) for result in self._apply(transform)))
        return Table(path)

    def _apply(self, function: Callable) -> Iterator[tuple[int, Any]]:
        for row in self._rows.tolist():
            try:
                yield row, function(self._trajectory(row))
            except Exception as error:
                error.add_note(
                    f"In episode {self._stored.episode_ids[row]} of {self._stored.folder}"
                )
                raise

    def _trajectory(self, row: int) -> dict[str, Any]:
        """One episode in dlimp's layout, without its images."""
        stored, length = self._stored, int(self._stored.lengths[row])
        flat = {
            "_len": np.full(length, length),
            "_traj_index": np.full(length, stored.episode_ids[row]),
            FRAME_INDEX: np.arange(length),
        }
        for key, field in (stored.schema.steps | stored.schema.episode).items():
            if field.is_numeric or field.encoding == "text":
                column = stored.column(key, row)
                if key in stored.schema.steps:
                    flat[key] = column.copy()
                else:
                    flat[f"{METADATA}/{key}"] = np.repeat(column, length, axis=0)
        return nest(flat)

    def _checked(self, row: int, trajectory: Any) -> dict[str, np.ndarray]:
        where = f"episode {self._stored.episode_ids[row]} of {self._stored.folder}"
        if not isinstance(trajectory, Mapping):
            raise TrackwayError(f"The transform gave no dict for {where}. Return the trajectory.")
        columns = {
            key: np.atleast_1d(value)
            for key, value in flatten(trajectory).items()
            if not key.startswith((f"{METADATA}/", "_len", "_traj_index"))
        }
        frames = columns.setdefault(FRAME_INDEX, np.arange(self._stored.lengths[row]))
        for key, column in columns.items():
            if len(column) != len(frames):
                raise TrackwayError(
                    f"After the transform, {where} has {len(column)} rows of '{key}' and "
                    f"{len(frames)} of '{FRAME_INDEX}'. Slice every entry alike."
                )
        if not len(frames) or frames.min() < 0 or frames.max() >= self._stored.lengths[row]:
            raise TrackwayError(
                f"The transform left {where} empty, or with a '{FRAME_INDEX}' outside it. "
                "Drop whole episodes with `filter` or `min_length`."
            )
        return columns


def check_exclusions(name: str, config: DatasetConfig, folder: Path) -> None:
    if not (excluded := set(excluded_ids(config))):
        return
    total = sum(shard.episodes for shards in read_splits(folder).values() for shard in shards)
    own = [episode["episode_id"] for episode in read_manifest(folder).get("episodes", ())]
    if unknown := excluded.difference(own or range(total)):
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
        cause = "it holds something else"
    except (OSError, ValueError) as error:
        cause = str(error)
    raise TrackwayError(f"`exclude` needs a JSON list of episode ids in {config.exclude}: {cause}.")
