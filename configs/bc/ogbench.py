"""Goal-conditioned BC under OGBench's protocol, on pointmaze-medium-navigate.

It records the data if that is missing. To use OGBench's own, convert its npz file and give --data.
"""

from typing import Any

ENV = "pointmaze-medium-v0"


def get_config() -> dict[str, Any]:
    return {
        "steps": 30_000,
        "log_freq": 1_000,
        "val_freq": 10_000,
        "save_freq": 0,
        "data": {
            "datasets": {"navigate": {"path": "runs/data/pointmaze_medium_navigate"}},
            "goal": {"source": "mixed"},
            "batch_size": 512,
            "feed": "device",
        },
        "record": {"navigate": {"env": ENV, "behaviour": "navigate"}},
        "network": {"hidden_dims": [128, 128, 128]},
        "optimizer": {"learning_rate": 3e-3, "weight_decay": 0},
        "eval": {"env": ENV, "episodes": 250, "parallel": 125},
    }
