"""Trajectory transforms to name in a dataset's `transform`."""

from typing import Any

import numpy as np

from trackway.data.sampling.functions import METADATA
from trackway.data.sampling.longest_episode import RETURN_TO_GO as RETURN_TO_GO
from trackway.data.sampling.longest_episode import longest_episode
from trackway.errors import TrackwayError


def add_return_to_go(trajectory: dict[str, Any]) -> dict[str, Any]:
    """Observe the reward that is still to come, divided by the steps left of the longest episode.

    At step t that is (r[t] + r[t+1] + ...) / (L - t), so an episode that ends early earns nothing
    for the steps that it misses. L is the length of the training split's longest episode, after any
    edits, and a policy keeps it as `longest_episode`. Outside a loader, L is this episode's own length.

    Args:
        trajectory: One episode as NumPy arrays, with `reward` [T] and a dict `observation`.

    Returns:
        The same, with float32 `observation["return_to_go"]` [T].
    """
    if hasattr(trajectory["reward"], "graph"):
        raise TrackwayError(
            "`add_return_to_go` needs an index, to know the longest episode. "
            "Set `feed` to indexed or device."
        )
    rewards = np.asarray(trajectory["reward"], np.float64)
    to_come = np.cumsum(rewards[::-1])[::-1]
    metadata = trajectory.get(METADATA, {}).get("episode_metadata", {})
    has_filler = metadata.get("has_filler", trajectory.get("is_last", [False]))[-1]
    length = max(len(rewards) - int(has_filler), longest_episode() or 0)
    rate = np.float32(to_come / np.maximum(length - np.arange(len(rewards)), 1))
    return trajectory | {"observation": trajectory["observation"] | {RETURN_TO_GO: rate}}
