"""A log's time column as seconds since an episode's first row."""

import contextlib
import dataclasses
import datetime
import decimal
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from .cells import Cells

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_SPELLINGS = {
    "s": "s|secs?|seconds",
    "ms": "ms|msecs?|millis|millisecs?|milliseconds",
    "us": "[uµμ]s|usecs?|micros|microsecs?|microseconds",
    "ns": "ns|nsecs?|nanos|nanosecs?|nanoseconds",
}
_UNIT = "|".join(_SPELLINGS.values())
_STEM = r"(time_?stamp|time|stamp|date_?time)"
# Names of clocks, besides the plainest ones. `cycle_time` may be a duration, so it is not here.
NAMES = (
    rf"(%?((elapsed|unix|epoch|sim|wall|ros|utc|system|host|log|rel|relative|.*header)[._]?)?{_STEM}"
    rf"|t|ts|elapsed)[._]?([(\[]?({_UNIT})[)\]]?)?"
    r"|time_step|secs?|seconds|millis|milliseconds|micros|microseconds|nanos|nsecs?|nanosecs?|nanoseconds"
)
_COUNTER = r"(time_?step|step|frame|tick).*|.*(id|idx|index)"
_TIME_OF_DAY = re.compile(r"([^:]*[ T_]|)(\d\d?)(:\d\d:\d\d([.,]\d+)?)")
_UNIX_SECONDS = 1e9, 4e9  # the years 2001 to 2096
_INTERVALS = 1e-4, 10  # in seconds, of a robot's steps


@dataclasses.dataclass(frozen=True)
class Clock:
    """Without a `unit` it gives no timestamps, and `warning` says why."""

    name: str
    cells: Cells
    unit: str | None
    warning: str | None = None
    nanoseconds: Cells | None = None  # ROS keeps a stamp's fraction in a column of its own

    def seconds(self, rows: np.ndarray) -> np.ndarray | None:
        if self.unit is None:
            return None
        seconds = _since_start(self.cells.take(rows)) / _PER_SECOND[self.unit]
        if self.nanoseconds is not None:
            seconds += _since_start(self.nanoseconds.take(rows)) / _PER_SECOND["ns"]
        return seconds


def find_clock(
    columns: Mapping[str, Cells],
    names: Sequence[str],
    episodes: Iterable[np.ndarray],
    unit: str | None,
    fps: float | None,
) -> Clock | None:
    """Of the columns in `names`, the first whose unit is certain, or else the likeliest."""
    longest = max(episodes, key=len)
    fractions = {_fraction_of(name, columns) for name in names}
    clocks = [
        clock
        for name in names
        if columns[name].values.ndim == 1
        and name not in fractions
        and (clock := _clock(name, columns, longest, unit, fps, is_only=len(names) == 1))
    ]
    return min(clocks, key=lambda c: (c.unit is None, c.warning is not None), default=None)


def _clock(
    name: str,
    columns: Mapping[str, Cells],
    rows: np.ndarray,
    unit: str | None,
    fps: float | None,
    is_only: bool,
) -> Clock | None:
    cells = columns[name]
    if cells.dtype.kind in "Mm":
        return Clock(name, cells, "s")
    if not cells.is_numeric:
        if (dates := _dates(cells.values)) is not None:
            return Clock(name, Cells(dates), "s")
        why = f"'{name}' gives no timestamps. Write times as numbers, or as 2025-01-31T09:30:00.25"
        return None if name == "date" else Clock(name, cells, None, why)
    if name == "date" or (re.fullmatch(_COUNTER, name) and not (unit and is_only)):
        return None
    if stated := unit or _unit_in(name):
        fraction = _fraction_of(name, columns)
        return Clock(name, cells, stated, None, columns[fraction] if fraction else None)
    intervals = np.diff(_since_start(cells.take(rows)))
    if not (intervals := intervals[intervals > 0]).size:
        return None
    return _without_a_unit(name, cells, float(np.median(intervals)), fps)


def _fraction_of(name: str, names: Iterable[str]) -> str | None:
    """`stamp.nanosec`, for `stamp.sec`."""
    stem = re.escape(re.sub("secs?$", "", name))
    return next((other for other in names if re.fullmatch(f"{stem}n(ano)?secs?", other)), None)


def _without_a_unit(name: str, cells: Cells, interval: float, fps: float | None) -> Clock | None:
    for unit, per_second in _PER_SECOND.items():
        if fps and 0.5 < fps * interval / per_second < 2:
            return Clock(name, cells, unit)
    start = float(np.nanmin(cells.values))
    remedy = "Set `options.time_unit` to s, ms, us or ns"
    if name.endswith((")", "]")):
        return Clock(name, cells, None, f"'{name}' has an unknown unit, so no timestamps. {remedy}")
    for unit, per_second in _PER_SECOND.items():
        is_unix = _UNIX_SECONDS[0] <= start / per_second < _UNIX_SECONDS[1]
        is_fractional = unit == "s" and interval < 1
        if (is_unix or is_fractional) and _INTERVALS[0] <= interval / per_second <= _INTERVALS[1]:
            guess = f"'{name}' states no unit, and is taken to be in {unit}. {remedy} to be sure"
            return Clock(name, cells, unit, guess)
    if interval == 1:  # It counts steps.
        return None
    return Clock(name, cells, None, f"'{name}' states no unit, so it gives no timestamps. {remedy}")


def _unit_in(name: str) -> str | None:
    for unit, spellings in _SPELLINGS.items():
        # The s of `timestamps` is a plural.
        if re.search(rf"(^|[\W_]|(time|stamp)(?!s$))({spellings})[)\]]?$", name):
            return unit
    return None


def _dates(texts: np.ndarray) -> np.ndarray | None:
    """ISO dates with times, or times of day. None if the column holds anything else."""

    def moment(text: str | datetime.time | None) -> datetime.datetime | None:
        if not (text := str(text or "")):
            return None
        if ":" not in text:
            raise ValueError(text)
        parsed = datetime.datetime.fromisoformat(text if text[2] != ":" else f"2000-01-01T{text}")
        return parsed.replace(tzinfo=None) - (parsed.utcoffset() or datetime.timedelta())

    # On a single day, how the date is written does not matter.
    parts = [_TIME_OF_DAY.fullmatch(str(text)) for text in texts]
    if len({part and part[1] for part in parts}) == 1 and parts[0]:
        texts = np.array([part[2].zfill(2) + part[3] for part in parts if part], object)
    try:
        return np.array([moment(text) for text in texts], "datetime64[us]")
    except (ValueError, IndexError):
        return None


def _since_start(cells: Cells) -> np.ndarray:
    """The start is subtracted first: float64 would round a Unix time to 200 ns."""
    values = cells.values
    known = values[values == values]
    if not len(known):
        return np.full(len(values), np.nan)
    if values.dtype.kind in "Mm":
        return (values - known[0]) / np.timedelta64(1, "s")
    if values.dtype.kind != "f":
        return (values.astype(np.int64) - np.int64(known[0])).astype(np.float64)
    if cells.texts is not None and abs(known[0]) >= _UNIX_SECONDS[0]:
        with contextlib.suppress(decimal.InvalidOperation):
            exact = [decimal.Decimal(text or "nan") for text in cells.texts.tolist()]
            start = next(value for value in exact if value.is_finite())
            return np.array([value - start for value in exact], np.float64)
    return values.astype(np.float64) - float(known[0])
