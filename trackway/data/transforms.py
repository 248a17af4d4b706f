"""Trajectory transforms to name in a dataset's `transform`."""

from typing import Any

import numpy as np

from trackway.data.sampling.episodes import METADATA

RETURN_TO_GO = "return_to_go"


def add_return_to_go(trajectory: dict[str, Any]) -> dict[str, Any]:
    """Observe the reward that is still to come, divided by the steps that remain."""
    rewards = np.asarray(trajectory["reward"], np.float64)
    to_come = np.cumsum(rewards[::-1])[::-1]
    metadata = trajectory.get(METADATA, {}).get("episode_metadata", {})
    has_filler = metadata.get("has_filler", trajectory.get("is_last", [False]))[-1]
    rate = np.float32(to_come / np.maximum(np.arange(len(rewards), 0, -1) - has_filler, 1))
    return trajectory | {"observation": trajectory["observation"] | {RETURN_TO_GO: rate}}
