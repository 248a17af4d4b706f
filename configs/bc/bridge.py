"""A goal-conditioned diffusion policy for BridgeData's RLDS, at the published size. It needs a GPU."""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    dataset = {
        "path": "data/bridge_dataset",
        "action": {"move": "action[0:3]", "turn": "action[3:6]", "gripper": "action[6]"},
        "images": {"scene": "image_0"},
    }
    return read_preset("configs/bc/robomimic.py") | {
        "data": {
            "datasets": {"bridge": dataset},
            "batch_size": 512,
            "n_obs": 2,
            "n_action": 4,
            "state": [],
            "goal": {"source": "future"},
            "images": {"scene": (224, 288)},
            "augment": {"scale_range": (0.8, 1.0)},
            "normalize": {"action": "bounds", "gripper": "none"},
        },
        "network": {
            "encoder": {"kind": "resnet50", "pooling": "mean"},
            "hidden_dims": [],
            "head": {"kind": "ddpm", "steps": 50},
        },
        "optimizer": {"learning_rate": 2e-4, "warmup_steps": 1_000},
    }
