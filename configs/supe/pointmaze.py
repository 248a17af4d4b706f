"""SUPE from one corner of the medium point maze to the other, rewarded only on arrival.

The data wanders the maze with no reward. It is recorded, and skills are pretrained, if missing.
"""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    skills = read_preset("configs/skills/pointmaze.py")
    return {
        "steps": 120_000,
        "eval_freq": 20_000,
        "env": {"env": skills["record"]["pointmaze"]["env"], "reset_options": {"task_id": 1}},
        "data": {key: skills["data"].pop(key) for key in ("datasets", "state")},
        "record": skills.pop("record"),
        "pretrain": skills,
        # Every step costs until the goal, and a skill of ten steps costs about 1.
        "reward_scale": 0.1,
        "reward_shift": -0.1,
        "num_envs": 8,
        "batch_size": 128,
        "utd_ratio": 2,
        "rnd_features": 32,
        "sac": {"learning_rate": 1e-3, "tau": 0.02, "target_critics": 1},
    }
