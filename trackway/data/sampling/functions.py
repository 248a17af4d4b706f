"""Calls a dataset's `filter` and `transform` on its episodes, and keeps their results."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from trackway.cache import cached, entry_path
from trackway.data.config import DatasetConfig
from trackway.data.sampling.edited import EditedSplit
from trackway.data.sampling.longest_episode import LONGEST_EPISODE, RETURN_TO_GO, WithLongestEpisode
from trackway.data.storage.shards import StoredSplit
from trackway.data.storage.table import Table
from trackway.errors import TrackwayError
from trackway.files import cache_folder
from trackway.trees import flatten, nest

FRAME_INDEX = "_frame_index"
METADATA = "traj_metadata"


class UserFunctions:
    """`rows` are places in the stored split. The functions see each episode as its edits leave it."""

    def __init__(self, stored: StoredSplit, edited: EditedSplit, config: DatasetConfig) -> None:
        self._stored, self._edited, self._config = stored, edited, config

    def filtered(self, keep: Callable, rows: np.ndarray) -> np.ndarray:
        def flags() -> list[bool]:
            return [bool(kept) for _, kept in self._apply(keep, rows)]

        return rows[np.array(cached("filters", self._entry_key(rows), flags), bool)]

    def transformed(self, transform: Callable, rows: np.ndarray, longest: int | None) -> Table:
        """`longest` is the length of the dataset's longest episode, should the transform ask for it."""
        table = self._table(WithLongestEpisode(transform, longest), rows)
        # Checked here, since a kept table may have been made when fewer steps were dropped.
        for row in rows[table.lengths <= sum(self._config.dropped_steps)][:1]:
            raise self._left_empty(row)
        return table

    def _entry_key(self, rows: np.ndarray) -> list[Any] | None:
        """Nothing can tell whether Python code has changed, so only the user's word is a key."""
        if self._config.cache_key is None:
            return None
        return [self._config.cache_key, self._edited.fingerprint, rows.tolist()]

    def _table(self, transform: WithLongestEpisode, rows: np.ndarray) -> Table:
        def results() -> Iterator[dict[str, np.ndarray]]:
            for result in self._apply(transform, rows):
                columns = self._checked(*result)
                if transform.was_asked:
                    columns[LONGEST_EPISODE] = np.full(
                        len(columns[FRAME_INDEX]), transform.length, np.int32
                    )
                yield columns

        if (key := self._entry_key(rows)) is None:
            return Table.temporary(cache_folder() / "transforms", results())
        table = Table.kept(entry_path("transforms", key), results())
        # The user's key does not cover the length, and a return to go may be older than any note of it.
        depends = table.fields.keys() & {LONGEST_EPISODE, f"observation/{RETURN_TO_GO}"}
        if depends and noted_longest(table) != transform.length:
            return Table.kept(entry_path("transforms", [*key, transform.length]), results())
        return table

    def _apply(self, function: Callable, rows: np.ndarray) -> Iterator[tuple[int, Any]]:
        fields = self._stored.schema.fields.items()
        keys = [key for key, field in fields if field.is_numeric or field.encoding == "text"]
        for row in self._stored.in_order(keys, rows):
            try:
                yield row, function(self._trajectory(row))
            except Exception as error:
                error.add_note(f"In {self._where(row)}")
                raise

    def _trajectory(self, row: int) -> dict[str, Any]:
        """One episode in dlimp's layout, without its images."""
        length, (of_steps, of_episode) = int(self._edited.lengths[row]), self._edited.columns(row)
        flat = {
            "_len": np.full(length, length),
            "_traj_index": np.full(length, self._stored.episode_ids[row]),
            FRAME_INDEX: np.arange(length),
            **of_steps,
        }
        for key, value in of_episode.items():
            flat[f"{METADATA}/{key}"] = np.repeat(value, length, axis=0)
        return nest(flat)

    def _checked(self, row: int, trajectory: Any) -> dict[str, np.ndarray]:
        where = self._where(row)
        if not isinstance(trajectory, Mapping):
            raise TrackwayError(f"The transform gave no dict for {where}. Return the trajectory.")
        columns = {
            key: np.atleast_1d(value)
            for key, value in flatten(trajectory).items()
            if key not in ("_len", "_traj_index") and not key.startswith(f"{METADATA}/")
        }
        frames = columns.setdefault(FRAME_INDEX, np.arange(self._edited.lengths[row]))
        for key, column in columns.items():
            if len(column) != len(frames):
                raise TrackwayError(
                    f"After the transform, {where} has {len(column)} rows of '{key}' and "
                    f"{len(frames)} of '{FRAME_INDEX}'. Slice every entry alike."
                )
        if not len(frames) or frames.min() < 0 or frames.max() >= self._edited.lengths[row]:
            raise self._left_empty(row)
        # A text field has one text for each step. With several it is left out, like a stored one.
        texts = {key: column for key, column in columns.items() if column.dtype.kind in "OSU"}
        return {
            key: column.ravel() if key in texts else column
            for key, column in columns.items()
            if key not in texts or column.size == len(column)
        }

    def _left_empty(self, row: int) -> TrackwayError:
        return TrackwayError(
            f"The transform left {self._where(row)} empty, or with a '{FRAME_INDEX}' outside it. "
            "Drop whole episodes with `filter` or `min_length`."
        )

    def _where(self, row: int) -> str:
        return f"episode {self._stored.episode_ids[row]} of {self._stored.folder}"


def noted_longest(table: Table) -> int | None:
    """The length of the longest episode that the transform was told, if it asked."""
    if LONGEST_EPISODE not in table.fields:
        return None
    return int(table.read(LONGEST_EPISODE, np.zeros(1, int), np.zeros((1, 1), int)).item())
