"""Finds the steps at either end of an episode in which nothing happens."""

import math
from collections.abc import Iterator

import numpy as np

from trackway.inspection.findings import Sighting
from trackway.inspection.reading import Episode
from trackway.inspection.signals import Usual

_LEAST_IDLE_STEPS, _IDLE_SHARE, _SURELY_IDLE_STEPS, _SURELY_IDLE_SECONDS = 10, 0.1, 50, 1
_REST_TOLERANCES = 0.002, 0.25  # of a column's range, whatever its noise
_WANDER = 0.03  # of a column's range
_UNDER_WAY = 10  # tolerances
_SURELY_UNDER_WAY = 0.1, 0.3  # of a column's range


def idle_start(
    usual: Usual,
    moving: np.ndarray,
    actions: np.ndarray,
    switches: np.ndarray | None = None,
    fps: float | None = None,
) -> Iterator[Sighting]:
    """`moving` is the state, or else the actions. A change in any column of `switches` ends a rest."""
    idle = _idle_steps(usual, moving, switches, fps)
    if actions.shape[1] > 1:  # A lone zero may be one of a few discrete choices.
        zeros = _leading(~actions.any(axis=1))
        idle = max(idle, zeros * _is_long(zeros, 0, len(moving), fps))
    if idle:
        yield Sighting("idle_start", None, idle - 1, f"{idle} of its {len(moving)} steps")


def idle_end(
    usual: Usual, moving: np.ndarray, switches: np.ndarray, fps: float | None
) -> Iterator[Sighting]:
    """Zero actions are not enough here, as the state may still show what the earlier ones did."""
    if 0 < (idle := _idle_steps(usual, moving[::-1], switches[::-1], fps)) < len(moving):
        yield Sighting("idle_end", None, len(moving) - idle, f"{idle} of its {len(moving)} steps")


def is_rewarded_hold(episode: Episode, step: int, usual_reward: float = 0) -> bool:
    """Whether staying put from row `step` on pays, as it does for a balanced pendulum."""
    rewards = _rewards(episode)
    if not 0 < step < len(rewards):
        return False
    return bool(np.quantile(rewards[step:], 0.25) > min(0, usual_reward, rewards[:step].mean()))


def ending_matters(episode: Episode, step: int) -> bool:
    """Whether a cut after row `step` would lose a reward, or a terminal that ends the rewards."""
    rewards, terminals = _rewards(episode), episode.numbers.get("is_terminal", np.zeros(1))
    if not rewards.any():
        return False
    is_best_lost = rewards[step + 1 :].max(initial=-np.inf) > rewards[: step + 1].max()
    return bool(is_best_lost or terminals[-1].any()) or is_rewarded_hold(episode, step)


def mean_reward(episode: Episode) -> float:
    return float(_rewards(episode).sum()) / episode.length


def _rewards(episode: Episode) -> np.ndarray:
    if "reward" not in episode.numbers:
        return np.zeros(0)
    # Another tool may pay at the step that holds a filler action.
    rewards = np.nan_to_num(episode.numbers["reward"], posinf=0, neginf=0).sum(1, np.float64)
    return rewards if rewards[-1] else rewards[: episode.length - episode.has_filler]


def _idle_steps(
    usual: Usual, moving: np.ndarray, switches: np.ndarray | None, fps: float | None
) -> int:
    """At the start, or 0 if they are too few."""
    counts = usual.shows_motion
    if len(moving) < _LEAST_IDLE_STEPS or not counts.any():
        return 0
    origin, span = moving[:3, counts].mean(axis=0), usual.span[counts]

    def path(length: int | None) -> np.ndarray:
        return np.nan_to_num((moving[:length, counts] - origin) / span)

    first = path(min(max(_LEAST_IDLE_STEPS + 1, len(moving) // 20), _SURELY_IDLE_STEPS))
    noise = _noise(first)
    if _steps_within(first, _tolerance(noise)) < len(first) - 2:
        return 0
    idle, ramp = _steps_at_rest(path(None), noise, is_continuous=usual.step[counts] > 0)
    if idle and switches is not None:
        idle = min(idle, _leading(~(np.abs(switches - switches[0]) > 0).any(axis=1)))
    return idle * _is_long(idle, ramp, len(moving), fps)


def _is_long(idle: int, ramp: int, length: int, fps: float | None) -> bool:
    """A gentle start looks like rest for about as long as it then takes to get under way."""
    surely = max(_SURELY_IDLE_STEPS, _SURELY_IDLE_SECONDS * (fps or 0))
    least = max(_LEAST_IDLE_STEPS, _IDLE_SHARE * length)
    return idle - ramp >= surely or max(idle - ramp, idle / 2) >= least


def _steps_at_rest(
    path: np.ndarray, noise: np.ndarray, is_continuous: np.ndarray
) -> tuple[int, int]:
    """Until some column leaves its own noise, and from there until one is under way.

    `path` is from the start, in usual ranges.
    """
    tolerance = _tolerance(noise)
    rest = _steps_within(path, tolerance)
    if rest < _LEAST_IDLE_STEPS or _wanders(path[: 3 * rest // 4]):
        return 0, 0
    if rest == len(path):
        return len(path) if noise.min() < _REST_TOLERANCES[0] else 0, 0
    # Jitter that goes on just the same afterwards is no rest.
    stride = max(1, min(rest, len(path) - rest) // 10)  # At a high rate, single steps are noise.
    parts = path[:rest:stride, is_continuous], path[rest - 1 :: stride, is_continuous]
    before, after = (np.abs(np.diff(part, axis=0)).mean(axis=0) for part in parts)
    if not (4 * before < after).any():
        return 0, 0
    # With much noise, ten tolerances would take long even after an abrupt start.
    under_way = np.minimum(_UNDER_WAY * tolerance, np.clip(3 * tolerance, *_SURELY_UNDER_WAY))
    return rest, _steps_within(path[rest:], under_way)


def _wanders(path: np.ndarray) -> bool:
    """Jerky motion passes for noise from step to step, but noise goes nowhere."""
    return bool(((path.std(axis=0) > 1.5 * _noise(path)) & (np.ptp(path, axis=0) > _WANDER)).any())


def _noise(path: np.ndarray) -> np.ndarray:
    """Second differences see a sensor's noise, and hardly see a smooth start."""
    return np.diff(path, 2, axis=0).std(axis=0) / math.sqrt(6)


def _tolerance(noise: np.ndarray) -> np.ndarray:
    return np.clip(6 * noise, *_REST_TOLERANCES)


def _steps_within(path: np.ndarray, tolerance: np.ndarray) -> int:
    above, below = path > tolerance, path < -tolerance
    has_left = (above[:-2] & above[1:-1] & above[2:]) | (below[:-2] & below[1:-1] & below[2:])
    rest = _leading(~has_left.any(axis=1))  # Noise does not stay on one side.
    return len(path) if rest == len(has_left) else rest


def _leading(flags: np.ndarray | np.bool_) -> int:
    return flags.size if flags.all() else int(flags.argmin())
