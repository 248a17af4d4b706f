"""SPiRL on the task and the data of configs/supe/pointmaze.py."""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    supe = read_preset("configs/supe/pointmaze.py")
    skills = {"network": {"recurrent_size": 32}, "data": {"n_action": 20}}
    return {key: supe[key] for key in ("env", "data", "record", "eval_freq")} | {
        "steps": 200_000,
        "log_freq": 5_000,
        "pretrain": merged(supe["pretrain"], skills),
        "reward_scale": 100.0,
        "num_envs": 16,
        "batch_size": 128,
        "warmup_skills": 2_500,
        "divergence": "analytic",
        "sac": {"learning_rate": 1e-3, "tau": 0.02},
    }
