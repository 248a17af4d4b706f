"""Finds timestamps that skip, repeat or run backwards. Each episode is its own measure of time."""

from collections.abc import Iterator

import numpy as np

from trackway.inspection.findings import Sighting
from trackway.inspection.reading import Episode

_GAP, _SURE_GAP = 0.75, 4  # usual intervals, on top of the usual one
_JITTERS = 5  # times what nine intervals in ten exceed the usual one by
_MOST_JITTER = 2.5  # usual intervals. A coarse clock takes one tick or two.
_NEAR_STEPS = 3


def timestamp_gaps(key: str, episode: Episode) -> Iterator[Sighting]:
    stamps = episode.numbers[key][: episode.length - episode.has_filler, 0]  # A filler has no time.
    steps = np.flatnonzero(np.isfinite(stamps))
    if len(steps) < 3:
        return
    stamps = stamps[steps]
    # Integers are subtracted as such, since a float cannot hold a Unix time in nanoseconds.
    exact: np.ndarray = stamps.astype(np.float64 if stamps.dtype.kind == "f" else np.int64)
    intervals = np.diff(exact) / np.diff(steps)
    is_float32 = stamps.dtype.kind == "f" and (stamps == stamps.astype(np.float32)).all()
    rounding = float(np.spacing(np.float32(np.abs(stamps).max()))) if is_float32 else 0.0
    forwards, backwards = intervals[intervals > 0], np.flatnonzero(intervals < 0)
    if len(backwards) > max(1, len(forwards) / 2):  # It counts down, or it holds durations.
        return
    if not len(forwards):
        if rounding < 1e-3:
            yield Sighting("timestamp_gap", key, int(steps[1]), "time stands still throughout")
        return
    usual = float(np.quantile(forwards, 0.5, method="lower"))
    slow = np.quantile(forwards[forwards < _MOST_JITTER * usual], 0.9, method="lower")
    excess = max(_GAP * usual, _JITTERS * (slow - usual), 2 * rounding)
    late = np.flatnonzero(intervals > usual + excess).tolist()
    gaps = [at for at in late if _is_never_made_up(intervals, at, usual)]
    if len(backwards):
        at = backwards[0]
        note = f"time runs backwards by {-intervals[at]:.3g}"
    elif (stall := _stall(intervals, may_round=2 * rounding >= usual)) is not None:
        at, note = stall[0], f"{stall[1]} steps have the same time"
    elif gaps:
        at = max(gaps, key=intervals.__getitem__)
        among = f", in the longest of {len(gaps)} gaps" if len(gaps) > 1 else ""
        note = f"{intervals[at]:.3g} passes{among}"
    else:
        return
    yield Sighting(
        "timestamp_gap", key, int(steps[at + 1]), f"{note}, where a step takes {usual:.3g}"
    )


def _is_never_made_up(intervals: np.ndarray, at: int, usual: float) -> bool:
    """After a stamp that is only late, or one that is early, the others keep to the beat."""
    delays = intervals[max(0, at - _NEAR_STEPS) : at + _NEAR_STEPS + 1] - usual
    offsets, split = np.append(0, delays.cumsum()), min(at, _NEAR_STEPS) + 1
    lost = offsets[split:].min() - offsets[:split].max()
    return bool(lost > usual / 2 or intervals[at] > (1 + _SURE_GAP) * usual)


def _stall(intervals: np.ndarray, may_round: bool) -> tuple[int, int] | None:
    """Where the most steps share a stamp, and how many. A coarse clock repeats all the time."""
    if intervals.all():
        return None
    firsts = np.flatnonzero(np.append(True, intervals != 0))
    counts = np.diff(firsts, append=len(intervals) + 1)
    is_coarse = may_round or (counts > 1).sum() > max(2, 0.05 * len(counts))
    if is_coarse and (len(counts) < 5 or counts.max() <= 3 * np.median(counts) + 1):
        return None
    return int(firsts[counts.argmax()]), int(counts.max())
