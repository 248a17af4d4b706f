"""When a value was heard, and which of its messages each step holds. Both take a batch at a time."""

import numpy as np

from .part import EARLIEST

_INTERVALS_SAMPLED = 2048


class Presence:
    """The times of one value's messages, in memory that grows only with its pauses."""

    def __init__(self, shortest_pause: int) -> None:
        self._shortest_pause, self._intervals = shortest_pause, np.empty(0, np.int64)
        self.count = self.first = self.last = 0
        self.pauses: list[tuple[int, int]] = []  # the messages on either side
        self.setback = 0  # how far its clock has run backwards

    def add(self, times: np.ndarray) -> None:
        if not len(times):
            return
        if self.count:
            times = np.append(self.last, times)
        else:
            self.first, self.count = int(times[0]), 1
        latest = np.maximum.accumulate(times)
        intervals = np.diff(latest)
        self.count, self.last = self.count + len(intervals), int(latest[-1])
        self.setback = max(self.setback, int((latest - times).max()))
        for row in np.flatnonzero(intervals > self._shortest_pause):
            self.pauses.append((int(latest[row]), int(latest[row + 1])))
        if room := _INTERVALS_SAMPLED - len(self._intervals):
            self._intervals = np.append(self._intervals, intervals[intervals > 0][:room])

    @property
    def interval(self) -> int:
        """The median of the first intervals, which a dropout does not move. 0 if there are none."""
        middle = (len(self._intervals) - 1) // 2
        return int(np.partition(self._intervals, middle)[middle]) if middle >= 0 else 0


class Held:
    """For each step and column, the latest value from no later than the step."""

    def __init__(self, grid: np.ndarray, width: int, dtype: type) -> None:
        self._grid = grid
        self._times = np.full((len(grid), width), EARLIEST)
        self._values: np.ndarray = np.zeros((len(grid), width), dtype)

    def offer(self, times: np.ndarray, rows: np.ndarray) -> None:
        """Batches may come in any order. A value that is not finite is no measurement."""
        order = np.argsort(times, kind="stable")
        times, rows = times[order], rows[order]
        steps = self._grid.searchsorted(times)
        last = np.flatnonzero(np.diff(steps, append=len(self._grid)))
        steps, latest = steps[last], last[:, None]
        if not (is_measured := np.isfinite(rows)).all():
            candidates = np.where(is_measured, np.arange(len(rows))[:, None], -1)
            latest = np.maximum.accumulate(candidates)[last]
        is_newer = (latest >= 0) & (times[latest] >= self._times[steps])
        self._times[steps] = np.where(is_newer, times[latest], self._times[steps])
        self._values[steps] = np.where(
            is_newer, np.take_along_axis(rows, latest, 0), self._values[steps]
        )

    def values(self) -> np.ndarray:
        assert (self._times[0] > EARLIEST).all(), "an episode begins once every value is known"
        is_newest = self._times == np.maximum.accumulate(self._times)
        source = np.maximum.accumulate(is_newest * np.arange(len(self._grid))[:, None])
        return np.take_along_axis(self._values, source, 0)
