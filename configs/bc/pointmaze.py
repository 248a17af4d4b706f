"""Goal-reaching in OGBench's large point maze. Records its own data if that is missing."""

from typing import Any

ENV = "pointmaze-large-v0"


def get_config() -> dict[str, Any]:
    return {
        "steps": 10_000,
        # The best direction changes sharply from cell to cell, which depth fits better than width.
        "network": {"hidden_dims": [128, 128, 128, 128]},
        "optimizer": {"learning_rate": 3e-3},
        "data": {"datasets": {"pointmaze": {"path": "runs/data/pointmaze-large"}}},
        "record": {"pointmaze": {"env": ENV}},
        "eval": {"env": ENV, "episodes": 25},
    }
