"""What a sample is. Every feed builds the numeric part of its batches here."""

import functools
from typing import Any, NamedTuple

import numpy as np

from trackway.data import windows
from trackway.data.codec import Codec, Read
from trackway.data.config import DataConfig
from trackway.data.schema import Schema

Batch = dict[str, Any]


class Drawn(NamedTuple):
    """B steps of one dataset, each with its episode's bounds."""

    read: Read
    step: Any
    last: Any  # the last observation
    last_action: Any  # the last real action
    terminal: Any  # whether the episode terminated; needed for transitions alone
    goal_draw: Any  # uniform in [0, 1); needed for future goals alone


def sample_counts(
    config: DataConfig, schema: Schema, length: Any, has_filler: Any, terminal: Any
) -> Any:
    """How many of an episode's first steps are samples. The flags are integers.

    A filler is never one. Neither is a transition that was cut off before its next observation.
    """
    count = length - has_filler if schema.has_actions else length
    if config.transitions:
        count = length - 1 + (1 - has_filler) * terminal
    if config.sequences:
        count = count - (config.n_action - 1)
        count = (count + abs(count)) // 2  # max(count, 0), for arrays and tensors alike
    return count


def build(config: DataConfig, codec: Codec, drawn: Drawn, xp: Any = np) -> tuple[Batch, Batch]:
    """Return the numeric batch, and the steps [B, K] whose images each part of it needs."""
    read, step, last, last_action, terminal, goal_draw = drawn
    structure, now = codec.structure, step[:, None]
    padded = structure.is_padded

    def per_sample(mask: np.ndarray) -> Any:
        return (now >= 0) & mask

    def observation(steps: Any) -> Batch:
        state = {"state": codec.state(read, steps, xp)}
        return state | {"state_mask": per_sample(codec.state_mask)} if padded else state

    frames = {"observation": windows.history(step, config.n_obs, xp)}
    batch: Batch = {"observation": observation(frames["observation"])}

    last_target, last_waypoint = last_action, last
    if config.goal:
        goal_step = step
        if config.goal.is_relabelled:
            goal_step = last
            if config.goal.source == "future":
                goal_step = windows.future_goal(step, last, config.goal.horizon, goal_draw, xp)
            # What happens from the goal on does not lead to it.
            last_waypoint = goal_step
            last_target = xp.minimum(last_action, xp.maximum(goal_step - 1, step))
            if config.goal.images:
                frames["goal"] = goal_step[:, None]
        goal_state = codec.state(read, goal_step[:, None], xp, goal=True)
        batch["goal"] = {"state": goal_state[:, 0], "step_id": goal_step}
        if padded:
            batch["goal"]["state_mask"] = per_sample(codec.goal_mask)

    if structure.action:
        steps, _ = windows.ahead(step, np.arange(config.n_action), last_target, xp)
        batch["action"] = codec.action(read, steps, now, xp)
        batch["action_mask"] = chunk_masks(config, codec, steps[:, -1] - step, xp)
        if flag := codec.layout.action_mask:
            batch["action_mask"] &= read(flag, steps) > 0

    if config.scales:
        steps, batch["delta_mask"] = windows.ahead(step, config.scales, last_waypoint, xp)
        batch["delta"] = codec.delta(read, steps, now, xp)
        if padded:
            batch["delta_state_mask"] = per_sample(codec.delta_mask)

    if config.transitions:
        frames["next_observation"] = windows.history(xp.minimum(step + 1, last), config.n_obs, xp)
        batch["next_observation"] = observation(frames["next_observation"])
        batch["reward"] = xp.astype(read("reward", now)[:, 0, 0], xp.float32)
        batch["terminated"] = terminal & (step >= last_action)
        batch["truncated"] = ~terminal & (step + 1 >= last)

    if config.sequences:
        steps, _ = windows.ahead(step, np.arange(config.n_action + 1), last, xp)
        batch["state_sequence"] = codec.state(read, steps, xp)
        if config.transitions:
            batch["reward_sequence"] = xp.astype(read("reward", steps[:, :-1])[..., 0], xp.float32)
            batch["sequence_terminated"] = terminal & (step + config.n_action > last_action)
    return batch, frames


def chunk_masks(config: DataConfig, codec: Codec, last_real: Any, xp: Any = np) -> Any:
    """[B, n_action, A], from the place in each chunk of its last real action."""
    return xp.take(_action_masks(config.n_action, codec.action_mask.tobytes()), last_real, axis=0)


def mark_valid(batch: Batch, valid: np.ndarray) -> Batch:
    """Empty the masks of rows that only fill up a validation batch."""
    for key in batch.keys() & {"action_mask", "delta_mask"}:
        batch[key] = batch[key] & valid.reshape(-1, *[1] * (batch[key].ndim - 1))
    return batch | {"valid": valid}


@functools.cache
def _action_masks(length: int, present: bytes) -> np.ndarray:
    """[length, length, A]: entry n is the mask of a chunk with n + 1 real actions."""
    return np.tri(length, dtype=bool)[:, :, None] & np.frombuffer(present, bool)
