"""GCIQL on the data of configs/bc/ogbench.py, with networks and a budget for two cores."""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    cloning = read_preset("configs/bc/ogbench.py")
    return cloning | {
        "steps": 50_000,
        "data": cloning["data"] | {"batch_size": 256},
        "network": {"actor_dims": [64, 64, 64], "value_dims": [64, 64, 64]},
        "optimizer": {"learning_rate": 1e-3, "schedule": "cosine"},
        "tau": 0.05,
        "expectile": 0.8,
        "alpha": 0.1,
    }
