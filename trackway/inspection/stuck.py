"""Finds a stream that repeats one value in mid-episode, while the rest go on.

A *hold* is a stretch of one column with exactly one value. Most are sound: a rest, a limit, a goal.
A stale value gives itself away by cutting a motion short, and then in one of three ways. It catches
up in a leap, it parts from its command or its joint, or it is in a column that never holds.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trackway.inspection.findings import Sighting
from trackway.inspection.links import Link
from trackway.inspection.signals import Signals, Usual, quantile

_LEAST_STEPS, _NEAR_VALUES, _UPDATES_MISSED, _UNUSUAL = 5, 3, 4, 3
_LEAP_STEPS, _MOTION_SHARE, _SURELY_STUCK_STEPS = 3, 0.1, 20
_LEAP_SHARES = 0.02, 0.05  # of the range, where such a hold is unusual and where it is not
_FADE, _ROUNDING, _MOST_CHOICES, _SURE_LINK = 0.3, 1e-5, 16, 0.7


class Holds(NamedTuple):
    """Every hold of an episode, however brief, column after column."""

    column: np.ndarray
    start: np.ndarray
    length: np.ndarray
    value: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, columns: np.ndarray) -> "Holds":
        values = np.ascontiguousarray(values[:, columns].T)
        is_new = np.ones(values.shape, bool)
        is_new[:, 1:] = values[:, 1:] != values[:, :-1]
        places = np.flatnonzero(is_new)
        column, start = np.divmod(places, values.shape[1])
        lengths = np.diff(places, append=values.size)
        return cls(columns[column], start, lengths, values.ravel()[places])


class Suspect(NamedTuple):
    column: int
    steps: slice
    is_abrupt: bool  # It begins without slowing down.
    is_unusual: bool  # The column seldom holds for anything like as long.
    leaps: bool  # It ends in a step far larger than those around it.


class Stall(NamedTuple):
    sighting: Sighting
    steps: slice
    columns: np.ndarray  # those of the field that hold throughout


def side_by_side(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The actions come last, and have no row for a filler step."""
    return np.hstack([part[: len(parts[-1])] for part in parts])


def longest_holds(parts: Sequence[np.ndarray]) -> np.ndarray:
    """For each column, but for values that have converged, and actions at zero or at a limit."""
    values = side_by_side(parts)
    longest = np.ones(values.shape[1])
    if len(columns := np.flatnonzero((values[1:] == values[:-1]).any(axis=0))):
        column, _, length, value = Holds.of(values, columns)
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        is_limit = (value == 0) | (value == low[column]) | (value == high[column])
        is_counted = ~is_limit | (column < values.shape[1] - parts[-1].shape[1])
        has_converged = np.abs(np.diff(value, prepend=np.inf)) < _ROUNDING * np.abs(value)
        is_counted &= ~has_converged
        np.maximum.at(longest, column[is_counted], length[is_counted])
    return longest


class Streams:
    """The columns of some `Signals`, with the state first and the actions last."""

    def __init__(
        self,
        usual: Sequence[tuple[Signals, Usual]],
        longest: Sequence[np.ndarray],
        links: Sequence[Link],
    ) -> None:
        """`longest` is `longest_holds` of each episode in a sample."""
        self._names = [name for signals, _ in usual for name in signals.names]
        self._owners = np.concatenate([signals.owners for signals, _ in usual])
        width, parts = len(self._names), [part for _, part in usual]
        self._low, self._high, self._span, self._is_smooth, self._is_noisy = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("low", "high", "span", "is_smooth", "is_noisy")
        )
        self._longest = quantile(
            np.sort(np.reshape(longest, (len(longest), width)), 0), 0.5, "lower"
        )
        first_action = width - len(parts[-1].low)
        self._is_action = np.arange(width) >= first_action
        # Each state column's command, and each position command's state column.
        self._partners: dict[int, tuple[int, Link]] = {}
        for link in reversed(links):
            if link.correlation > _SURE_LINK and link.lag >= 0:
                self._partners[link.state] = first_action + link.action, link
                if not link.is_rate:
                    self._partners[first_action + link.action] = link.state, link

    def stalls(self, parts: Sequence[np.ndarray]) -> Iterator[Stall]:
        """The longest of each field."""
        values = side_by_side(parts)
        least = max(_LEAST_STEPS - (len(values) < 20), min(len(values) // 200, 20))
        if len(values) <= least:
            return
        is_same = values[1:] == values[:-1]
        may_hold = (is_same[: 2 - least] & is_same[least - 2 :]).any(axis=0) & ~is_same.all(axis=0)
        if not may_hold.any():
            return
        holds = Holds.of(values, np.flatnonzero(may_hold))
        long = np.flatnonzero(holds.length >= least)
        seen = set()
        for hold in self._suspects(holds, long):
            column, steps = hold.column, hold.steps
            if (key := str(self._owners[column])) in seen:
                continue
            is_live = (self._owners == key) & ~is_same.all(axis=0)
            is_held = is_live & is_same[steps.start : steps.stop - 1].all(axis=0)
            is_whole_field = bool(is_held[is_live].all())
            if self._is_stale(values, hold, is_whole_field, self._is_shared(holds, long, hold)):
                seen.add(key)
                note = (
                    f"{self._names[column]} stays at {values[steps.start, column]:.4g} for "
                    f"{steps.stop - steps.start} steps"
                ) + f", as {is_held.sum()} dimensions hold" * bool(is_held.sum() > 1)
                yield Stall(
                    Sighting("stuck", key, steps.start, note), steps, np.flatnonzero(is_held)
                )

    def _suspects(self, holds: Holds, long: np.ndarray) -> Iterator[Suspect]:
        """The holds that follow a lively stretch, longest first."""
        long = long[holds.start[long] > 0]
        long = long[np.argsort(-holds.length[long], kind="stable")]
        column, start, length, value = (part[long] for part in holds)
        near = long[:, None] + np.arange(-_NEAR_VALUES, _NEAR_VALUES + 1)
        inside = near.clip(0, len(holds.value) - 1)
        exists = (near == inside) & (holds.column[inside] == column[:, None])
        missed = np.where(holds.start[inside] > 0, _UPDATES_MISSED, 2)  # Many start with a pause.
        is_brief = ~exists | (missed * holds.length[inside] <= length[:, None])
        moves = np.abs(np.diff(np.where(exists, holds.value[inside], np.nan)))
        before, leap, after = np.split(moves, [_NEAR_VALUES, _NEAR_VALUES + 1], axis=1)
        speed, entry, span = np.fmax.reduce(before, axis=1), before[:, -1], self._span[column]
        is_lively = exists[:, 1] & is_brief[:, :_NEAR_VALUES].all(axis=1)
        is_lively &= entry > _ROUNDING * np.maximum(span, np.abs(value))
        is_abrupt = entry >= np.where(self._is_noisy[column], _FADE / 10, _FADE) * speed
        is_unusual = length > _UNUSUAL * self._longest[column]
        # Commands that jitter at every step do not hold, in however many episodes this one does.
        jitters = self._is_action[column] & self._is_noisy[column]
        jitters &= (holds.length[inside[:, :_NEAR_VALUES]] == 1).all(axis=1)
        is_unusual |= jitters & (length >= _SURELY_STUCK_STEPS)
        # A sensor that drops out leaps to zero, so its last step tells nothing of its speed.
        pace = np.where(value == 0, before[:, -2], entry)
        least = np.fmax(
            _LEAP_STEPS * np.fmax(np.fmax.reduce(after, axis=1), pace),
            np.where(is_unusual, *_LEAP_SHARES) * span,
        )
        leaps = (leap[:, 0] > least) & is_brief[:, _NEAR_VALUES + 1 :].all(axis=1)
        drops_out = leaps & is_unusual & (entry > least) & ~self._is_action[column]
        for at in np.flatnonzero(is_lively & ((value != 0) | drops_out)).tolist():
            steps = slice(int(start[at]), int(start[at] + length[at]))
            yield Suspect(int(column[at]), steps, is_abrupt[at], is_unusual[at], leaps[at])

    def _is_shared(self, holds: Holds, long: np.ndarray, hold: Suspect) -> bool:
        """Whether a command and the state hold together, as they do in a pause."""
        column, start, length = (part[long] for part in holds[:3])
        if hold.column in self._partners:
            is_other = column == self._partners[hold.column][0]
        elif self._is_action[hold.column]:
            is_other = ~self._is_action[column] & self._is_smooth[column]
        else:
            is_other = self._is_action[column]
        if hold.column not in self._partners:  # A goal or a gripper holds whatever the rest do.
            is_other &= (np.bincount(holds.column)[column] > 8) | (holds.value[long] == 0)
        first, stop = hold.steps.start, hold.steps.stop
        apart = np.maximum(np.abs(start - first), np.abs(start + length - stop))
        return bool((is_other & (apart <= 1 + (stop - first) / 4)).any())

    def _is_stale(
        self, values: np.ndarray, hold: Suspect, is_whole_field: bool, is_shared: bool
    ) -> bool:
        column, steps, is_abrupt, is_unusual, leaps = hold
        is_action = self._is_action[column]
        if not (leaps or is_unusual or column in self._partners):
            return False
        series, value = values[:, column], values[steps.start, column]
        is_extreme = value in (np.fmin.reduce(series), np.fmax.reduce(series))
        if value and is_extreme and not self._low[column] < value < self._high[column]:
            return False  # It is saturated.
        distinct = len(np.unique(series))
        recurs = np.count_nonzero(np.diff(series)) >= 1.5 * distinct
        if distinct <= _MOST_CHOICES and (recurs or not is_unusual):
            return False  # It is discrete, or a goal that switches now and then.
        is_moving = np.ptp(values[steps], axis=0) > _MOTION_SHARE / 2 * self._span
        goes_on = (is_moving & self._is_smooth).any()
        # With nothing else going on, a leap may be a reset that ends a rest.
        if leaps and not is_action and (goes_on or (is_abrupt and not is_shared)):
            return True
        if is_shared:
            return False
        if column in self._partners:
            has_parted, goes_on = self._partners_part(values, hold)
            if has_parted:
                return True
            if is_action and not (goes_on or leaps):
                return False
            is_abrupt |= goes_on
        if not is_unusual:
            return False
        if leaps:
            return True
        is_last = steps.stop == len(values)
        # At the end it takes more than noise elsewhere to tell a stale state from an idle one.
        if self._is_noisy[column] and is_abrupt and is_moving.any() and (is_action or not is_last):
            return True
        is_cut_off = is_last or ((is_whole_field or is_action) and not is_extreme)
        return bool(is_abrupt and goes_on and is_cut_off)

    def _partners_part(self, values: np.ndarray, hold: Suspect) -> tuple[bool, bool]:
        """Whether the column's partner has surely left it behind, and whether it goes on at all."""
        partner, link = self._partners[hold.column]
        start, stop = hold.steps.start, hold.steps.stop
        least = _MOTION_SHARE * self._span[partner]
        # A state takes a while to settle after its command has stopped.
        latter = values[(start + stop) // 2 : stop, partner]
        if link.is_rate:
            return False, bool(np.abs(latter).mean() > least / 2)
        goes_on = bool(np.ptp(latter) > least / 2)
        if stop - start <= 4 * link.lag:
            return False, goes_on
        if self._is_action[hold.column]:
            has_moved = np.ptp(values[start + 3 * link.lag : stop, partner]) > least
            return goes_on and bool(has_moved), goes_on
        # An obstacle stops a joint from going on, but never from going back.
        commands = values[max(0, start - link.lag) : stop - 2 * link.lag - 1, partner]
        heading = np.sign(values[start, hold.column] - values[start - 1, hold.column])
        return bool((heading * (commands[0] - commands)).max() > least), goes_on
