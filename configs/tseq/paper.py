"""The published defaults, which are those of AntMaze. It needs a GPU."""

from typing import Any


def get_config() -> dict[str, Any]:
    return {
        "steps": 20_000,
        "data": {"scales": [32], "batch_size": 16_384, "normalize": "none"},
        "network": {"hidden_dims": [1024, 1024], "deterministic": False},
        "optimizer": {"warmup_steps": 0, "final_learning_rate": 0},
        "eval": {"episodes": 100, "parallel": 100},
    }
