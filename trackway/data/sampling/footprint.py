"""What samples read of a dataset: which fields, how many steps around their own, how many bytes."""

import functools
import math
from typing import NamedTuple

import numpy as np

from trackway.data.config import DataConfig
from trackway.data.fields.structure import Layout
from trackway.data.sampling import samples
from trackway.data.sampling.goals import with_goals, with_value_goals
from trackway.data.sampling.sample_index import SampleIndex
from trackway.data.storage.ranges import counting
from trackway.data.storage.shards import Windows

_BYTES_READ_FOR_GOALS = 64 << 10  # ahead of each run, which spares a request for each sample
_GOALS_AHEAD = "future", "onward", "final"  # the samplers that stay ahead, in the same episode


class _Reach(NamedTuple):
    before: int
    after: int


def numeric_keys(config: DataConfig, layout: Layout) -> list[str]:
    return sorted({key for part in samples.features(config) for key in part.columns(layout)})


class Footprint:
    """Reading ahead relies on it only for speed: whatever it leaves out is fetched when asked for."""

    def __init__(self, config: DataConfig, layout: Layout, index: SampleIndex) -> None:
        self._config, self._layout, self.index = config, layout, index
        self._cameras = [camera.key for camera in layout.cameras.values()]
        self._state = sorted({spec.key for spec in layout.state.values()})

    @functools.cached_property
    def _reaches(self) -> dict[str, _Reach]:
        config, goal, source = self._config, self._config.goal, self.index.source
        stride = self.index.stride
        following = stride.offset(config.n_step) if config.transitions else 0
        before = -stride.offset(1 - config.n_obs)
        after = max(following, stride.offset(max((config.n_action, *config.scales))))
        reaches = dict.fromkeys(numeric_keys(config, self._layout), _Reach(before, after))
        if goal and goal.source in _GOALS_AHEAD:
            horizon = int(self._goal_horizon)
            if horizon * sum(map(source.bytes_per_step, self._state)) <= _BYTES_READ_FOR_GOALS:
                reaches |= dict.fromkeys(self._state, _Reach(before, max(after, horizon)))
        if config.has_instructions and self._layout.language:
            reaches[self._layout.language] = _Reach(0, 0)
        return reaches | dict.fromkeys(self._cameras, _Reach(before, following))

    @property
    def _goal_horizon(self) -> float:
        """The furthest that a goal lies ahead. Another sampler's may lie anywhere."""
        goal = self._config.goal
        if not goal or goal.source not in _GOALS_AHEAD:
            return math.inf
        if goal.source == "final" or not goal.horizon:
            return int(self.index.source.lengths.max())
        return self.index.stride.offset(goal.horizon)

    @functools.cached_property
    def _step_bytes(self) -> dict[str, float]:
        return {key: self.index.source.bytes_per_step(key) for key in self._reaches}

    @functools.cached_property
    def _steps(self) -> int:
        return int(self.index.source.lengths.sum())

    @property
    def step_bytes(self) -> float:
        return sum(self._step_bytes.values())

    @property
    def total_bytes(self) -> float:
        return self.step_bytes * self._steps

    @property
    def goal_bytes(self) -> float:
        """Of the frames of one sample's goal."""
        goal = self._config.goal
        has_frames = goal and goal.is_relabelled and goal.images
        return sum(self._step_bytes[key] for key in self._cameras) if has_frames else 0.0

    @property
    def goal_requests(self) -> int:
        """For one sample's goal, at most."""
        goal = self._config.goal
        if not goal or not goal.is_relabelled:
            return 0
        reaches = [self._reaches[key] for key in self._state if key in self._reaches]
        far = sum(reach.after < self._goal_horizon for reach in reaches)
        return len(self._cameras) * goal.images + far + len(reaches) * bool(self._config.value_goal)

    def split(self) -> tuple["Footprint", "Footprint"]:
        """The cameras' part of it, and the rest."""
        frames, columns = (Footprint(self._config, self._layout, self.index) for _ in range(2))
        frames._reaches = {k: reach for k, reach in self._reaches.items() if k in self._cameras}
        columns._reaches = {
            k: reach for k, reach in self._reaches.items() if k not in self._cameras
        }
        return frames, columns

    def of_episodes(self, episodes: np.ndarray) -> Windows:
        return dict.fromkeys(self._reaches, (episodes, 0 * episodes, self.index.last[episodes]))

    def run_bytes(self, length: int) -> float:
        episode = self._steps / len(self.index.last)
        return sum(
            size * (length + min(sum(self._reaches[key]), episode))
            for key, size in self._step_bytes.items()
        )

    def of_runs(self, firsts: np.ndarray, length: int) -> Windows:
        """For `length` samples from each of `firsts`, wrapping around at the dataset's end."""
        episodes, begins, ends = self.pieces(firsts, length)
        last = self.index.last[episodes]
        return {
            key: (episodes, np.maximum(begins - before, 0), np.minimum(ends + after, last))
            for key, (before, after) in self._reaches.items()
        }

    def pieces(self, firsts: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
        """The episodes that those runs pass through, and their first and last step in each."""
        index = self.index
        stops = firsts + min(length, index.size)
        wrapped = stops[stops > index.size] - index.size
        firsts, stops = (
            np.append(firsts, 0 * wrapped),
            np.append(stops.clip(0, index.size), wrapped),
        )
        lows, highs = index.locate(firsts)[0], index.locate(stops - 1)[0]
        counts = highs - lows + 1
        episodes = counting(lows, counts)
        starts = index.starts[episodes]
        begins = np.maximum(firsts.repeat(counts) - starts, 0)
        ends = np.minimum(stops.repeat(counts), index.ends[episodes]) - starts - 1
        return tuple(column[ends >= begins] for column in (episodes, begins, ends))

    def of_goals(self, numbers: np.ndarray, keys: np.ndarray) -> Windows:
        """For the goals of these samples, which are drawn with these keys."""
        index, goal = self.index, self._config.goal
        if not goal or not goal.is_relabelled:
            return {}
        rows = index.rows(*index.locate(numbers), index.uniform(keys, 0))._replace(keys=keys)
        goals = with_goals(goal, rows, np).goal
        fields = self._state + (self._cameras if goal.images else [])
        windows = dict.fromkeys(fields, (goals.episode, goals.step, goals.step))
        if value_goal := self._config.value_goal:
            others = with_value_goals(value_goal, rows, np).goal
            steps = np.append(goals.step, others.step)
            both = np.append(goals.episode, others.episode), steps, steps
            windows |= dict.fromkeys(self._state, both)
        return windows
