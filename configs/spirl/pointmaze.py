"""SPiRL on the task and the data of configs/supe/pointmaze.py.

Until it first meets the reward, SPiRL explores with its prior alone, so the prior must find the goal
often. Long skills in few dimensions carry it further.
"""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    supe = read_preset("configs/supe/pointmaze.py")
    skills = {"network": {"latent_size": 2}, "data": {"n_action": 40, "batch_size": 64}}
    return {key: supe[key] for key in ("env", "data", "record")} | {
        "steps": 300_000,
        "log_freq": 5_000,
        "eval_freq": 50_000,
        "pretrain": merged(supe["pretrain"], skills),
        "reward_scale": 100.0,
        "num_envs": 32,
        "batch_size": 128,
        "updates_per_skill": 2,
        "warmup_skills": 1_000,
        "divergence": "analytic",
        "sac": {"learning_rate": 1e-3, "tau": 0.02},
    }
