"""Faults as recorders and converters make them, planted in an episode that has been read.

Each takes the episode, its dataset and a generator. It returns None if its draw would change nothing
that matters, such as a state that sticks while it is at rest anyway, and is then drawn again.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from trackway.data.images.frames import decode
from trackway.data.storage.schema import TIMESTAMP
from trackway.inspection.overview import Overview
from trackway.inspection.reading import Episode, language_key

Random = np.random.Generator
Choice = TypeVar("Choice")
_MATTERS = 0.1  # of a column's range in the dataset


class Dataset:
    def __init__(
        self, overview: Overview, episodes: Sequence[Episode], ignored: Sequence[str]
    ) -> None:
        """The `ignored` fields are faulty in every episode, and count neither way."""
        self.ignored = ignored
        self.overview, self.episodes, schema = overview, episodes, overview.schema
        self.states = [f"observation/{name}" for name in schema.state_fields]
        self.has_actions = "action" in schema.steps
        self.length = float(np.median([episode.length for episode in episodes]))
        self.ranges, self.limits = {}, {}
        for key in (*self.states, *["action"] * self.has_actions):
            values = np.vstack([episode.real(key) for episode in episodes], dtype=float)
            self.ranges[key] = np.subtract(*np.quantile(values, [0.99, 0.01], axis=0))
            self.limits[key] = values.min(axis=0), values.max(axis=0)
        self.cameras = [key for key in episodes[0].frames if key not in ignored]

    def moves(self, key: str, values: np.ndarray) -> np.ndarray:
        """Whether each column of a stretch of a field changes by enough to matter."""
        return (np.ptp(values, axis=0) > _MATTERS * self.ranges[key]) & (self.ranges[key] > 0)


class Planted(NamedTuple):
    episode: Episode
    steps: range | None = None  # where a finding must point


def non_finite(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """A sensor drops out for a few steps, or a division overflows."""
    key = _pick(rng, list(data.ranges))
    values, step = episode.numbers[key].astype(float), rng.integers(episode.length - 1)
    column = rng.integers(values.shape[1])
    values[step : step + rng.integers(1, 6), column] = _pick(rng, [np.nan, np.inf])
    return Planted(_with(episode, key, values), _near(step, 0))


def outlier(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """A driver's error code in one reading, or a whole field in degrees or millimetres."""
    key = _pick(rng, list(data.ranges))
    values = episode.numbers[key].astype(float)
    if rng.random() < 0.5:
        place = rng.integers(episode.length - 1), rng.integers(values.shape[1])
        values[place] = _pick(rng, [9999, -9999, 65535, 1e9])
    else:
        values *= _pick(rng, [180 / np.pi, 1000])
    return Planted(_with(episode, key, values))


def jump(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """A lost boundary. The next episode is any other, as some datasets run on from one to the next."""
    other = _pick(rng, data.episodes)
    if other.id in (episode.id, episode.id + 1) or other.length < data.length / 10:
        return None
    first = _rows(episode, np.arange(episode.length - episode.has_filler))
    numbers = {
        key: np.vstack([values, other.numbers[key]]) for key, values in first.numbers.items()
    }
    frames = {key: [*values, *other.frames[key]] for key, values in first.frames.items()}
    length = first.length + other.length
    joined = dataclasses.replace(
        other, id=episode.id, length=length, numbers=numbers, frames=frames
    )
    return Planted(_renumbered(joined), _near(first.length, 0))


def timestamp_gap(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """Rows are dropped, a stamp is repeated, or the clock is set back."""
    step, count = int(rng.integers(1, episode.length - 4)), _pick(rng, [1, 1, 2, 5, 20])
    times = episode.numbers[TIMESTAMP].copy()
    if (way := rng.integers(4)) < 2:
        if step + count > episode.length - 3:
            return None
        rows = np.delete(np.arange(episode.length), slice(step, step + count))
        return Planted(_rows(episode, rows), _near(step, 0))
    if way == 2:
        times[step : step + count] = times[step - 1]
    else:
        times[step:] -= (count + 1) * (times[1] - times[0])
    return Planted(_with(episode, TIMESTAMP, times), _near(step, 1))


def action_equals_state(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """All or half of the commands are logged from the sensors, at times by a second, noisy read."""
    key, actions = _pick(rng, data.states), episode.numbers["action"].astype(np.float32)
    state = episode.numbers[key]
    width = max(1, min(actions.shape[1], state.shape[1]) // rng.integers(1, 3))
    if not data.moves(key, state)[:width].any():
        return None
    noise = rng.normal(size=state.shape) * data.ranges[key] * _pick(rng, [0, 1e-4, 1e-3])
    actions[:, :width] = (state + noise)[:, :width]
    return Planted(_with(episode, "action", actions))


def stuck(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """A field, or up to half of it, repeats its last value for a while or until the end."""
    key = _pick(rng, list(data.ranges))
    values, steps = episode.numbers[key].copy(), _stretch(episode, rng, least=5)
    width = values.shape[1]
    count = width if rng.random() < 0.6 else rng.integers(1, max(1, width // 2) + 1)
    columns = np.arange(count) + rng.integers(width - count + 1)
    held, stretch = values[steps.start], episode.real(key)[steps]
    # A command that stays at zero or at its limit, or a joint at its stop, is no fault in itself.
    is_free = (held != 0) & (held > data.limits[key][0]) & (held < data.limits[key][1])
    if not (data.moves(key, stretch) & is_free)[columns].any():
        return None
    values[steps, columns] = held[columns]
    return Planted(_with(episode, key, values), _near(steps.start, 2))


def lag(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """The commands are logged early or late: by 2 to 6 steps, or less in a very short episode."""
    shift = min(int(rng.integers(2, 7)), episode.length // 5)
    rows = np.arange(episode.length - episode.has_filler - shift)
    early, late = (rows, rows + shift) if rng.random() < 0.5 else (rows + shift, rows)
    moved = _with(_rows(episode, early), "action", episode.numbers["action"][late])
    return Planted(_renumbered(moved))


def idle_start(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """The recorder starts early."""
    count = _idle_steps(episode, rng)
    rows = np.arange(-count, episode.length).clip(0)
    return Planted(_waiting(episode, data, rng, rows, slice(count)), _near(count, 2 + count // 2))


def idle_end(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """The recorder stops late."""
    count, last = _idle_steps(episode, rng), episode.length - episode.has_filler - 1
    rows = np.arange(last + 1 + count).clip(max=last)
    return Planted(
        _waiting(episode, data, rng, rows, slice(last, None)), _near(last, 2 + count // 2)
    )


def black_camera(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """A covered lens, with the sensor's noise, for one frame or for a stretch."""
    key, steps = _pick(rng, data.cameras), _stretch(episode, rng, least=1)
    frames = list(episode.frames[key])
    dark = rng.integers(0, 8, _image(frames[0]).shape, np.uint8)
    count = _pick(rng, [1, steps.stop - steps.start])
    frames[steps.start : steps.start + count] = [cv2.imencode(".jpg", dark)[1]] * count
    return Planted(dataclasses.replace(episode, frames=episode.frames | {key: frames}))


def frozen_camera(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """The driver hands out its last frame again, for a while or throughout."""
    key = _pick(rng, data.cameras)
    steps = _stretch(episode, rng, least=10) if rng.random() < 0.75 else slice(0, episode.length)
    if not any(data.moves(name, episode.numbers[name][steps]).any() for name in data.states):
        return None
    frames = list(episode.frames[key])
    frames[steps] = [frames[steps.start]] * (steps.stop - steps.start)
    frozen = dataclasses.replace(episode, frames=episode.frames | {key: frames})
    return Planted(frozen, _near(steps.start, 2))


def bad_frame(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """One frame is cut short, or its first block was never written."""
    key, step = _pick(rng, data.cameras), int(rng.integers(episode.length))
    frames = list(episode.frames[key])
    whole = frames[step]
    cut, zeroed = whole[: rng.integers(len(whole))], whole * (np.arange(len(whole)) >= 512)
    frames[step] = _pick(rng, [cut, zeroed])
    return Planted(
        dataclasses.replace(episode, frames=episode.frames | {key: frames}), _near(step, 0)
    )


def blank_instruction(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    texts = {
        language_key(data.overview.schema) or "": [_pick(rng, ["", " ", "\n"])] * episode.length
    }
    return Planted(dataclasses.replace(episode, texts=episode.texts | texts))


def duplicate(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """An earlier file is copied under another name."""
    other = _pick(rng, data.episodes)
    copy = dataclasses.replace(other, id=episode.id, texts=episode.texts)
    return Planted(copy) if other.id < episode.id else None


def flags(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """`is_first` is lost, or set again inside the episode."""
    marks = episode.numbers["is_first"].copy()
    marks[_pick(rng, [0, int(rng.integers(1, episode.length))])] ^= True
    return Planted(_with(episode, "is_first", marks))


def short(episode: Episode, data: Dataset, rng: Random) -> Planted | None:
    """It is aborted at once."""
    return Planted(_rows(episode, np.arange(max(1, int(rng.uniform(0, 0.08) * data.length)))))


Fault = Callable[[Episode, Dataset, Random], Planted | None]
FAULTS: dict[str, Fault] = {
    fault.__name__: fault
    for fault in (
        *(jump, timestamp_gap, action_equals_state, stuck, lag, idle_start, idle_end),
        *(non_finite, outlier, short, duplicate, flags, blank_instruction),
        *(black_camera, frozen_camera, bad_frame),
    )
}


def _pick(rng: Random, choices: Sequence[Choice]) -> Choice:
    return choices[int(rng.integers(len(choices)))]


def _near(step: int | np.integer, slack: int) -> range:
    return range(step - slack, step + slack + 1)


def _image(encoded: np.ndarray) -> np.ndarray:
    image = decode(encoded)
    assert image is not None
    return image


def _stretch(episode: Episode, rng: Random, least: int) -> slice:
    """A tenth to a third of the episode, and one time in four all the rest of it."""
    length = episode.length - episode.has_filler
    count = min(max(least, int(rng.uniform(0.1, 0.33) * length)), length // 2)
    start = int(rng.integers(length // 10 + 1, length - count + 1))
    return slice(start, start + count if rng.random() < 0.75 else episode.length)


def _idle_steps(episode: Episode, rng: Random) -> int:
    return max(12, int(rng.uniform(0.15, 0.5) * episode.length))


def _waiting(
    episode: Episode, data: Dataset, rng: Random, rows: np.ndarray, idle: slice
) -> Episode:
    """With the sensors' noise in the idle rows, or with none, as in a simulator."""
    episode, level = _renumbered(_rows(episode, rows)), _pick(rng, [0, 1e-4, 1e-3])
    for key in data.states:
        values = episode.numbers[key].astype(float)
        values[idle] += level * data.ranges[key] * rng.normal(size=values[idle].shape)
        episode = _with(episode, key, values)
    return episode


def _with(episode: Episode, key: str, values: np.ndarray) -> Episode:
    return dataclasses.replace(episode, numbers=episode.numbers | {key: values})


def _rows(episode: Episode, rows: np.ndarray) -> Episode:
    """Metadata and texts stay as they are."""
    numbers = {k: v[rows] if len(v) == episode.length else v for k, v in episode.numbers.items()}
    return dataclasses.replace(
        episode,
        length=len(rows),
        has_filler=episode.has_filler and rows[-1] == episode.length - 1,
        numbers=numbers,
        frames={key: [frames[row] for row in rows] for key, frames in episode.frames.items()},
    )


def _renumbered(episode: Episode) -> Episode:
    """With flags and times that give nothing away."""
    steps = np.arange(episode.length)[:, None]
    episode = _with(_with(episode, "is_first", steps == 0), "is_last", steps == episode.length - 1)
    if TIMESTAMP in episode.numbers:
        episode = _with(episode, TIMESTAMP, steps / 10)
    return episode
