"""Measures how long the state takes to follow its command, and finds episodes where that differs.

The lag is 1 where the next step shows a command in full: as the position that it named, or as the
change that it asked for. It is 0 where the same step does.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trackway.inspection.findings import Sighting, in_steps
from trackway.inspection.links import (
    Filter,
    Link,
    Pair,
    filters_for,
    find_links,
    longest_lag,
    usual_size,
)
from trackway.inspection.signals import Signals

_MOST_LINKS, _LEAST_STEPS, _LEAST_MOTION = 8, 6, 0.03
_LEAST_SHIFT, _SHIFT_SHARE, _SHIFT_DEVIATIONS = 0.7, 0.35, 6
_SURE_CORRELATION, _MOST_WILD = 0.9, 0.15


class Fit(NamedTuple):
    """How well one episode's changes of state match its commands, at each lag."""

    lags: np.ndarray
    correlations: np.ndarray
    compared: float  # how many values, without those that overlap or hardly move

    def peak(self, expected: float) -> tuple[float, float]:
        """The best lag and its correlation. Of peaks as high as each other, the nearest."""
        heights, top = self.correlations, self.correlations.max()
        hills = np.cumsum(heights < top - 0.2)  # Each valley starts a new number.
        nearest = np.where(heights > top - 0.02, np.abs(self.lags - expected), np.inf).argmin()
        on_hill = np.where(hills == hills[nearest], heights, -1)
        # Where any lag fits exactly, as with a steady decay, there is no reason to move.
        at = np.where(on_hill > on_hill.max() - 1e-9, np.abs(self.lags - expected), np.inf).argmin()
        between = 0
        if 0 < at < len(heights) - 1:
            left, middle, right = heights[at - 1 : at + 2]
            curvature = 2 * middle - left - right
            between = (right - left) / (2 * curvature) if curvature > 1e-8 else 0
        return float(self.lags[at] + between), float(heights[at])

    def rules_out(self, lag: float, best: float) -> bool:
        """Whether `lag` leaves clearly more unexplained than a correlation of `best` does."""
        there = max(0, self.correlations[np.abs(self.lags - lag).argmin()])
        ratio = (1 - there**2 + 1e-4) / (1 - best**2 + 1e-4)
        # Among many lags, one fits well by chance.
        return bool(ratio > 1.2 and self.compared * np.log(ratio) > 2 + 3 * np.log(len(self.lags)))


@dataclasses.dataclass(frozen=True)
class Lag:
    """How long a dataset's state usually takes to follow its commands."""

    links: Sequence[Link]
    through: Filter
    fps: float | None
    sizes: np.ndarray  # [2, links], of the changes of the commands and of the state
    variance: float = 0  # of those commands, in the median episode
    steps: float = 1
    tolerance: float = 0  # how far an episode's lag may be from that
    correlation: float = 0
    is_ahead: bool = False  # whether the state moves before its command

    @classmethod
    def of(
        cls, sample: Sequence[Pair], links: Sequence[Link], through: Filter, fps: float | None
    ) -> "Lag | None":
        """None unless the state follows some command, by much the same lag in most episodes."""
        if not links:
            return None
        links = [link for link in links if link.correlation > links[0].correlation - 0.15]
        # A gripper is often slower than its arm, and would pull at the lag whenever it moved.
        rough = sorted(link.lag for link in links[:_MOST_LINKS])[min(len(links), _MOST_LINKS) // 2]
        links = [link for link in links if abs(link.lag - rough) <= max(1, abs(rough) / 2)]
        lag = cls(links[:_MOST_LINKS], through, fps, np.ones((2, 1)))
        sample = [pair for pair in sample if len(pair[0]) >= through.lost_rows + _LEAST_STEPS]
        if not sample:
            return None
        parts = [lag._changes(*pair) for pair in sample]
        sizes = np.array([usual_size(side) for side in zip(*parts, strict=True)])
        variances = [(commands / sizes[0]).clip(-2, 2).var(axis=0).sum() for commands, _ in parts]
        lag = dataclasses.replace(lag, sizes=sizes, variance=float(np.median(variances)))
        if not (fits := [fit for pair in sample if (fit := lag._fit(*pair))]):
            return None
        peaks, correlations = np.array([fit.peak(rough) for fit in fits]).T
        steps = _low_median(peaks)
        deviation = _low_median(np.abs(peaks - steps))
        if deviation > max(1, through.stride, abs(steps) / 2, fits[0].lags[-1] / 20):
            return None
        if abs(steps) > 0.9 * np.median([fit.lags[-1] for fit in fits]):  # where the search ended
            return None
        # A soft joint lags by more or less with the motion, by more than a few episodes may show.
        softness = min(_SHIFT_SHARE * abs(steps), 30 * deviation if len(fits) > 3 else np.inf)
        tolerance = max(_LEAST_SHIFT, _SHIFT_DEVIATIONS * deviation, softness)
        # An episode that is out of step fits as well as the rest. Many poor fits are chance.
        agrees = np.abs(peaks - steps) <= tolerance
        correlation = float(np.median(correlations[agrees]))
        if np.mean(~agrees & (correlations < min(_SURE_CORRELATION, correlation))) > _MOST_WILD:
            return None
        earliest = _earliest(links)
        is_ahead = [
            peak < earliest and best > _SURE_CORRELATION and fit.rules_out(1, best)
            for fit, peak, best in zip(fits, peaks, correlations, strict=True)
        ]
        if steps < earliest and np.mean(is_ahead) < 0.5:  # as when a policy reacts to the state
            return None
        return dataclasses.replace(
            lag,
            steps=steps,
            tolerance=tolerance,
            correlation=correlation,
            is_ahead=bool(steps < earliest),
        )

    @property
    def is_settled(self) -> bool:
        """Whether it is not worth looking through another filter."""
        is_plain = self.through.stride == 1 and abs(self.steps) < 5
        return self.correlation > (_SURE_CORRELATION if is_plain else 0.999)

    def is_better_than(self, other: "Lag") -> bool:
        if self.is_ahead != other.is_ahead:  # A velocity, too, swings ahead of a position command.
            return self.correlation > other.correlation + (0.02 if self.is_ahead else -0.02)
        is_clearer = 1 - self.correlation < (1 - other.correlation) / 2
        return self.tolerance < other.tolerance * (1.2 if is_clearer else 0.5)

    def look(self, state: np.ndarray, actions: np.ndarray) -> Iterator[Sighting]:
        steps, differs = self.steps, False
        if fit := self._fit(state[: len(actions)], actions):
            peak, best = fit.peak(self.steps)
            is_clear = best > 0.75 * self.correlation and fit.rules_out(self.steps, best)
            if differs := bool(is_clear and abs(peak - self.steps) > self.tolerance):
                steps = peak
        is_ahead = steps < _earliest(self.links)
        if is_ahead or (differs and not self.is_ahead):
            note = "the state leads: " * is_ahead + f"its lag is {in_steps(steps, self.fps)}"
            usually = f", and usually {in_steps(self.steps, None)}" * differs
            yield Sighting("lag", None, None, note + usually)

    def as_json(self, observed: Signals, acted: Signals) -> dict[str, Any]:
        steps = round(self.steps, 1) + 0.0
        return {
            "steps": steps,
            "seconds": steps / self.fps if self.fps else None,
            "pairs": [
                {
                    "action": acted.names[link.action],
                    "state": observed.names[link.state],
                    "command": "rate" if link.is_rate else "position",
                }
                for link in sorted(self.links)
            ],
        }

    def _changes(self, state: np.ndarray, actions: np.ndarray) -> Pair:
        of_actions, of_state, is_rate, *_ = map(np.array, zip(*self.links, strict=True))
        commands = self.through.changes(actions[:, of_actions], is_rate)
        return commands, self.through.changes(state[:, of_state])

    def _fit(self, state: np.ndarray, actions: np.ndarray) -> Fit | None:
        """Pearson's correlation over the steps that overlap at each lag, with the links pooled."""
        if (length := len(actions) - self.through.lost_rows) < _LEAST_STEPS:
            return None
        both = np.stack([part.T for part in self._changes(state, actions)])  # [2, links, T]
        both = (both / self.sizes[..., None]).clip(-2, 2)
        both -= both.mean(axis=-1, keepdims=True)
        squares = np.square(both)
        if squares[0].sum() <= _LEAST_MOTION * self.variance * length:
            return None
        reach = longest_lag(length, self.fps)
        lags, size = np.arange(-reach, reach + 1), 1 << (length + reach).bit_length()
        spectra = np.fft.rfft(both, size)
        products = np.fft.irfft((spectra[0].conj() * spectra[1]).sum(axis=0), size)[lags]
        counts = length - np.abs(lags)
        sums = _overlap_sums(both, reach)
        variances = _overlap_sums(squares.sum(axis=1, keepdims=True), reach)[:, 0]
        variances -= np.square(sums).sum(axis=1) / counts
        covariances = products - (sums[0] * sums[1]).sum(axis=0) / counts
        correlations = covariances / np.sqrt(np.maximum(variances, 1e-9).prod(axis=0))
        count = min(squares[0].size, 2 * squares[0].sum() ** 2 / np.square(squares[0]).sum())
        return Fit(lags, correlations.clip(-1, 1), count / self.through.stride)


def measure_lag(sample: Sequence[Pair], fps: float | None) -> tuple[Lag | None, list[Link]]:
    """Through the filter that pins it down best. Also gives the links of all the commands."""
    length = float(np.median([len(state) for state, _ in sample] or [0]))
    best: Lag | None = None
    clearest: list[Link] = []
    for through in filters_for(length) if sample else ():
        links = find_links(sample, through, longest_lag(length, fps))
        if through.order == 1 and _clarity(links) > _clarity(clearest) + 0.1:
            clearest = links
        lag = Lag.of(sample, links, through, fps)
        if lag and (not best or lag.is_better_than(best)):
            best = lag
        if best and best.is_settled:
            break
    return best, clearest


def _clarity(links: Sequence[Link]) -> float:
    return float(np.mean([link.correlation for link in links[:3]] or [0]))


def _earliest(links: Sequence[Link]) -> float:
    """A delta that is the last change comes too late. A position may be reached within a step."""
    return 0.25 if links[0].is_rate else -0.5


def _overlap_sums(both: np.ndarray, reach: int) -> np.ndarray:
    """[2, C, lags]. A positive lag leaves out the last commands, and the first changes of state."""
    heads, tails = both[..., :reach].cumsum(axis=-1), both[..., : -reach - 1 : -1].cumsum(axis=-1)
    left_out = np.concatenate([heads[..., ::-1], np.zeros_like(both[..., :1]), tails], axis=-1)
    left_out[1] = left_out[1, :, ::-1].copy()
    return both.sum(axis=-1, keepdims=True) - left_out


def _low_median(values: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, method="lower"))
