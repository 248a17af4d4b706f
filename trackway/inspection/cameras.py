"""Checks of an episode's frames: black, frozen, or not images at all. Only a few are decoded."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from trackway.data.images.frames import decode
from trackway.data.storage.schema import Field
from trackway.inspection.findings import Sighting

_FRAMES_DECODED = 5
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_THUMBNAIL = (48, 48)  # Averaging takes out the noise of the sensor and of the codec.
_DARKEST_LEVEL, _LEAST_CHANGE = 12, 2
_LEAST_FROZEN_FRAMES, _LEAST_EPISODE_FRAMES = 10, 4
_LEAST_MOTION = 0.1  # of some state column's usual range


def check_camera(
    key: str, field: Field, frames: Sequence[np.ndarray], state: np.ndarray
) -> Iterator[Sighting]:
    """`state` is [T, D], in units of each column's usual range."""
    sizes = np.array([len(frame) for frame in frames])
    if field.dtype == "uint8":  # Depth has no black, and no 8-bit levels to compare.
        odd = _odd_one(frames)
        steps = sorted({*evenly(len(frames), _FRAMES_DECODED), *_odd_sizes(sizes), *odd})
        decoded = {step: decode(frames[step]) for step in steps}
        # A JPEG that is cut short still decodes, with grey for the rest.
        decoded |= {at: None for at in odd if _is_cut_short(frames[at])}
        small = {at: _shrunk(frame) for at, frame in decoded.items() if frame is not None}
        if broken := decoded.keys() - small.keys():
            yield Sighting("bad_frame", key, min(broken), f"{sizes[min(broken)]} bytes")
        darkest = _DARKEST_LEVEL if field.shape[-1] > 1 else 0  # Masks hold small numbers.
        if black := [step for step, frame in small.items() if frame.max() <= darkest]:
            note = f"{len(black)} of the {len(steps)} frames looked at"
            yield Sighting("black_camera", key, black[0], note)
            return
        is_judged = not broken and len(frames) >= _LEAST_EPISODE_FRAMES
        if is_judged and np.ptp(list(small.values()), axis=0).max() <= _LEAST_CHANGE:
            yield Sighting("frozen_camera", key, 0, f"all {len(frames)} frames")
            return
    for start, stop in _repeats(frames, sizes):
        motion = np.nan_to_num(np.ptp(state[start:stop], axis=0)).max(initial=0)
        if stop - start == len(frames) or motion > _LEAST_MOTION:
            yield Sighting("frozen_camera", key, start, f"{stop - start} frames alike")
            return


def evenly(length: int, count: int) -> list[int]:
    """Up to `count` places in range(length), with the first and the last."""
    return np.linspace(0, length - 1, min(length, count)).round().astype(int).tolist()


def _odd_sizes(sizes: np.ndarray) -> tuple[int, int]:
    """A black frame compresses best, or at least unlike its neighbour. This finds even a single one."""
    first = int(np.abs(np.diff(sizes, append=sizes[-1])).argmax())
    return int(sizes.argmin()), first + int(
        np.abs(sizes[first : first + 2] - np.median(sizes)).argmax()
    )


def _odd_one(frames: Sequence[np.ndarray]) -> list[int]:
    """The first frame that begins or ends unlike the first of all. A format has fixed marks there."""
    ends = (frame[:2].tobytes() + frame[-2:].tobytes() for frame in frames)
    first = next(ends)
    return next(([step] for step, marks in enumerate(ends, 1) if marks != first), [])


def _is_cut_short(frame: np.ndarray) -> bool:
    return frame[:2].tobytes() == _JPEG_START and _JPEG_END not in frame.tobytes()


def _shrunk(frame: np.ndarray) -> np.ndarray:
    return cv2.resize(frame, _THUMBNAIL, interpolation=cv2.INTER_AREA)


def _repeats(frames: Sequence[np.ndarray], sizes: np.ndarray) -> Iterator[tuple[int, int]]:
    """Long runs of frames with the same bytes."""
    same = np.zeros(len(frames), bool)
    for step in np.flatnonzero(sizes[1:] == sizes[:-1]).tolist():
        same[step + 1] = np.array_equal(frames[step], frames[step + 1])
    starts = np.flatnonzero(~same)
    lengths = np.diff(starts, append=len(frames))
    least = np.clip(len(frames) // 3, _LEAST_EPISODE_FRAMES, _LEAST_FROZEN_FRAMES)
    if len(starts) > _LEAST_EPISODE_FRAMES:  # A camera slower than the steps repeats every frame.
        least = max(least, 3 * np.median(lengths))
    elif len(starts) == 1:
        least = _LEAST_FROZEN_FRAMES
    for at in np.flatnonzero(lengths >= least).tolist():
        yield int(starts[at]), int(starts[at] + lengths[at])
