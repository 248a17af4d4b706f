"""Two arms in one batch: BridgeData's RLDS as it is published, and a converted robomimic task."""

from typing import Any

BRIDGE = {
    "path": "data/bridge_dataset",
    "weight": 3,
    "state": {"position": "state[0:3]", "rotation": {"key": "state[3:6]", "kind": "euler"}},
    "action": {
        "move": "action[0:3]",
        "turn": {"key": "action[3:6]", "kind": "euler"},
        "gripper": {"key": "action[6]", "gripper": (1, 0)},
    },
    "images": {"scene": "image_0"},
}
ROBOMIMIC = {
    "path": "data/lift",
    "state": {
        "position": "robot0_eef_pos",
        "rotation": {"key": "robot0_eef_quat", "kind": "quaternion"},
    },
    "action": {
        "move": "action[0:3]",
        "turn": {"key": "action[3:6]", "kind": "axis_angle"},
        "gripper": {"key": "action[6]", "gripper": (-1, 1)},
    },
    "images": {"scene": "agentview_image", "wrist": "robot0_eye_in_hand_image"},
}


def get_config() -> dict[str, Any]:
    return {
        "datasets": {"bridge": BRIDGE, "lift": ROBOMIMIC},
        "state": {"position": {}, "rotation": {"encoding": "rot6d"}},
        "action": {"move": {}, "turn": {"encoding": "axis_angle"}, "gripper": {}},
        "field_order": "sorted",
        "normalize": {"action": "quantile", "gripper": "none", "rotation": "none"},
        "images": {"scene": (224, 224), "wrist": (128, 128)},
        "augment": {"scale_range": (0.8, 1.0), "brightness": 0.1, "hue": 0.05},
        "language": True,
        "n_obs": 2,
        "n_action": 4,
    }
