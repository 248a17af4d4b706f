"""The numbers that the page plots, and the time at which it plays each step."""

import math
from typing import Any

import numpy as np

from trackway.data.storage.description import Description
from trackway.data.storage.schema import FLAGS, TIMESTAMP, Schema
from trackway.errors import TrackwayError
from trackway.viewer.cameras import camera_keys
from trackway.viewer.episode import NARROW, ViewedEpisode

MOST_POINTS = 2048  # of one line. Longer stretches are thinned, keeping their peaks.
MOST_LINES = 12  # of one plot

_DERIVED = ("action_chunk", "action_chunk_mask", "delta", "delta_mask")
# Another tool's timestamps have no declared unit, so only these intervals are taken for seconds.
_LIKELY_SECONDS = 1e-4, 5


def describe_fields(schema: Schema, description: Description) -> list[dict[str, Any]]:
    """Every numeric step field: observations, actions, and then the rest, which start closed."""
    cameras = camera_keys(schema)
    fields = []
    for key, field in sorted(schema.steps.items()):
        if field.is_numeric and key not in cameras:
            is_main = key.startswith(("observation", "action"))
            is_main &= not (schema.is_converted and key in _DERIVED)
            names = description.names.get(key, [])
            fields.append(
                {
                    "key": key,
                    "width": field.size,
                    "names": names if len(names) == field.size else None,
                    "is_open": is_main and (field.size <= NARROW or "embedding" not in key),
                }
            )
    return sorted(fields, key=lambda f: (not f["is_open"], not f["key"].startswith("observation")))


def read_lines(episode: ViewedEpisode, key: str, columns: range, steps: range) -> list[dict]:
    """For each column, its `steps` and `values`. A filler is left out."""
    field = episode.schema.steps.get(key)
    if not (field and field.is_numeric and columns and columns.stop <= field.size):
        raise TrackwayError(
            f"'{key}' has no columns {columns.start} to {columns.stop - 1} to plot."
        )
    # At the last step, RLDS gives a meaning only to the observation and the flags.
    is_observed = key.startswith("observation") or key in (TIMESTAMP, *FLAGS)
    stop = min(steps.stop, episode.length - (episode.has_filler and not is_observed))
    values = episode.numbers(key)[steps.start : stop, columns.start : columns.stop]
    lines = []
    for column in values.T.astype(np.float64):
        kept = _peaks(column)
        lines.append({"steps": (steps.start + kept).tolist(), "values": _as_json(column[kept])})
    return lines


def timing(episode: ViewedEpisode, recorded_fps: float | None, fps: float | None) -> dict[str, Any]:
    """`times` has each step's seconds, if they are stored. `fps` is the user's, which comes first."""
    if not fps and (intervals := _intervals(episode)) is not None:
        times = np.append(0, intervals.cumsum()).round(6).tolist()
        return {"source": "timestamps", "fps": 1 / float(np.median(intervals)), "times": times}
    source = "flag" if fps else "dataset" if recorded_fps else "unknown"
    return {"source": source, "fps": fps or recorded_fps, "times": None}


def _intervals(episode: ViewedEpisode) -> np.ndarray | None:
    """The usual one stands in where a time is missing, or where the clock went back."""
    field = episode.schema.steps.get(TIMESTAMP)
    if not (field and field.is_numeric and field.size == 1 and field.dtype.startswith("float")):
        return None
    with np.errstate(invalid="ignore"):
        intervals = np.diff(episode.numbers(TIMESTAMP)[:, 0].astype(np.float64))
    is_sound = np.isfinite(intervals) & (intervals >= 0)
    usual = np.median(intervals[is_sound]) if is_sound.any() else 0
    least, most = (1e-9, np.inf) if episode.schema.is_converted else _LIKELY_SECONDS
    return np.where(is_sound, intervals, usual) if least <= usual <= most else None


def _peaks(column: np.ndarray) -> np.ndarray:
    """All places, or else the ends and the lowest and the highest of each stretch. NaN is both."""
    if len(column) <= MOST_POINTS:
        return np.arange(len(column))
    size = -(-len(column) // (MOST_POINTS // 2 - 1))
    stretches = np.pad(column, (0, -len(column) % size), "edge").reshape(-1, size)
    starts = size * np.arange(len(stretches))
    places = [[0, len(column) - 1], starts + stretches.argmin(1), starts + stretches.argmax(1)]
    return np.unique(np.concatenate(places))


def _as_json(values: np.ndarray) -> list[float | str]:
    """JSON has no NaN and no infinity, so these go as text."""
    return [value if math.isfinite(value) else str(value) for value in values.tolist()]
