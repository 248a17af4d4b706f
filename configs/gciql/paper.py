"""OGBench's published GCIQL settings for pointmaze-medium-navigate. It needs a GPU.

Stitch data has `data.goal.p_randomgoal` 0.5, and cube-single has `alpha` 1.

Unlike in the reference, batches are drawn without replacement. Unless --data gives OGBench's own
file, it trains on a fresh recording by the same recipe.
"""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    cloning = read_preset("configs/bc/ogbench.py")
    return cloning | {
        "steps": 1_000_000,
        "log_freq": 5_000,
        "eval_freq": 100_000,
        "save_freq": 100_000,
        "data": cloning["data"] | {"batch_size": 1024, "normalize": "none"},
        "network": {"actor_dims": [512, 512, 512], "value_dims": [512, 512, 512]},
        "optimizer": {"learning_rate": 3e-4, "schedule": "constant", "warmup_steps": 0},
        "discount": 0.99,
        "expectile": 0.9,
        "tau": 0.005,
        "alpha": 0.003,
    }
