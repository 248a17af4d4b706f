"""An episode's timestamps and rate, and the one rate of a dataset."""

import statistics
from collections.abc import Iterable

import numpy as np

from trackway.data.storage.schema import RATE_TOLERANCE
from trackway.text import counted

_GAP = 1.75  # usual intervals: jitter stays below this, and one dropped step does not


def usual_rate(seconds: np.ndarray) -> float | None:
    """From the median interval, which a dropout does not move."""
    intervals = np.diff(seconds)
    intervals = intervals[np.isfinite(intervals)]
    usual = float(np.median(intervals)) if len(intervals) else 0.0
    return float(f"{1 / usual:.4g}") if usual > 0 else None


def irregularities(seconds: np.ndarray, fps: float | None) -> list[str]:
    intervals = np.diff(seconds)
    if not np.isfinite(seconds).all():
        return ["Some of its timestamps are not finite"]
    if stalls := int((intervals <= 0).sum()):
        return [f"Its timestamps stand still or run backwards at {counted(stalls, 'step')}"]
    if fps and (gaps := intervals[intervals * fps > _GAP]).size:
        return [
            f"Its timestamps have {counted(len(gaps), 'gap')}, of up to {gaps.max():.3g} s, "
            f"where a step lasts {1 / fps:.3g} s. Windows count steps, and so reach across them"
        ]
    return []


def common_rate(rates: Iterable[float | None]) -> tuple[float | None, str | None]:
    """The rate of the episodes that have one, or else why they have none in common."""
    known = [rate for rate in rates if rate]
    if not known:
        return None, None
    usual = statistics.median_low(known)
    if all(abs(rate / usual - 1) <= RATE_TOLERANCE for rate in known):
        return usual, None
    return None, (
        f"Its episodes were recorded at {min(known):g} to {max(known):g} fps, so the dataset has no "
        "rate. Convert each rate into a dataset of its own, and mix them with the loader's `fps`"
    )
