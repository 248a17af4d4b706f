"""SUPE's published settings for AntMaze. Give --data and --config.env.

Observations are raw and hold no goal, as configs/skills/paper.py has them. Their scale sets the size
of the RND bonus. The published mazes pay -1 until the goal: add --config.env.sparse_reward=true, and
then give the id as --config.env.env.

Kitchen has `relabel` pred, `sac.target_critics` 2, `sac.initial_temperature` 1 and
`start_models` 5,000. OGBench has three layers of 512 in SAC.

Unlike in the reference, an episode that ends within a skill earns only its own steps, at most a
million offline windows are kept, and layers have Flax's default initialisation. Offline
skills get the least reward met online or in the data, where the reference looks at the data alone.
"""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    return {
        "steps": 300_000,
        "pretrain": read_preset("configs/skills/paper.py"),
        "num_envs": 1,
        "start_training": 5_000,
        "updates_per_skill": 4,
        "utd_ratio": 20,
        "batch_size": 256,
        "offline_ratio": 0.5,
        "relabel": "min",
        "replay_capacity": 300_000,
        "sac": {"hidden_dims": [256, 256, 256], "critics": 10, "target_critics": 1},
    }
