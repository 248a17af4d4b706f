"""A diffusion policy for one converted robomimic task, with openx's settings. It needs a GPU.

Unlike in the reference, the warm-up starts at a thousandth of the peak rate and not at 1e-6,
statistics leave out the validation episodes, an episode's last step is kept unless its action is a
filler, and past states are not zeroed (set `network.state_history` to false for that). No simulator
is named: the reference's episodes have 400 steps.
"""

from typing import Any


def get_config() -> dict[str, Any]:
    dataset = {
        "path": "data/robomimic",
        "state": {
            "position": "robot0_eef_pos",
            "rotation": "robot0_eef_quat",
            "fingers": "robot0_gripper_qpos[0]",
        },
        "action": {"move": "action[0:3]", "turn": "action[3:6]", "gripper": "action[6]"},
        "images": {"scene": "agentview_image", "wrist": "robot0_eye_in_hand_image"},
    }
    return {
        "steps": 500_000,
        "data": {
            "datasets": {"robomimic": dataset},
            "batch_size": 256,
            "n_obs": 2,
            "n_action": 16,
            "images": {"scene": (84, 84), "wrist": (84, 84)},
            "augment": {"scale_range": (0.85, 1.0)},
            "normalize": {"observation": "none", "action": "bounds", "gripper": "none"},
        },
        "network": {
            "encoder": {"kind": "resnet18"},
            "dense": 128,
            "hidden_dims": [],
            "head": {"kind": "ddpm", "steps": 100, "denoiser": {"kind": "unet"}},
        },
        "optimizer": {"learning_rate": 1e-4, "warmup_steps": 1_000, "weight_decay": 1e-4},
        "log_freq": 500,
        "val_freq": 2_500,
        "val_steps": 25,
        "eval_freq": 20_000,
        "save_freq": 100_000,
        "eval": {"episodes": 24, "parallel": 24, "subprocesses": True},
    }
