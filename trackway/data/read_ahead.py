"""Starts the reads of later steps early, and keeps each run in memory until it is played out."""

import dataclasses
import os
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import numpy as np

from trackway.data.sampling.budget import WAVES_AHEAD, Budget
from trackway.data.sampling.footprint import Footprint
from trackway.data.sampling.orders import SampleOrder
from trackway.threads import shared_pool

_THREADS = 32
_STEPS_SKIPPED = 64  # at most, by a reader that still counts as going in order
_EXPIRIES = 8  # A dataset's playing runs are freed in about so many parts.


@dataclasses.dataclass
class _Read:
    dataset: int
    firsts: np.ndarray  # of its runs
    start: int  # the first step that needs it
    stop: int  # and the one after the last
    hold: Future
    is_for_goals: bool = False


@dataclasses.dataclass
class _Cursor:
    """One process's rows, as they are being read."""

    step: int
    planned: int = 0  # Reads have begun for the steps before this.
    reads: list[_Read] = dataclasses.field(default_factory=list)


class ReadAhead:
    """It changes when bytes are read, and never which samples are drawn.

    Args:
        row_keys: The keys from which goals are drawn, for some steps and rows. None without goals.
    """

    def __init__(
        self,
        order: SampleOrder,
        budget: Budget,
        row_keys: Callable[[range, slice], np.ndarray] | None,
    ) -> None:
        self._order, self._budget, self._row_keys = order, budget, row_keys
        footprints = budget.streamed
        self._footprints = list(footprints.values())
        self._columns = [budget.kept_columns.get(name) for name in footprints]
        self._lengths = [budget.shape.run_lengths[name] for name in footprints]
        self._is_whole = [name in budget.kept_whole for name in footprints]
        self._reset()

    def expect(self, step: int, rows: slice) -> None:
        """A hint that these rows are about to be read in order from `step`."""
        self._last_steps[rows.start, rows.stop] = step - 1

    def wait(self, steps: range, rows: slice) -> object | None:
        """What keeps these batches' bytes in memory, or None if the caller must fetch them."""
        if self._process != os.getpid():  # No thread came along to finish the reads.
            self._reset()
        with self._lock:
            if (cursor := self._cursor_near(steps, rows)) is None:
                return None
            wave, is_begun = self._budget.wave_steps, cursor.planned > 0
            cursor.step, cursor.planned = (
                max(cursor.step, steps.start),
                max(cursor.planned, steps.start),
            )
            expired = cursor.step - max(wave, len(steps))
            cursor.reads = [read for read in cursor.reads if read.stop > expired]
            while cursor.planned < steps.stop + WAVES_AHEAD * wave:
                self._plan(cursor, range(cursor.planned, cursor.planned + wave), rows)
                cursor.planned += wave
            holds = [read.hold for read in cursor.reads if read.start < steps.stop]
            holds += self._whole.values()
        try:
            return [hold.result() for hold in holds]
        except Exception:
            with self._lock:  # So that asking again reads again.
                self._forget()
            if not is_begun:
                raise
        # A read that an earlier call began may have met a fault that is over by now.
        return None

    def _reset(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._last_steps: dict[tuple[int, int], int] = {}
        self._forget()

    def _forget(self) -> None:
        self._cursors: dict[tuple[int, int], _Cursor] = {}
        self._whole: dict[int, Future] = {}
        self._has_columns: dict[int, np.ndarray] = {}  # for each episode of a dataset
        self._column_holds: list[Future] = []

    def _cursor_near(self, steps: range, rows: slice) -> _Cursor | None:
        """One batch on its own fetches only its samples. A second one after it starts a cursor."""
        key, near = (rows.start, rows.stop), max(_STEPS_SKIPPED, 2 * len(steps))
        last, self._last_steps[key] = self._last_steps.get(key), steps.start
        cursor = self._cursors.get(key)
        if (
            cursor
            and -2 * max(self._budget.wave_steps, len(steps)) <= steps[0] - cursor.step <= near
        ):
            return cursor
        if last is None or not 0 < steps.start - last <= near:
            return None
        # Rows that overlap these would hold the same runs twice.
        others = {(a, b): c for (a, b), c in self._cursors.items() if b <= key[0] or a >= key[1]}
        self._cursors = others | {key: _Cursor(steps.start)}
        return self._cursors[key]

    def _plan(self, cursor: _Cursor, steps: range, rows: slice) -> None:
        draws = self._order.draw(steps, rows)
        at = np.repeat(steps, rows.stop - rows.start)
        keys = self._row_keys(steps, rows) if self._row_keys else None
        for dataset in np.unique(draws.datasets).tolist():
            footprint, length = self._footprints[dataset], self._lengths[dataset]
            is_mapped, is_ours = footprint.index.source.stored.is_mapped, draws.datasets == dataset
            if is_mapped and length == 1:
                continue
            if (columns := self._columns[dataset]) and not is_mapped:
                self._plan_columns(cursor, dataset, columns, steps, draws.firsts[is_ours])
            if self._is_whole[dataset]:
                if dataset not in self._whole:
                    self._whole[dataset] = start(_runs, footprint, [0], footprint.index.size)
                continue
            stops = at[is_ours] + draws.steps_left[is_ours] + 1
            self._plan_runs(cursor, dataset, steps, draws.firsts[is_ours], stops)
            if keys is not None and not is_mapped:
                earlier = [read.hold for read in cursor.reads if not read.is_for_goals]
                hold = start(_goals, footprint, draws.numbers[is_ours], keys[is_ours], earlier)
                cursor.reads.append(_Read(dataset, at[:0], steps.start, steps.stop, hold, True))

    def _plan_columns(
        self, cursor: _Cursor, dataset: int, columns: Footprint, steps: range, firsts: np.ndarray
    ) -> None:
        has = self._has_columns.setdefault(dataset, np.zeros(len(columns.index.last), bool))
        if has.all():
            return
        episodes = np.unique(columns.pieces(firsts, self._lengths[dataset])[0])
        # The rest come at once, or they would trickle in as many tiny holds.
        episodes = np.flatnonzero(~has) if has.mean() > 0.5 else episodes[~has[episodes]]
        if len(episodes):
            has[episodes] = True
            hold = start(columns.index.source.hold, columns.of_episodes(episodes))
            self._column_holds.append(hold)
            cursor.reads.append(_Read(dataset, firsts[:0], steps.start, steps.stop, hold))

    def _plan_runs(
        self, cursor: _Cursor, dataset: int, steps: range, firsts: np.ndarray, stops: np.ndarray
    ) -> None:
        firsts, rows = np.unique(firsts, return_index=True)
        stops, is_new = np.maximum(stops[rows], steps.stop), np.ones(len(firsts), bool)
        for read in cursor.reads:
            if read.dataset == dataset and (is_held := np.isin(firsts, read.firsts)).any():
                is_new &= ~is_held
                read.stop = max(read.stop, steps.stop)
        firsts, stops, length = firsts[is_new], stops[is_new], self._lengths[dataset]
        parts = (stops - steps.stop) // max(
            len(steps), self._budget.shape.lanes * length // _EXPIRIES
        )
        for part in np.unique(parts):
            some, stop = firsts[parts == part], int(stops[parts == part].max())
            hold = start(_runs, self._footprints[dataset], some, length)
            cursor.reads.append(_Read(dataset, some, steps.start, stop, hold))


def start(function: Callable, *arguments: Any) -> Future:
    """Call it on one of the threads that wait for reads."""
    return shared_pool("reading ahead", _THREADS).submit(function, *arguments)


def _runs(footprint: Footprint, firsts: Any, length: int) -> object:
    return footprint.index.source.hold(footprint.of_runs(np.asarray(firsts), length))


def _goals(
    footprint: Footprint, numbers: np.ndarray, keys: np.ndarray, earlier: list[Future]
) -> object:
    # Most goals lie in the earlier reads. Those were started first, so this cannot deadlock.
    futures.wait(earlier)
    return footprint.index.source.hold(footprint.of_goals(numbers, keys), only_missing=True)
