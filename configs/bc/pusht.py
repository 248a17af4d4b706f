"""Flow matching on the human PushT demonstrations, from state. Give the converted data with --data."""

from typing import Any


def get_config() -> dict[str, Any]:
    pusher, angle = "state[0:2]", {"key": "state[4]", "kind": "angle"}
    dataset = {
        "path": "data/pusht",
        "state": {"pusher": pusher, "on_block": pusher, "block": "state[2:4]", "angle": angle},
    }
    return {
        "steps": 6_000,
        "data": {
            "datasets": {"pusht": dataset},
            # Seen from the block, a push is the same wherever the block lies.
            "state": {
                "pusher": {},
                "on_block": {"relative_to": "block", "heading": "angle"},
                "block": {},
                "angle": {"encoding": "sincos"},
            },
            "action": {"action": {"relative_to": "pusher", "heading": "angle"}},
            "normalize": {"observation": "median"},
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
        "eval": {
            "env": "gym_pusht:gym_pusht/PushT-v0",
            "env_options": {"obs_type": "state"},
            "episodes": 200,
            "parallel": 100,
        },
    }
