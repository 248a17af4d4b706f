"""The published settings for D4RL's kitchen-mixed. For kitchen-partial, copy this and change `TASK`.

Every stage sees the 30 joint positions, and which subtasks its episode has done by its end.
Evaluation asks for all four.

It differs from the reference as paper.py does. Also, standardising adds no 1e-4 to the deviation.
"""

from typing import Any

import numpy as np

from trackway.config import merged
from trackway.flags import read_preset

# D4RL's subtasks: the first of their columns in the state, and the values that complete them.
SUBTASKS = {
    "bottom burner": (11, [-0.88, -0.01]),
    "light switch": (17, [-0.69, -0.05]),
    "slide cabinet": (19, [0.37]),
    "microwave": (22, [-0.75]),
    "kettle": (23, [-0.23, 0.75, 1.62, 0.99, 0.0, 0.0, -0.06]),
}
TOLERANCE = 0.3
# kitchen-partial has microwave, kettle, light switch and slide cabinet.
TASK = "microwave", "kettle", "bottom burner", "light switch"


def add_final_subtasks(trajectory: dict[str, Any]) -> dict[str, Any]:
    """Observe, at every step, a flag for each subtask that is done in the episode's last state."""
    states = trajectory["observation"]["state"]
    flags = [
        np.linalg.norm(states[-1, first : first + len(goal)] - goal) < TOLERANCE
        for first, goal in (SUBTASKS[name] for name in TASK)
    ]
    subtasks = np.tile(np.array(flags, np.float32), (len(states), 1))
    return trajectory | {"observation": trajectory["observation"] | {"subtasks": subtasks}}


def get_config() -> dict[str, Any]:
    fields = {"state": "state[0:30]", "subtasks": "subtasks"}
    changes = {
        "steps": 30_000,
        "data": {
            "batch_size": 256,
            "delta_fields": sorted(fields),
            "normalize": {"default": "gaussian", "action": "none"},
        },
        "network": {"deterministic": True, "dropout": 0.1},
        "eval": {"constants": {"subtasks": [1.0] * len(TASK)}, "score_range": (0, len(TASK))},
    }
    config = merged(read_preset("configs/tseq/paper.py"), changes)
    dataset = {"path": "data/kitchen", "transform": add_final_subtasks, "state": fields}
    config["data"]["datasets"] = {"kitchen": dataset}
    return config
