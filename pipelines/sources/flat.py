"""Formats that lay all episodes end to end in arrays with one row for each step."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from pipelines.sources.columns import Buffered, Rows, comparable, differ, rows_per_block
from pipelines.sources.notes import Notes, annotate, from_array, is_named, unread
from pipelines.sources.reader import BadSource, Column, Entry, Episode, Frames, Reader, Request
from trackway.config import Config
from trackway.text import counted

_FLAGS_AT_ONCE = 1 << 20
_FIRST_ROWS_COMPARED = 256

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
    observes_one_more: bool = False  # some observation arrays alone have that row per episode
    used: tuple[str, ...] = ()  # flags and the like, which are no extras
    notes: Notes = field(default_factory=dict)
    warnings: tuple[str, ...] = ()  # for each episode, so that a folder of files gives each once
    action_parts: tuple[str, ...] = ()  # to be joined, where there is no one `action`
    discount: str | None = None
    # With `last_row_is_final`: it is the first row that has none, and not the last.
    actions_are_late: bool = False
    rewards_are_late: bool = False
    autoreset: str = "disabled"
    splits_at_jumps: bool = False
    time_unit: str | None = None

    @property
    def rows(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def has_final_rows(self, name: str) -> bool:
        """Whether an array has one more row than the others in each episode."""
        return self.arrays[name].shape[0] == self.rows + len(self.ends)

    def stored_observation(self, request: Request) -> dict[str, str]:
        pairs = self.observation.items()
        return {ours: key for ours, key in pairs if not is_named(request.exclude, ours, key)}

    def successions(self, request: Request) -> dict[str, tuple[Column, Column]]:
        """Each observation field that has next observations, with them."""
        return {
            ours: (self.arrays[key], self.arrays[self.next_observation[ours]])
            for ours, key in self.stored_observation(request).items()
            if ours in self.next_observation
            and not (self.last_row_is_final or self.has_final_rows(key))
        }


class FlatReader(Reader):
    def describe(self) -> Table:
        raise NotImplementedError

    def settle(self, table: Table) -> Table:
        """Fill in what only the values can tell, once the arrays' lengths are known to agree."""
        return table

    @functools.cached_property
    def _table(self) -> Table:
        table = self.describe()
        _refuse_batches(table)
        observation = table.stored_observation(self.request)
        following = [key for ours, key in table.next_observation.items() if ours in observation]
        for name in filter(None, [*following, table.action, *table.action_parts, table.reward]):
            if name not in table.arrays:
                raise BadSource("It is a group, where one array belongs. Save it as one", name)
            check_rows(table.arrays[name], name, table.rows)
        for name in observation.values():
            if not (table.observes_one_more and table.has_final_rows(name)):
                check_rows(table.arrays[name], name, table.rows)
        return self.settle(table)

    @functools.cached_property
    def _columns(self) -> dict[str, Buffered]:
        table = self._table
        return {
            name: Buffered(array)
            for name, array in table.arrays.items()
            if name in table.observation.values()
            or (
                (array.shape[0] == table.rows or table.has_final_rows(name))
                and name not in table.used
            )
        }

    @functools.cached_property
    def _notes(self) -> Notes:
        table = self._table
        return table.notes | {
            name: functools.cache(from_array(array))
            for name, array in table.arrays.items()
            if name not in self._columns and name not in table.used
        }

    @functools.cached_property
    def _successions(self) -> list[tuple[Column, Column]]:
        table = self._table
        return comparable(
            (self._columns[table.observation[ours]], self._columns[table.next_observation[ours]])
            for ours in table.successions(self.request)
        )

    @functools.cached_property
    def _doubts(self) -> list[str]:
        table, doubts = self._table, []
        observed = table.stored_observation(self.request)
        if self.request.observation:
            return []
        if future := [
            key for key in observed if key.removeprefix("next_") in observed.keys() - {key}
        ]:
            doubts.append(
                f"The observation takes in {', '.join(future)}, which tells the future. "
                "Leave that out with `exclude`, or confirm it with `observation`"
            )
        longer = [key for key in observed.values() if table.has_final_rows(key)]
        others = [
            k
            for ours, k in observed.items()
            if k not in longer and ours not in table.next_observation
        ]
        if longer and others and not table.last_row_is_final:
            doubts.append(
                f"The final row of `{longer[0]}` is not stored, because `{others[0]}` has none. "
                "To store it, save that row for every observation"
            )
        return doubts

    def entries(self) -> Iterator[Entry]:
        """An episode is named by its number, and a piece after a jump by its first row too."""
        table, jumps, lone = self._table, 0, 0
        for number in range(len(table.ends)):
            first, end = self._span(number)
            if first == end and table.autoreset == "next_step":
                continue
            if end - first == 1 and table.rewards_are_late:
                lone += 1
                continue
            stop = self._next_jump(first, end)
            yield Entry(str(number), stop - first)
            while stop < end:
                start, stop, jumps = stop, self._next_jump(stop, end), jumps + 1
                yield Entry(f"{number}.{start}", stop - start)
        if jumps:
            name = next(iter(table.next_observation.values())).split("/")[0]
            self.warnings.append(
                f"At {counted(jumps, 'row')} without an end flag, `{name}` is not the observation "
                "that follows, so an episode ends there. See `options.split_at_jumps`."
            )
        if lone:
            self.warnings.append(f"Left out: {counted(lone, 'episode')} of one row, and no step.")

    def read(self, name: str) -> Episode:
        table, extra = self._table, dict(self._columns)
        number, *piece = map(int, name.split("."))
        start, end = self._span(number)
        start = piece[0] if piece else start
        stop = self._next_jump(start, end)
        following = {
            ours: extra.pop(key) for ours, key in table.next_observation.items() if key in extra
        }
        if table.last_row_is_final or (table.autoreset == "same_step" and stop == end):
            following = {}
        # The row that only resets starts from the final observation.
        borrows_a_row = table.autoreset == "next_step" and stop == end < table.rows
        has_final = (
            table.last_row_is_final
            or borrows_a_row
            or (
                bool(table.observation)
                and all(
                    ours in following or table.has_final_rows(key)
                    for ours, key in table.observation.items()
                )
            )
        )

        def observed(key: str, successor: Column = None, borrows: bool = False) -> Rows:
            if table.has_final_rows(key):
                is_longer = has_final and not table.last_row_is_final
                return Rows(extra[key], start + number, stop + number + is_longer)
            if has_final and successor is not None:
                return Rows(extra[key], start, stop, successor)
            return Rows(extra[key], start, stop + borrows)

        def taken(key: str | None, is_late: bool) -> Rows | None:
            last = stop - (table.last_row_is_final and not is_late)
            return Rows(extra.pop(key), start + is_late, last) if key else None

        parts = {key: taken(key, table.actions_are_late) for key in table.action_parts}
        action = parts or taken(table.action, table.actions_are_late)
        reward, discount = (
            taken(k, table.rewards_are_late) for k in (table.reward, table.discount)
        )
        observation = {
            ours: observed(key, following.get(ours), borrows_a_row)
            for ours, key in table.observation.items()
        }
        others = {
            key: taken(key, True)
            if table.actions_are_late and is_named(self.request.action, key)
            else observed(key)
            for key in list(extra)
            if key not in table.observation.values()
        }
        unused = {
            key: unread
            for ours, key in table.next_observation.items()
            if not (has_final and ours in following and ours in observation)
        }
        episode = Episode(
            observation,
            action,
            reward,
            terminated=stop == end
            and table.terminated is not None
            and bool(table.terminated[number]),
            has_final_observation=has_final,
            discount=discount,
            extra=others,
            source_names={
                "action": table.action or "action",
                "reward": table.reward or "reward",
                **table.observation,
            },
            warnings=(*table.warnings, *self._doubts),
        )
        return annotate(episode, self._notes | unused, self.request, time_unit=table.time_unit)

    def _span(self, number: int) -> tuple[int, int]:
        """The first row and the end of what the flags delimit."""
        table = self._table
        start = int(table.ends[number - 1]) + (table.autoreset == "next_step") if number else 0
        return start, int(table.ends[number])

    def _next_jump(self, start: int, end: int) -> int:
        """The first row after `start` that does not go on from the row before it, or else `end`."""
        pairs = self._successions if self._table.splits_at_jumps else []
        count = _FIRST_ROWS_COMPARED
        while pairs and start < end - 1:
            count = min(count, *(rows_per_block(now) for now, _ in pairs))
            stop = min(start + count, end - 1)
            jumps = [differ(now[start + 1 : stop + 1], then[start:stop]) for now, then in pairs]
            if len(rows := np.flatnonzero(np.any(jumps, axis=0))):
                return start + int(rows[0]) + 1
            start, count = stop, 2 * count
        return end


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
    is_one_environment = shape[1:2] == (1,) and seconds == {(1,)}
    if is_one_environment and all(
        len(table.arrays[k].shape) < 4 for k in table.observation.values()
    ):
        return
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
        is_camera = isinstance(arrays[name], Frames) or len(arrays[name].shape) == 4
        return {"image" if is_camera else "state": name}
    return {key.removeprefix(f"{name}/"): key for key in arrays if key.startswith(f"{name}/")}
