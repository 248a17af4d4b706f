"""Histories, chunks and deltas as index arithmetic, clamped to the episode.

`step` and the episode bounds have shape [B]; results have shape [B, window]. `xp` is NumPy or a
namespace like it, so that every feed and the converter share one definition.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from trackway.data.stride import ONE_TO_ONE, Stride


def history(step: Any, length: int, xp: Any = np, stride: Stride = ONE_TO_ONE) -> Any:
    """Steps t-length+1 ... t. The first step stands in for those before it."""
    return xp.maximum(step[:, None] + xp.asarray(stride.offset(np.arange(1 - length, 1))), 0)


def ahead(step: Any, offsets: Sequence[int] | np.ndarray, last: Any, xp: Any = np) -> Any:
    """Steps t+offset clamped to `last`, and a mask that is false where they were clamped."""
    target_steps = step[:, None] + xp.asarray(offsets)
    steps = xp.minimum(target_steps, last[:, None])
    return steps, steps == target_steps


def future_goal(step: Any, last: Any, horizon: int | None, draw: Any, xp: Any = np) -> Any:
    """A step in t+1 ... t+horizon, picked by `draw` in [0, 1). The last step is its own goal."""
    reach = last - step if horizon is None else xp.minimum(last - step, horizon)
    offset = xp.astype(draw * xp.astype(reach, xp.float32), step.dtype)
    return step + xp.minimum(offset + 1, reach)


def episode_chunks(actions: np.ndarray, steps: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Chunks [steps, length, ...] and their mask, from an episode's real actions alone."""
    rows, mask = ahead(np.arange(steps), np.arange(length), np.array([len(actions) - 1]))
    return actions[rows], mask


def episode_deltas(state: np.ndarray, scales: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Deltas [T, K, S] and their mask [T, K], from an episode's states [T, S]."""
    rows, mask = ahead(np.arange(len(state)), scales, np.array([len(state) - 1]))
    return _differences(state.astype(delta_dtype(state.dtype), order="C"), rows), mask


def delta_dtype(*dtypes: Any) -> np.dtype:
    """A float type that holds the differences: unsigned integers would wrap around."""
    return np.result_type(np.float32, *dtypes)


@numba.njit(cache=True, nogil=True)
def _differences(state: np.ndarray, rows: np.ndarray) -> np.ndarray:
    steps, scales = rows.shape
    out = np.empty((steps, scales, state.shape[1]), state.dtype)
    for step in range(steps):
        for scale in range(scales):
            future = rows[step, scale]
            for dimension in range(state.shape[1]):
                out[step, scale, dimension] = state[future, dimension] - state[step, dimension]
    return out
