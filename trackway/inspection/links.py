"""Learns which state column follows which action column, as a position or at a commanded rate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trackway.inspection.signals import quantile

Pair = tuple[np.ndarray, np.ndarray]  # an episode's state and its actions, with as many rows

_STRIDES, _ROWS, _MOST_ACTIONS = (4, 16, 64, 256), 2000, 64
_LEAST_CORRELATION, _LEAST_SIGNIFICANCE = 0.5, 6
_LONGEST_SECONDS, _LONGEST_STEPS = 2, 500


class Link(NamedTuple):
    action: int
    state: int
    is_rate: bool  # whether the command is a velocity or a delta, and not a position
    lag: int  # roughly, in steps
    correlation: float


def longest_lag(length: float, fps: float | None) -> int:
    """In steps: the furthest that an episode of this length is searched."""
    return int(max(3, min(length / 4, max(8, _LONGEST_SECONDS * fps) if fps else _LONGEST_STEPS)))


class Filter(NamedTuple):
    """What is compared in place of the values, whose slow drift would fit at any lag."""

    stride: int  # Changes across several steps stand out from a sensor's noise.
    order: int = 1  # Changes of changes show the answer to a noisy or a jerky command.

    @property
    def lost_rows(self) -> int:
        return self.stride * self.order

    def changes(self, values: np.ndarray, is_rate: np.ndarray | bool = False) -> np.ndarray:
        """A rate is summed first, and so becomes a position."""
        if np.any(is_rate):
            values = np.where(is_rate, np.nan_to_num(values).cumsum(axis=0), values)
        for _ in range(self.order):
            values = values[self.stride :] - values[: -self.stride]
        values[np.isnan(values)] = 0
        return values


def filters_for(length: float) -> list[Filter]:
    """The plainest first."""
    strides = [Filter(stride) for stride in _STRIDES if 20 * stride <= length]
    return [Filter(1), Filter(1, 2), *strides]


def find_links(sample: Sequence[Pair], through: Filter, reach: int) -> list[Link]:
    """At most one for each action column, and the clearest first."""
    sample = [
        (state, actions[:, :_MOST_ACTIONS])
        for state, actions in sample
        if len(state) > through.lost_rows
    ]
    width = sample[0][1].shape[1]
    is_rate = np.arange(2 * width) >= width
    moves = _joined([through.changes(state) for state, _ in sample])
    commands = _joined([through.changes(np.tile(actions, 2), is_rate) for _, actions in sample])
    episodes = np.repeat(
        np.arange(len(sample)), [len(state) - through.lost_rows for state, _ in sample]
    )
    rows = np.sort(np.random.default_rng(0).permutation(len(moves))[:_ROWS])
    sizes = np.unique(np.geomspace(1, reach, 1 + int(3 * np.log(reach))).round().astype(int))
    lags = np.concatenate([-sizes[::-1], [0], sizes])
    correlations = np.zeros((len(lags), 2 * width, moves.shape[1]), np.float32)
    for at, lag in enumerate(lags):
        inside = rows[(rows + lag >= 0) & (rows + lag < len(moves))]
        inside = inside[episodes[inside] == episodes[inside + lag]]
        correlations[at] = _unit(commands[inside]).T @ _unit(moves[inside + lag])
    # A steady swing fits at many lags, and as a position or a rate. The plainest reading wins.
    cost = 0.01 * np.log2(1 + np.abs(lags - 1))[:, None, None] + 0.005 * is_rate[:, None]
    scores, links = correlations - cost, []
    for action in range(width):
        choices = scores[:, action::width]
        at, kind, state = map(int, np.unravel_index(choices.argmax(), choices.shape))
        command = action + kind * width
        curve = correlations[:, command, state]
        while (near := curve[max(0, at - 1) : at + 2]).max() > curve[at] + 1e-6:  # to the very top
            at = max(0, at - 1) + int(near.argmax())
        correlation = float(curve[at])
        # Smooth signals agree by chance, unless they do so through many turns.
        turns = min(_turns(commands[:, command]), _turns(moves[:, state]), len(rows))
        is_significant = turns * correlation**2 > _LEAST_SIGNIFICANCE**2 * (1 - correlation**2)
        if correlation > _LEAST_CORRELATION and is_significant:
            links.append(Link(action, state, bool(kind), int(lags[at]), correlation))
    return sorted(links, key=lambda link: -link.correlation)


def usual_size(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Of each column in these episodes. Twice this cuts off resets and wraps, and hardly any motion."""
    large = [quantile(np.sort(np.abs(part), axis=0), 0.98, "lower") for part in parts]
    size = quantile(np.sort(large, axis=0), 0.75, "lower")
    largest = np.max([np.abs(part).max(axis=0) for part in parts], axis=0)
    return np.where(size > 0, size, np.maximum(largest, 1e-30))


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    size = usual_size(parts)
    parts = [(part / size).clip(-2, 2) for part in parts]
    return np.vstack([part - part.mean(axis=0) for part in parts], dtype=np.float32)


def _unit(values: np.ndarray) -> np.ndarray:
    """A column of rounding errors, such as the changes of a steady ramp, stays small."""
    return values / np.maximum(np.linalg.norm(values, axis=0), 1e-3 * np.sqrt(1 + len(values)))


def _turns(values: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(values > 0)))
