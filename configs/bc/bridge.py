"""A goal-conditioned diffusion policy for BridgeData's RLDS, with openx's settings. It needs a GPU.

It learns the moves that the arm achieved, and a gripper that is 0 when open and 1 when closed.

It differs from the reference in its warm-up and statistics, as robomimic.py does. Also, the ResNet's
blocks use ReLU and not swish, and a crop keeps the frame's shape, where the reference draws its
width over its height from 1.12 to 1.328.
"""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    dataset = {
        "path": "data/bridge_dataset",
        "action": {
            "move": {"key": "state[0:3]", "ops": ["reached"]},
            "turn": {"key": "state[3:6]", "ops": ["reached"]},
            "gripper": {"key": "action[6]", "ops": ["binarize"], "gripper": (1, 0)},
        },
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
            "augment": {
                "scale_range": (0.8, 1.0),
                "brightness": 0.1,
                "contrast_range": (0.9, 1.1),
                "saturation_range": (0.9, 1.1),
                "hue": 0.025,
            },
            "normalize": {"action": "bounds", "gripper": "none"},
        },
        "network": {
            "encoder": {"kind": "resnet50", "pooling": "mean", "coordinates": True},
            "hidden_dims": [],
            "head": {"kind": "ddpm", "steps": 50},
        },
        "optimizer": {"learning_rate": 2e-4, "warmup_steps": 1_000, "weight_decay": 1e-4},
        "val_freq": 5_000,
    }
