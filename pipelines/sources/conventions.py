"""Tells how a logger laid out its rows, where flat arrays do not say.

What is certain is read accordingly. What is only likely gives a warning with the option that
settles it.
"""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipelines.sources.columns import comparable, differ, rows_per_block
from pipelines.sources.flat import BoundaryOptions, Table
from pipelines.sources.notes import is_named
from pipelines.sources.reader import BadSource, Column, Request

_BY_CHANCE = 1e-3
_ENDS_SAMPLED, _ROWS_SAMPLED = 16, 256
_JUMP = 3  # times the steps on either side
_DREAMER_FLAGS = {"is_first", "is_last", "is_terminal"}
_DREAMER_EXTRAS = ("discount", "logprob", "stepid", "log_*", "log/*", "dyn/*")


@dataclass(frozen=True)
class LoggerOptions(BoundaryOptions):
    """Each is told from the data unless it is set."""

    # Row t holds the action and the reward that led to observation t, as Dreamer saves them.
    observed_after_action: bool | None = None
    # How a vector environment reset itself, in Gymnasium's words.
    autoreset: Literal["next_step", "same_step", "disabled"] | None = None
    # End an episode wherever a row's next observation is not the next row's observation.
    split_at_jumps: bool | None = None
    time_unit: Literal["s", "ms", "us", "ns"] | None = None


def settle(table: Table, options: LoggerOptions, request: Request) -> Table:
    """The table with its logger's conventions filled in. Call it on a table that was checked."""
    settled = _settled(dataclasses.replace(table, time_unit=options.time_unit), options, request)
    if not request.earlier_fields:
        return settled
    # One dataset must not hold its rows in two ways.
    has_jumps = settled.splits_at_jumps and _jumps(settled, request).any()
    if (
        settled.last_row_is_final
        or settled.autoreset != "disabled"
        or has_jumps
        or settled.warnings
    ):
        return _warn(
            table,
            "Its logger may put actions or resets in other rows than Trackway does. The rows are "
            "stored as an earlier version began this dataset. To mend that, convert into a new folder",
        )
    return table


def _settled(table: Table, options: LoggerOptions, request: Request) -> Table:
    if options.autoreset == "next_step" and options.max_episode_steps:
        raise BadSource(
            "`options.autoreset=next_step` would take the step after each cut of "
            "`options.max_episode_steps` for a reset. Drop one of the two"
        )
    table = _settle_delay(table, options.observed_after_action)
    if table.actions_are_late:  # An array that is observed only by default may be an action too.
        observation = {
            ours: key
            for ours, key in table.observation.items()
            if ours != key
            or not is_named(request.action, key)
            or is_named(request.observation, key)
        }
        table = dataclasses.replace(table, observation=observation)
    if not table.last_row_is_final:
        table = _settle_resets(table, options.autoreset, request)
    elif options.autoreset not in (None, "disabled"):
        raise BadSource("Each episode ends on its final observation. Drop `options.autoreset`")
    return _settle_jumps(table, options.split_at_jumps, request)


def _warn(table: Table, text: str) -> Table:
    return dataclasses.replace(table, warnings=(*table.warnings, text))


def _is_zero(column: Column, rows: int | None = None) -> np.ndarray:
    """For each of the first `rows` rows, whether all of its values are zero."""
    rows, block = rows or column.shape[0], rows_per_block(column)
    pieces = (np.asarray(column[at : min(rows, at + block)]) for at in range(0, rows, block))
    return np.concatenate([(p == 0).all(axis=tuple(range(1, p.ndim))) for p in pieces])


def _is_no_accident(is_zero: np.ndarray, rows: np.ndarray) -> bool:
    """Whether these rows are all zero, and the others too seldom for that to be chance."""
    others = np.delete(is_zero, rows)
    return bool(is_zero[rows].all() and len(others) and others.mean() ** len(rows) < _BY_CHANCE)


def _settle_delay(table: Table, is_late: bool | None) -> Table:
    has_final = bool(table.next_observation) or table.observes_one_more
    if is_late and (table.observes_one_more or not table.action):
        raise BadSource(
            "`options.observed_after_action` needs an action in each observation's row. Drop it"
        )
    if is_late:
        return _delayed(table, actions=True)
    if is_late is False or has_final or not table.action or not len(table.ends):
        return table
    actions, names = table.arrays[table.action], table.arrays.keys()
    firsts, lasts = np.append(0, table.ends[:-1]), table.ends - 1
    if actions.dtype.kind not in "biuf" or not ("is_last" in names or _is_zero(actions, 1)[0]):
        return table
    idle, is_continuous = _is_zero(actions), actions.dtype.kind == "f"
    unpaid = _is_zero(table.arrays[table.reward]) if table.reward else np.ones_like(idle)
    like_dreamer = bool(table.reward) and ("discount" in names or names >= _DREAMER_FLAGS)

    if idle[firsts].all() and not idle[lasts].all():
        only_there = is_continuous and idle.sum() == len(firsts)
        if like_dreamer and only_there and unpaid[firsts].all():
            return _delayed(table, actions=True)
        # An operator who is slow to start leaves more rows than one at zero.
        is_prompt = idle[np.minimum(firsts + 1, lasts)].mean() < 0.5
        is_wide = np.prod(actions.shape[1:]) > 1
        is_telling = (like_dreamer and unpaid[firsts].all()) or (
            is_continuous
            and (len(firsts) > 2 or (only_there and (is_wide or "is_first" in names)))
            and _is_no_accident(idle, firsts)
        )
        if is_prompt and is_telling:
            return _warn(
                table,
                "Its first action is zero. If each row holds the action that led to its observation, "
                "set `options.observed_after_action=true`; if not, set it to false",
            )
    elif "is_last" in names:
        # RLDS and DreamerV3 put a filler action beside the final observation. Only the second
        # gives each reward with the observation that it came with.
        flagged = np.flatnonzero(~_is_zero(table.arrays["is_last"]))
        has_filler = is_continuous and np.array_equal(np.flatnonzero(idle), flagged)
        if "stepid" in names and like_dreamer:
            return _delayed(table, actions=False)
        if has_filler and len(flagged) == len(lasts):
            if unpaid[lasts].all():
                return dataclasses.replace(table, last_row_is_final=True)
            if like_dreamer and unpaid[firsts].all():
                return _delayed(table, actions=False)
    return table


def _delayed(table: Table, actions: bool) -> Table:
    """Rewards, and perhaps actions, lie one row after the observation that they follow."""
    observation = {k: v for k, v in table.observation.items() if not is_named(_DREAMER_EXTRAS, v)}
    discount, terminated = table.arrays.get("discount"), table.terminated
    has_discount = discount is not None and discount.shape[:1] == (table.ends[-1],)
    if has_discount and "is_terminal" not in table.arrays and terminated is not None:
        terminated = terminated | _is_zero(discount)[table.ends - 1]
    return dataclasses.replace(
        table,
        observation=observation,
        terminated=terminated,
        last_row_is_final=True,
        actions_are_late=actions,
        rewards_are_late=True,
        discount="discount" if has_discount else None,
    )


def _settle_resets(table: Table, mode: str | None, request: Request) -> Table:
    if mode == "next_step" and table.observes_one_more:
        raise BadSource("Each episode ends on its final observation. Drop `options.autoreset`")
    if mode == "same_step" and not table.next_observation:
        raise BadSource("`options.autoreset=same_step` concerns next observations. Drop it")
    if mode:
        return dataclasses.replace(table, autoreset=mode)
    starts = table.ends[:-1]
    if table.observes_one_more or not len(starts) or not (table.action or table.action_parts):
        return table
    sampled = [row for row in starts.tolist() if 2 <= row < table.ends[-1] - 2][:_ENDS_SAMPLED]
    pairs = comparable(table.successions(request).values())
    if any(
        differ(now[row : row + 1], then[row - 1 : row]).any()
        for now, then in pairs
        for row in starts[:_ENDS_SAMPLED].tolist()
    ):
        return table  # An episode starts where the last one did not end, as it should.

    rewards = table.arrays[table.reward] if table.reward else None
    unpaid = _is_zero(rewards) if rewards is not None else np.ones(table.ends[-1], bool)
    stands_out = _is_no_accident(unpaid, starts)
    if stands_out and pairs:
        return _warn(
            dataclasses.replace(table, autoreset="next_step"),
            "The row after each ending only resets the environment, and is left out. "
            "To keep such rows, set `options.autoreset=disabled`",
        )
    jump = _jump_near(table, sampled, request)
    if unpaid[starts].all() and (jump == 1 or (stands_out and len(starts) > 1 and not unpaid[0])):
        return _warn(
            table,
            "The row after each ending seems only to reset the environment, as Gymnasium's vector "
            "environments do. If so, set `options.autoreset=next_step`; if not, set it to disabled",
        )
    if pairs and jump == 0:
        return _warn(
            table,
            "Each episode's last next observation seems to be the state after the reset. "
            "If so, set `options.autoreset=same_step`; if not, set it to disabled",
        )
    return table


def _jump_near(table: Table, starts: list[int], request: Request) -> int | None:
    """Where the observation usually jumps: into an episode's first row (0), or its second (1)."""
    observed = [table.arrays[key] for key in table.stored_observation(request).values()]
    columns = [column for column, _ in comparable(zip(observed, observed, strict=True))]
    if not starts or not columns:
        return None
    # The sizes of four steps, of which the second crosses the boundary.
    sizes = np.zeros((len(starts), 4))
    for column in columns:
        rows = np.array([column[row - 2 : row + 3] for row in starts], np.float64)
        sizes += np.abs(np.diff(np.nan_to_num(rows), axis=1)).reshape(len(starts), 4, -1).sum(2)
    for place in (0, 1):
        beside = np.maximum(sizes[:, place], sizes[:, place + 2])
        is_jump = sizes[:, place + 1] > _JUMP * beside
        if is_jump.mean() > 0.6 and is_jump.sum() > 1:
            return place
    return None


def _jumps(table: Table, request: Request) -> np.ndarray:
    """For the first rows that end no episode, whether the next observation is not what follows."""
    pairs = comparable(table.successions(request).values())
    rows = min(table.rows - 1, _ROWS_SAMPLED)
    jumps = np.any([differ(now[1 : rows + 1], then[:rows]) for now, then in pairs], axis=0)
    return np.delete(jumps, table.ends[table.ends <= rows] - 1)


def _settle_jumps(table: Table, splits: bool | None, request: Request) -> Table:
    pairs = comparable(table.successions(request).values())
    if splits and not pairs:
        raise BadSource("`options.split_at_jumps` needs next observations. Drop it")
    if splits is None and pairs and len(table.ends):
        inside = _jumps(table, request)
        splits = 2 * inside.sum() <= len(inside)
        if not splits:
            name = next(iter(table.next_observation.values())).split("/")[0]
            table = _warn(
                table,
                f"Most rows of `{name}` differ from the observations that follow, which are stored. "
                "For shuffled transitions, set `options.split_at_jumps=true`; otherwise set it to false",
            )
    return dataclasses.replace(table, splits_at_jumps=bool(splits))
