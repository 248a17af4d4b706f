"""Flow matching on the human PushT demonstrations, from state. Give the converted data with --data."""

import math
from typing import Any

import numpy as np

SIDE = 512


def mirror(trajectory: dict[str, Any]) -> dict[str, Any]:
    """The table, the T and its goal are all symmetric about one diagonal, which doubles the data."""
    state = trajectory["observation"]["state"]
    mirrored = np.hstack([SIDE - state[:, [1, 0, 3, 2]], math.pi / 2 - state[:, 4:]])
    action = SIDE - trajectory["action"][:, ::-1]
    return trajectory | {"observation": {"state": mirrored}, "action": action}


def get_config() -> dict[str, Any]:
    pusher, angle = "state[0:2]", {"key": "state[4]", "kind": "angle"}
    dataset = {
        "path": "data/pusht",
        "state": {"pusher": pusher, "on_block": pusher, "block": "state[2:4]", "angle": angle},
    }
    mirrored = dataset | {"transform": mirror, "statistics_of": "pusht"}
    return {
        "steps": 11_000,
        "data": {
            "datasets": {"pusht": dataset, "mirrored": mirrored},
            # Seen from the block, a push is the same wherever the block lies.
            "state": {
                "pusher": {},
                "on_block": {"relative_to": "block", "heading": "angle"},
                "block": {},
                "angle": {"encoding": "sincos"},
            },
            "action": {"action": {"relative_to": "pusher", "heading": "angle"}},
            "normalize": {"observation": "median"},
            "batch_size": 384,
            "n_obs": 2,
            "n_action": 16,
            "feed": "device",
        },
        "network": {
            "hidden_dims": [],
            "magnify": [3, 10, 30],
            "head": {
                "kind": "flow",
                "temperature": 0.25,
                "denoiser": {"width": 192, "expansion": 2},
            },
        },
        "optimizer": {"kind": "muon", "learning_rate": 3e-3, "clip_gradient": 1.0},
        "log_freq": 1_000,
        "save_freq": 0,
        "eval": {
            "env": "gym_pusht:gym_pusht/PushT-v0",
            "env_options": {"obs_type": "state"},
            "episodes": 200,
            "parallel": 100,
        },
    }
