"""OPAL's published settings."""

from typing import Any


def get_config() -> dict[str, Any]:
    return {
        "steps": 1_000_000,
        "save_freq": 100_000,
        "network": {"recurrent_size": 256, "hidden_dims": [256, 256], "prior_dims": [256, 256]},
        "optimizer": {"learning_rate": 3e-4, "schedule": "constant", "warmup_steps": 0},
    }
