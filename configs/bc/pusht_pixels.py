"""PushT from the camera and the pusher's own position, with an encoder small enough for a CPU.

Give the converted data with --data. examples/mirror_pusht.py doubles it.
"""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    state = read_preset("configs/bc/pusht.py")
    observed = {
        "env_options": {"obs_type": "pixels_agent_pos"},
        "fields": {"img": "pixels", "pusher": "agent_pos"},
    }
    return state | {
        "steps": 32_000,
        "data": {
            "datasets": {"pusht": {"path": "data/pusht", "state": {"pusher": "state[0:2]"}}},
            "action": {"action": {"relative_to": "pusher"}},
            "n_obs": 2,
            "n_action": 16,
            "batch_size": 128,
            # Whole-pixel shifts cost only a copy, and keep the edges' shading, which places the block.
            "images": {"img": (88, 88)},
            "augment": {"scale_range": (88 / 96, 88 / 96)},
            "feed": "device",
        },
        "network": {
            "encoder": {"kind": "tiles", "channels": (32, 48, 48), "keypoints": 32},
            "image_history": False,
            "magnify": [10, 30],
            "hidden_dims": [],
            "head": merged(state["network"]["head"], {"draws": 3, "denoiser": {"width": 160}}),
        },
        "optimizer": state["optimizer"] | {"weight_decay": 0.03},
        "eval": state["eval"] | observed,
    }
