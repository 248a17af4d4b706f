"""The published settings for D4RL's kitchen-mixed.

Every stage sees the 30 joint positions, and which subtasks its episode has done by its end.
Evaluation asks for all four. For kitchen-partial, copy this file, and make the transform
`functools.partial(add_final_subtasks, task=PARTIAL)`.

It differs from the reference as paper.py does. Also, standardising adds no 1e-4 to the deviation.
"""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset
from train.envs.kitchen import MIXED, add_final_subtasks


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
        "eval": {"constants": {"subtasks": [1.0] * len(MIXED)}, "score_range": (0, len(MIXED))},
    }
    config = merged(read_preset("configs/tseq/paper.py"), changes)
    dataset = {"path": "data/kitchen", "transform": add_final_subtasks, "state": fields}
    config["data"]["datasets"] = {"kitchen": dataset}
    return config
