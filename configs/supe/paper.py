"""SUPE's published settings. Give --data and --config.env, and `reward_shift` for a maze."""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    return {
        "steps": 300_000,
        "pretrain": read_preset("configs/skills/paper.py"),
        "num_envs": 1,
        "updates_per_skill": 4,
        "utd_ratio": 20,
        "replay_capacity": 300_000,
        "sac": {"hidden_dims": [256, 256, 256], "critics": 10},
    }
