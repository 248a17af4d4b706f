"""GCIQL on the data of configs/bc/ogbench.py, with networks and a budget for two cores.

Networks this small learn values that leak through the walls, unless they see Fourier features. The
high discount and expectile keep a slope in the value far from the goal.
"""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    cloning = read_preset("configs/bc/ogbench.py")
    return cloning | {
        "steps": 150_000,
        "data": cloning["data"] | {"batch_size": 256, "value_goal": {"discount": 0.99}},
        "network": {"actor_dims": [64, 64, 64], "value_dims": [64, 64, 64], "frequencies": [2, 4]},
        "optimizer": {"learning_rate": 1e-3, "schedule": "cosine"},
        "discount": 0.998,
        "tau": 0.05,
        "expectile": 0.95,
        "alpha": 0.03,
    }
