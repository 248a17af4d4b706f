"""SUPE from a corner of the large point maze to a dead end 15 cells away, rewarded only on arrival.

The point is driven by force, and sees its position and its velocity.
"""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset

ENV = "pointmaze-large-inertia-v0"


def get_config() -> dict[str, Any]:
    data = {
        "datasets": {"pointmaze": {"path": "runs/data/pointmaze_large_inertia_wander"}},
        "state": ["state", "velocity"],
    }
    return merged(
        read_preset("configs/supe/pointmaze.py"),
        {
            "steps": 250_000,
            "log_freq": 5_000,
            "eval_freq": 50_000,
            "env": {"env": ENV, "reset_options": {"task_id": 5}},
            "data": data,
            "record": {"pointmaze": {"env": ENV}},
            "pretrain": {"data": {"n_action": 20, "batch_size": 64}},
            "reward_scale": 0.05,
            "reward_shift": -0.05,
            "num_envs": 16,
            "rnd_frequency": 1.0,  # The dead end lies between corridors that are visited early.
        },
    )
