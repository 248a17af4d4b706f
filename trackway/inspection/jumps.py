"""Finds a missed reset: a step at which the state as a whole is put somewhere else.

A column *breaks* where one step is out of line with those on either side, however fast they are.
Grippers, goals and contacts break some columns while the rest go on, so the columns vote.
"""

import math
import re
from collections.abc import Iterator

import cv2
import numpy as np

from trackway.inspection.findings import Sighting
from trackway.inspection.signals import Signals, Usual, is_isolated, with_norm

_SUDDEN_SHARE, _EDGE_SHARE = 0.02, 0.1  # of the usual range
_NEAR_STEPS, _NEAR_BENDS, _USUAL_BENDS, _BREAK_SHARE = 5, 4, 1.5, 0.01
_MAJORITY, _RARE_MAJORITY, _RARE_BENDS = 3, 1.5, 3
_TRAVEL_STEPS = 7  # A burst of fewer is a switch.
_TURNS = math.tau, math.pi, 360, 180  # Half a turn is how Euler angles pass a pole.
_MAY_BREAK = re.compile(
    r"(?<![a-z])(q?vel|speed|twist|q?acc(el|(?![a-z]))|gyro|imu|force|torque|effort|wrench"
    r"|contact|tactile|goal|target|grip)",
    re.IGNORECASE,
)


def jumps(
    signals: Signals, usual: Usual, state: np.ndarray, excused: np.ndarray | None = None
) -> Iterator[Sighting]:
    """In order of time. `excused` is [T, D], and true at values that are known to be stale."""
    if len(state) < 4 or not state.shape[1]:
        return
    steps = np.diff(state, axis=0)
    floor = np.fmax(_SUDDEN_SHARE * usual.span, _USUAL_BENDS * usual.bend)
    is_sudden = is_isolated(np.abs(steps), floor) | _is_out_of_line(steps, floor)
    if excused is not None:
        is_sudden &= ~excused[:-1]
    if not is_sudden.any():
        return
    steps = np.nan_to_num(steps)
    votes = np.array([not _MAY_BREAK.search(name) for name in signals.names])
    votes |= not votes.any()
    suspects = votes & is_sudden.any(axis=0)
    if not (suspects.any() and _is_gradual(steps[:, suspects]).any()):  # as with most grippers
        return
    votes &= _is_gradual(steps)
    # The sine of a swing's angle is as its acceleration, and is a position all the same.
    is_angle = np.zeros_like(votes)
    for columns in with_norm(state, 2, 1, 0.005):
        is_angle[columns] = True
    for step in np.flatnonzero((is_sudden & votes).any(axis=1)).tolist():
        sizes, limits = _breaks(usual, steps, step)
        is_judged = votes & np.isfinite(state[step : step + 2]).all(axis=0)
        is_judged &= ~_is_same_turn(state, steps, step, sizes, limits)
        if excused is not None:
            is_judged &= ~excused[step]
        broken, whole = is_judged & (sizes > limits), is_judged & (sizes <= limits)
        unsure = broken & ~is_angle
        broken[unsure] = ~_is_rate_of(state[:, unsure], steps[:, whole], step)
        # A column that goes on speaks against a reset only as far as one would have moved it.
        is_far = np.abs(usual.starts - state[step]) > limits
        margins = np.where(whole, 1 - sizes / np.fmax(limits, 1e-30), 0)
        against = margins * (is_far.mean(axis=0) if len(is_far) else 1)
        is_rare = broken & (sizes > _RARE_BENDS * usual.largest_bend)
        switches = (is_sudden[step] & ~votes).any()
        is_carried = _is_carried(signals, broken, is_rare, against, switches)
        if is_carried and (broken & is_sudden[step]).any():
            column = int(np.where(broken, sizes / np.fmax(limits, 1e-30), 0).argmax())
            before, after = state[step : step + 2, column]
            others = f", as {broken.sum()} dimensions jump" if broken.sum() > 1 else ""
            note = f"{signals.names[column]} goes from {before:.4g} to {after:.4g}{others}"
            yield Sighting("jump", None, step + 1, note)


def _is_out_of_line(steps: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """In fast motion a reset may be no longer than the steps beside it, and yet far from both."""
    before, step, after = steps[:-2], steps[1:-1], steps[2:]
    sizes = np.abs(step - step.clip(np.minimum(before, after), np.maximum(before, after)))
    return np.pad(sizes > np.fmax(floor, np.abs(after - before)), ((1, 1), (0, 0)))


def _is_carried(
    signals: Signals, broken: np.ndarray, is_rare: np.ndarray, against: np.ndarray, switches: bool
) -> bool:
    """Nearly all columns break, or most of the state or of a field, in a way that is not usual."""
    if broken.sum() >= _MAJORITY * against.sum():
        return True
    # A goal that switches takes with it every column that is measured from it.
    if is_rare.any() and is_rare.sum() + 0.5 * (not switches) > _RARE_MAJORITY * against.sum():
        return True
    fields = (signals.owners == key for key in signals.keys if not switches)
    return any(is_rare[at].sum() > max(2, _RARE_MAJORITY * against[at].sum()) for at in fields)


def _is_gradual(steps: np.ndarray) -> np.ndarray:
    """Whether a column travels, where a gripper, a flag or a goal only switches."""
    speeds, extent = np.abs(steps), _extent(steps)
    is_fast = speeds > np.maximum(0.02 * extent, 5 * np.median(speeds, axis=0))
    fast = is_fast.astype(np.uint8)
    bursts = cv2.morphologyEx(fast, cv2.MORPH_TOPHAT, np.ones((_TRAVEL_STEPS, 1), np.uint8))
    bursts = cv2.dilate(bursts, np.ones((3, 1), np.uint8))  # with the steps in which they settle
    # The range that noise alone would cover.
    noise = 0.75 * np.log(len(steps)) * np.median(np.abs(np.diff(steps, axis=0)), axis=0)
    return _extent(steps * (bursts == 0)) > 0.1 * extent + noise


def _extent(steps: np.ndarray) -> np.ndarray:
    path = steps.cumsum(axis=0)
    return path.max(axis=0, initial=0) - path.min(axis=0, initial=0)


def _breaks(usual: Usual, steps: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """How far out of line each column's step is, and how far it might be with no break."""
    before, after = steps[max(0, step - _NEAR_STEPS) : step], steps[step + 1 :][:_NEAR_STEPS]
    beside = np.vstack([before[-1:], after[:1]])
    sizes = np.abs(steps[step] - steps[step].clip(beside.min(axis=0), beside.max(axis=0)))
    bends = np.abs(np.vstack([np.diff(before, axis=0), np.diff(after, axis=0)]))
    floor = np.fmax(_USUAL_BENDS * usual.bend, _BREAK_SHARE * usual.span)
    limits = np.fmax(_NEAR_BENDS * bends.max(axis=0, initial=0), floor)
    # Seen from one side only, as at the first step, a mere change of speed looks like a break.
    return sizes, limits if len(beside) > 1 else np.fmax(limits, _EDGE_SHARE * usual.span)


def _is_same_turn(
    state: np.ndarray, steps: np.ndarray, step: int, sizes: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    """An angle that wraps around, or a quaternion or a rotation vector that changes sign."""
    same = np.any([np.abs(sizes - turn) < np.minimum(limits, turn / 8) for turn in _TURNS], axis=0)
    before, after = pair = state[step : step + 2]
    beside = steps[step - 1 if step else 1]
    for columns in (*with_norm(pair, 4, 1, 0.005), *with_norm(pair, 3, math.pi, 0.3)):
        allowed = np.linalg.norm(3 * np.abs(beside[columns]) + limits[columns])
        same[columns] |= np.linalg.norm(before[columns] + after[columns]) <= allowed
    return same


def _is_rate_of(rates: np.ndarray, steps: np.ndarray, step: int) -> np.ndarray:
    """Which of `rates` is the velocity of a column that goes on. Its break is then a contact."""
    rates = np.nan_to_num(np.delete(rates[1:] + rates[:-1], step, axis=0))
    # Sums over a stretch, since at a high rate a single step is mostly noise.
    stretches = np.arange(0, len(rates), max(1, len(rates) // 100))
    rates, steps = (np.add.reduceat(x, stretches) for x in (rates, np.delete(steps, step, axis=0)))
    lengths = np.outer(np.linalg.norm(rates, axis=0), np.linalg.norm(steps, axis=0))
    return (rates.T @ steps > 0.9 * lengths).any(axis=1)
