"""Two converted D4RL mazes, three samples of one to each of the other."""

from typing import Any


def get_config() -> dict[str, Any]:
    return {
        "datasets": {
            "medium": {"path": "data/maze2d-medium", "weight": 3, "min_length": 10},
            "umaze": {"path": "data/maze2d-umaze", "weight": 1, "min_length": 10},
        },
        "n_action": 8,
        "scales": [1, 4, 16],
    }
