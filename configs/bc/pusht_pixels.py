"""PushT from the camera and the pusher's own position, with an encoder small enough for a CPU."""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    state = read_preset("configs/bc/pusht.py")
    observed = {
        "env_options": {"obs_type": "pixels_agent_pos"},
        "fields": {"img": "pixels", "pusher": "agent_pos"},
    }
    return state | {
        "steps": 8_000,
        "data": {
            "datasets": {"pusht": {"path": "data/pusht", "state": {"pusher": "state[0:2]"}}},
            "action": {"action": {"relative_to": "pusher"}},
            "n_obs": 2,
            "n_action": 16,
            "batch_size": 64,
            "images": {"img": (48, 48)},
            "augment": {"scale_range": (0.92, 1.0)},
            "image_cache_bytes": 1 << 30,
        },
        "network": {
            "encoder": {"channels": (16, 32, 32), "coordinates": True, "pooling": "flatten"},
            "image_history": False,
            "hidden_dims": [],
            "head": state["network"]["head"],
        },
        "optimizer": {"learning_rate": 2e-3, "clip_gradient": 1.0},
        "eval": state["eval"] | observed,
    }
