"""An episode's timestamps and rate, and the one rate of a dataset."""

import statistics
from collections.abc import Iterable, Mapping

import numpy as np

from trackway.data.storage.schema import RATE_TOLERANCE
from trackway.text import counted

_GAP = 1.75  # usual intervals: jitter stays below this, and one dropped step does not
_ROUNDING = 0.51  # usual intervals: a coarse clock writes 1/60 s as 0.02, 0.01, 0.02
_FEWEST_INTERVALS = 4  # whose median may contradict a stated rate


def usual_rate(seconds: np.ndarray) -> float | None:
    """From the mean of the intervals near the median, which neither dropouts nor rounding move."""
    intervals = np.diff(seconds)
    intervals = np.sort(intervals[np.isfinite(intervals)])
    # np.median costs a short episode more than reading it does.
    middle = len(intervals) // 2
    usual = float(intervals[middle] + intervals[~middle]) / 2 if len(intervals) else 0.0
    if len(near := intervals[np.abs(intervals - usual) < _ROUNDING * usual]):
        usual = float(near.sum()) / len(near)
    return float(f"{1 / usual:.4g}") if usual > 0 else None


def episode_rate(
    requested: float | None, stated: float | None, seconds: np.ndarray | None
) -> tuple[float | None, list[str]]:
    """The user's rate, or else the source's, or else the timestamps', and where they disagree."""
    measured = None if seconds is None else usual_rate(seconds)
    fps, warnings = requested or stated or measured, []
    if seconds is not None and len(seconds) > _FEWEST_INTERVALS and _differ(stated, measured):
        stated = measured
        if not requested:
            warnings.append(
                f"Its timestamps run at about {measured:.3g} fps, and the source says {fps:g}, "
                "which is stored. If that is wrong, pass --fps"
            )
    recorded = stated or measured
    if requested and _differ(requested, recorded):
        warnings.append(overruled(requested, recorded))
    return fps, warnings + ([] if seconds is None else irregularities(seconds, recorded))


def overruled(requested: float, recorded: float | None) -> str:
    return (
        f"The source has {recorded:.3g} fps, and {requested:g} is stored as its rate. `fps` drops "
        "no steps here: for that, give it to the loader"
    )


def _differ(rate: float | None, other: float | None) -> bool:
    return bool(rate and other and abs(rate / other - 1) > RATE_TOLERANCE)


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


def dataset_rate(
    requested: float | None, rates: Mapping[int, float | None], predates_timing: bool
) -> tuple[float | None, dict[str, list[int]]]:
    """From each episode's rate by its id. Also gives warnings, each with the ids that it is about."""
    warned: dict[str, list[int]] = {}
    if requested:  # It may have come after some episodes were converted.
        for number, rate in rates.items():
            if _differ(requested, rate):
                warned.setdefault(overruled(requested, rate), []).append(number)
        return requested, warned
    fps, why_not = common_rate(rates.values())
    unknown = [number for number, rate in rates.items() if not rate]
    if why_not:
        return None, {why_not: []}
    if fps and unknown and predates_timing:  # Only the user can speak for its first episodes.
        text = "Its first episodes were converted without a rate, so the dataset has none"
        return None, {f"{text}. If they too ran at {fps:g} fps, pass --fps {fps:g}": []}
    if fps and unknown:
        warned[f"It has no rate, and is taken to run at the others' {fps:g} fps"] = unknown
    return fps, warned


def common_rate(rates: Iterable[float | None]) -> tuple[float | None, str | None]:
    """The rate of the episodes that have one, or else why they have none in common."""
    known = [rate for rate in rates if rate]
    if not known:
        return None, None
    usual = statistics.median_low(known)
    if not any(_differ(rate, usual) for rate in known):
        return usual, None
    return None, (
        f"Its episodes were recorded at {min(known):g} to {max(known):g} fps, so the dataset has no "
        "rate. Convert each rate into a dataset of its own, and mix them with the loader's `fps`"
    )
