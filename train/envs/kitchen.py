"""The subtasks of D4RL's Kitchen, as a goal that can be read from an episode's states."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# D4RL's subtasks: the first of their columns in the state, and the values that complete them.
SUBTASKS = {
    "bottom burner": (11, [-0.88, -0.01]),
    "light switch": (17, [-0.69, -0.05]),
    "slide cabinet": (19, [0.37]),
    "microwave": (22, [-0.75]),
    "kettle": (23, [-0.23, 0.75, 1.62, 0.99, 0.0, 0.0, -0.06]),
}
TOLERANCE = 0.3
MIXED = "microwave", "kettle", "bottom burner", "light switch"
PARTIAL = "microwave", "kettle", "light switch", "slide cabinet"


def add_final_subtasks(trajectory: dict[str, Any], task: Sequence[str] = MIXED) -> dict[str, Any]:
    """Observe, at every step, a flag for each subtask that is done in the episode's last state."""
    states = trajectory["observation"]["state"]
    flags = [
        np.linalg.norm(states[-1, first : first + len(goal)] - goal) < TOLERANCE
        for first, goal in (SUBTASKS[name] for name in task)
    ]
    subtasks = np.tile(np.array(flags, np.float32), (len(states), 1))
    return trajectory | {"observation": trajectory["observation"] | {"subtasks": subtasks}}
