"""OPAL's skills from wandering in the medium point maze. Records its own data if that is missing."""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    wandering = read_preset("configs/bc/pointmaze_hindsight.py")
    data = {"datasets": wandering["data"]["datasets"], "state": ["state"]}
    return {
        "steps": 2_000,
        "data": data | {"n_action": 10, "batch_size": 128},
        "record": wandering["record"],
        "network": {
            "latent_size": 4,
            "recurrent_size": 16,
            "hidden_dims": [64, 64],
            "prior_dims": [64, 64],
        },
        "optimizer": {"learning_rate": 3e-3},
    }
