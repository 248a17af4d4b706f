"""The frame of each row: from a video by the row's timestamp, or from the row's own image."""

import bisect
import collections
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from pipelines.sources import BadSource

from . import depth, files
from .meta import Listed, Meta
from .rows import scalars

if TYPE_CHECKING:
    from pipelines.sources.video import Video

_IN_ORDER = (
    "its timestamps miss the video's frames, which are as many as its rows, "
    "so the two are paired in order"
)


class Cameras:
    def __init__(self, meta: Meta) -> None:
        self._meta = meta
        self._depths = {key: depth.Depth(feature) for key, feature in meta.features.items()}

    def images(self, key: str, column: pa.ChunkedArray) -> Iterator[bytes | np.ndarray]:
        for step, cell in enumerate(column):
            image = cell.as_py()
            if isinstance(image, dict):
                image = image.get("bytes") or image.get("path")
            if not image:
                raise BadSource(
                    f"Row {step} has no image. Remove the episode, or exclude the camera"
                )
            if isinstance(image, str):
                image = files.check(self._meta.root / image).read_bytes()
            yield depth.from_metres(image) if self._depths[key].is_in_metres else image

    def video(
        self, key: str, episode: Listed, rows: pa.Table, warnings: list[str]
    ) -> Iterator[np.ndarray]:
        from pipelines.sources.video import open_video, pixels  # PyAV is slow to import.

        notes: list[str] = []
        if self._meta.is_v3:
            episode = self._placed(key, episode, notes)
        with open_video(self._meta.video_file(episode, key), self._meta.fps) as video:
            times = _times(rows, self._meta.fps or video.rate, notes)
            if (self._meta.fps or 0) > video.rate:
                notes.append(
                    f"its video has {video.rate:g} frames a second for {self._meta.fps:g} rows"
                )
            if self._meta.is_v3:
                frames = video.at(self._in_shared_file(key, episode, video, times, notes).tolist())
            elif video.count() == len(times):
                frames = _in_order(video, times, notes)
            else:
                frames = video.at(times.tolist())
            for frame in frames:
                values = None
                if self._depths[key].is_declared:
                    values, guess = self._depths[key].of_video(frame)
                    notes += [guess] if guess else []
                # The caller stops at the last frame, so nothing after this loop would run.
                warnings += [text for note in notes if (text := f"{key}: {note}") not in warnings]
                notes.clear()
                yield pixels(frame) if values is None else values

    def _placed(self, key: str, episode: Listed, notes: list[str]) -> Listed:
        """With its video's index mended, where a new file's first episode has the old file's."""
        before, after = (self._meta.episodes.get(episode["episode_index"] + n) for n in (-1, 1))
        if before is None or _file_of(before, key) != _file_of(episode, key):
            return episode
        (start, end), (taken_from, taken_to) = _span(episode, key), _span(before, key)
        slack = 1 / (self._meta.fps or 1)
        if not min(end, taken_to) - max(start, taken_from) > slack / 2:
            return episode
        is_in_next_file = after and _file_of(after, key) != _file_of(episode, key)
        if after and is_in_next_file and start == 0 and abs(_span(after, key)[0] - end) < slack:
            notes.append("it is listed in the previous video file, and is read from the next")
            keys = [f"videos/{key}/{part}_index" for part in ("chunk", "file")]
            return episode | {name: after[name] for name in keys}
        notes.append("meta/episodes gives it frames that it also gives the episode before it")
        return episode

    def _in_shared_file(
        self, key: str, episode: Listed, video: "Video", times: np.ndarray, notes: list[str]
    ) -> np.ndarray:
        """The rows' times in a v3 video. A discarded take's frames may follow theirs."""
        start, end = (
            self._meta.value(episode, f"videos/{key}/{e}_timestamp") for e in ("from", "to")
        )
        first, stop = round(start * video.rate), round(end * video.rate)  # Stored times drift.
        steps = times * video.rate
        last = first + int(steps[-1] + 0.49 * min(1, video.rate / (self._meta.fps or video.rate)))
        is_inside = steps[0] > -0.5 and last < stop
        # LeRobot ignores the end, which is right until it runs into another episode.
        fits = is_inside or (steps[0] > -0.5 and last < self._next_start(key, episode, video))
        if stop - first == len(times) and not (fits and np.abs(steps - steps.round()).max() < 0.25):
            if np.abs(steps - np.arange(len(times))).max() >= 0.5:
                notes.append(_IN_ORDER)
            return np.arange(first, stop) / video.rate
        if not fits:
            raise BadSource(
                f"Its rows run from {times[0]:.3f} to {times[-1]:.3f} s, and its part of {video.name} "
                f"lasts {end - start:.3f} s: {stop - first} frames for {len(times)} rows. "
                "Remove the episode, or exclude the camera"
            )
        if not is_inside:
            notes.append(
                "its timestamps run past its `to_timestamp`, and are followed as LeRobot does"
            )
        return first / video.rate + times

    def _next_start(self, key: str, episode: Listed, video: "Video") -> int:
        """The frame at which the next episode begins, or the video ends."""
        starts = self._starts[_file_of(episode, key)]
        later = bisect.bisect(starts, episode[f"videos/{key}/from_timestamp"])
        return round(starts[later] * video.rate) if later < len(starts) else video.count()

    @functools.cached_property
    def _starts(self) -> dict[tuple, list[float]]:
        """Of the episodes in each v3 video."""
        starts = collections.defaultdict(list)
        for key, feature in self._meta.features.items():
            for episode in self._meta.episodes.values() if feature["dtype"] == "video" else ():
                if (start := episode.get(f"videos/{key}/from_timestamp")) is not None:
                    starts[_file_of(episode, key)].append(start)
        return {file: sorted(times) for file, times in starts.items()}


def _file_of(episode: Listed, key: str) -> tuple:
    return key, episode.get(f"videos/{key}/chunk_index"), episode.get(f"videos/{key}/file_index")


def _span(episode: Listed, key: str) -> list[float]:
    times = (episode.get(f"videos/{key}/{end}_timestamp") for end in ("from", "to"))
    return [np.nan if time is None else time for time in times]


def _times(rows: pa.Table, fps: float, notes: list[str]) -> np.ndarray:
    """Seconds into the episode's video."""
    for key, per_second in (("timestamp", 1), ("frame_index", fps)):
        if (values := scalars(rows, key)) is not None:
            times = values.astype(np.float64) / per_second
            if np.isfinite(times).all() and (np.diff(times) > 0).all():
                return times
            notes.append(f"its rows' `{key}` does not rise, so frames are not paired by it")
    return np.arange(len(rows)) / fps


def _in_order(video: "Video", times: np.ndarray, notes: list[str]) -> Iterator[Any]:
    """One frame for each row allows no other pairing. GR00T's timestamps, for one, are a step late."""
    for time, (shown, frame) in zip(times, video.in_order(), strict=False):
        if abs(shown - time) * video.rate >= 0.5:
            notes.append(_IN_ORDER)
        yield frame
