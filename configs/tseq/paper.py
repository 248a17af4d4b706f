"""The published settings, which are those of D4RL's AntMaze. It needs a GPU.

Every stage sees the ant's `state` and the recorded `goal`, so convert the file with these flags:

    --observation observations,infos/goal --config.rename.infos/goal=goal
    --config.options.preset=antmaze

For other data, name its fields in the dataset's `state` and in `data.delta_fields`.

Unlike in the reference, a log deviation cannot fall below -5, batches are drawn without
replacement, and no simulator is named: set `eval.env`, and `eval.score_range` for D4RL's score.
"""

from typing import Any


def get_config() -> dict[str, Any]:
    dataset = {"path": "data/antmaze", "state": {"state": "state", "goal": "goal"}}
    return {
        "steps": 20_000,
        "action_fraction": 1.0,
        "data": {
            "datasets": {"antmaze": dataset},
            "scales": [32],
            "delta_fields": ["goal", "state"],
            "batch_size": 16_384,
            "n_obs": 1,
            "n_action": 1,
            "normalize": "none",
        },
        "network": {
            "hidden_dims": [1024, 1024],
            "dropout": 0.0,
            "deterministic": False,
            "guidance": 1.0,
            "actor_fields": None,
            "actor_delta_fields": None,
        },
        "optimizer": {
            "kind": "adam",
            "learning_rate": 1e-3,
            "schedule": "cosine",
            "warmup_steps": 0,
            "final_learning_rate": 0,
            "weight_decay": 0,
            "clip_gradient": None,
            "ema_decay": 0,
        },
        "precision": "float32",
        "log_freq": 100,
        "eval": {"episodes": 100, "parallel": 100},
    }
