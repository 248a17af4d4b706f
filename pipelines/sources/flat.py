"""Formats that lay all episodes end to end in arrays with one row for each step."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from pipelines.sources.columns import Buffered, Rows
from pipelines.sources.reader import BadSource, Column, Entry, Episode, Reader
from trackway.config import Config

_FLAGS_AT_ONCE = 1 << 20

# Arrays that say where episodes end, and that neither D4RL nor OGBench has.
LOGGERS_FLAGS = frozenset(
    (
        *("done", "dones", "terminal", "terminated", "terminations", "timeout", "truncated"),
        *("truncations", "episode_terminals", "episode_starts", "episode_ends", "episode_id"),
        *("episode_index", "is_first", "is_last", "is_terminal"),
    )
)


@dataclass(frozen=True)
class Table:
    """A file's arrays by their own names, and the part that each plays."""

    arrays: Mapping[str, Column]
    observation: Mapping[str, str]  # our name -> the array's
    ends: np.ndarray  # exclusive, ascending; the last is the number of rows
    action: str | None = None
    reward: str | None = None
    terminated: np.ndarray | None = None  # for each episode
    next_observation: Mapping[str, str] = field(default_factory=dict)
    last_row_is_final: bool = False  # each episode's last row is its final observation
    observes_one_more: bool = False  # observation arrays alone have that extra row per episode
    used: tuple[str, ...] = ()  # flags and the like, which are no extras


class FlatReader(Reader):
    def describe(self) -> Table:
        raise NotImplementedError

    @functools.cached_property
    def _table(self) -> Table:
        table = self.describe()
        rows = int(table.ends[-1]) if len(table.ends) else 0
        _refuse_batches(table)
        observed = rows + table.observes_one_more * len(table.ends)
        expected = dict.fromkeys(
            [*table.next_observation.values(), table.action, table.reward], rows
        )
        for name, count in (expected | dict.fromkeys(table.observation.values(), observed)).items():
            if name and name not in table.arrays:
                raise BadSource("It is a group, where one array belongs. Save it as one", name)
            if name:
                check_rows(table.arrays[name], name, count)
        return table

    @functools.cached_property
    def _columns(self) -> dict[str, Buffered]:
        table = self._table
        return {
            name: Buffered(array)
            for name, array in table.arrays.items()
            if name in table.observation.values()
            or (array.shape[:1] == (table.ends[-1],) and name not in table.used)
        }

    def entries(self) -> Iterator[Entry]:
        for number, steps in enumerate(np.diff(self._table.ends, prepend=0).tolist()):
            yield Entry(str(number), steps)

    def read(self, name: str) -> Episode:
        table, number, extra = self._table, int(name), dict(self._columns)
        start, stop = int(table.ends[number - 1]) if number else 0, int(table.ends[number])
        following = {ours: extra.pop(key) for ours, key in table.next_observation.items()}
        if following.keys() != table.observation.keys() or table.observes_one_more:
            following = {}
        observed = (start + number, stop + number + 1) if table.observes_one_more else (start, stop)
        observation = {
            ours: Rows(extra.pop(key), *observed, following.get(ours))
            for ours, key in table.observation.items()
        }
        action, reward = (
            Rows(extra.pop(key), start, stop - table.last_row_is_final) if key else None
            for key in (table.action, table.reward)
        )
        return Episode(
            observation,
            action,
            reward,
            terminated=table.terminated is not None and bool(table.terminated[number]),
            has_final_observation=bool(following)
            or table.last_row_is_final
            or table.observes_one_more,
            extra={key: Rows(column, start, stop) for key, column in extra.items()},
            source_names={
                "action": table.action or "action",
                "reward": table.reward or "reward",
                **table.observation,
            },
        )


@dataclass(frozen=True)
class BoundaryOptions(Config):
    # AntMaze sets `terminals` near the goal without resetting, so only timeouts end its episodes.
    preset: Literal["antmaze"] | None = None
    max_episode_steps: PositiveInt | None = None


def find_ends(
    rows: int,
    terminals: np.ndarray,
    boundaries: np.ndarray,
    options: BoundaryOptions,
    warnings: list[str],
    terminals_end_episodes: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """From the numbers of the flagged rows: each episode's exclusive end, and whether it terminated."""
    if options.preset == "antmaze" and not len(boundaries) and not options.max_episode_steps:
        raise BadSource("The antmaze preset needs timeouts. Set `options.max_episode_steps`")
    if terminals_end_episodes and options.preset != "antmaze":
        boundaries = np.union1d(boundaries, terminals)
        if repeats := np.count_nonzero(np.diff(terminals) == 1):
            warnings.append(
                f"{repeats} terminal flags directly follow another, giving one-step episodes. "
                "If they do not reset the environment, as in AntMaze, set `options.preset=antmaze`."
            )
    ends = boundaries + 1
    if tail := rows - (ends[-1] if len(ends) else 0):
        if len(ends):
            warnings.append(f"The last {tail} rows have no end flag. They are kept as truncated.")
        ends = np.append(ends, rows)
    if limit := options.max_episode_steps:
        starts = np.concatenate([[0], ends[:-1]])
        cuts = [np.arange(a + limit, b, limit) for a, b in zip(starts, ends, strict=False)]
        ends = np.sort(np.concatenate([ends, *cuts]))
    return ends, np.isin(ends - 1, terminals, kind="sort")


def flagged_rows(arrays: Mapping[str, Column], name: str | None, rows: int) -> np.ndarray:
    """The rows at which an array [N] or [N, 1] is set; none if it is absent. It is read in blocks."""
    pieces = [np.empty(0, np.int64)]
    if name is not None and name in arrays:
        check_rows(arrays[name], name, rows)
        for start in range(0, rows, _FLAGS_AT_ONCE):
            values = np.asarray(arrays[name][start : start + _FLAGS_AT_ONCE])
            if values.size != len(values) or ((values != 0) & (values != 1)).any():
                raise BadSource(
                    "It must hold one flag, 0 or 1, for each row. Repair the file", name
                )
            pieces.append(start + np.flatnonzero(values))
    return np.concatenate(pieces)


def _refuse_batches(table: Table) -> None:
    shape: tuple[int, ...] = (
        table.arrays[table.action].shape if table.action and table.action in table.arrays else ()
    )
    seconds = {table.arrays[key].shape[1:2] for key in table.observation.values()}
    if len(shape) > 2 and seconds <= {(shape[1],), (shape[1] + 1,)}:
        raise BadSource(
            f"Its shape {list(shape)} looks like several episodes or environments side by side. "
            "Save one row for each step, with `episode_ends`, or one file for each episode",
            table.action,
        )


def check_rows(array: Column, name: str, rows: int) -> None:
    if array.shape[0] != rows:
        raise BadSource(f"It has {array.shape[0]} rows where {rows} belong. Repair the file", name)


def group(arrays: Mapping[str, Column], name: str | None) -> dict[str, str]:
    """Observation fields: the members of a group, or a lone array as `state` or `image`."""
    if name in arrays:
        assert name is not None
        return {"image" if len(arrays[name].shape) == 4 else "state": name}
    return {key.removeprefix(f"{name}/"): key for key in arrays if key.startswith(f"{name}/")}
