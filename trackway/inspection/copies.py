"""Finds actions that are the state of the same step, and so teach a policy to stay where it is."""

from collections.abc import Iterator

import numpy as np

from trackway.inspection.findings import Sighting
from trackway.inspection.signals import Signals, is_isolated

_LEAST_STEPS, _LEAST_CHANGES, _ROWS_COMPARED = 5, 4, 32
_SHARES_OF_A_STEP = 0.25, 0.03  # that an error may be, if it is noise and if it is not
_SHARE_OF_THE_SPREAD = 0.1
_MOST_LEAD = 0.5  # steps, where the next state has 1


def copied_actions(
    observed: Signals, acted: Signals, state: np.ndarray, actions: np.ndarray
) -> Iterator[Sighting]:
    if len(actions) < _LEAST_STEPS or not (state.size and actions.size):
        return
    state = state[: len(actions)]
    rows = slice(None, None, max(1, len(actions) // _ROWS_COMPARED))
    distances = np.abs(actions[rows, :, None] - state[rows, None, :])
    distances = np.fmin(distances, 1e30).mean(axis=0)
    nearest = distances.argmin(axis=1)
    is_near = distances.min(axis=1) < 0.5 * state[rows, nearest].std(axis=0)
    if not (columns := np.flatnonzero(is_near)).size:
        return
    columns = columns[_is_copy(actions[:, columns], state[:, nearest[columns]])]
    for key in np.unique(acted.owners[columns]).tolist():
        first, *others = columns[acted.owners[columns] == key].tolist()
        note = f"{acted.names[first]} is {observed.names[nearest[first]]}"
        if others:
            width = (acted.owners == key).sum()
            note += f", as {1 + len(others)} of its {width} dimensions are the state"
        yield Sighting("action_equals_state", key, None, note)


def _is_copy(actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Column by column. At a high rate any target is near the state, but a true one lies ahead."""
    errors, steps = np.nan_to_num(actions - state), np.nan_to_num(np.diff(state, axis=0))
    speeds = np.abs(steps)
    is_leap = is_isolated(speeds, 3 * speeds.mean(axis=0))  # A reset or a wrap is no motion.
    steps[is_leap] = errors[:-1][is_leap] = 0
    size = _rms(errors)
    moves = (steps != 0).sum(axis=0) >= _LEAST_CHANGES
    is_noise = _rms(np.diff(errors, axis=0)) > size
    is_copy = moves & (size < np.where(is_noise, *_SHARES_OF_A_STEP) * _rms(steps))
    is_unsure = moves & ~is_copy & is_noise & (size < _SHARE_OF_THE_SPREAD * state.std(axis=0))
    if is_unsure.any():
        # The lead is the slope of the error over the step. Both hold the sensor's noise, which
        # would bias a plain fit, so each is compared with the motion across a longer stretch.
        reach = max(2, len(state) // 50)
        motion = np.nan_to_num(state[2 * reach :] - state[: -2 * reach])
        errors, steps = (part[reach:][: len(motion)] for part in (errors, steps))
        lead, doubt = np.abs((errors * motion).sum(axis=0)), size * np.linalg.norm(motion, axis=0)
        is_copy |= is_unsure & (lead + 2 * doubt < _MOST_LEAD * (steps * motion).sum(axis=0))
    return is_copy


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("td,td->d", values, values) / len(values))
