"""SPiRL's published settings for Kitchen. Its maze has a `target_divergence` of 1.

Give --data and --config.env. Kitchen's episodes last 280 steps, which the environment must enforce.

Unlike in the reference, a time limit does not stop bootstrapping, one process collects and learns,
each evaluation plays ten episodes, and the critics have Flax's default initialisation.
"""

from typing import Any

from trackway.flags import read_preset

EPOCH = 100_000


def get_config() -> dict[str, Any]:
    return {
        "steps": 15 * EPOCH,
        "eval_freq": EPOCH,
        "save_freq": EPOCH,
        "pretrain": read_preset("configs/skills/spirl_paper.py"),
        "num_envs": 1,
        "target_divergence": 5.0,
        "replay_capacity": 1_000_000,
        "sac": {"hidden_dims": [256] * 6},
    }
