"""OPAL's settings as SUPE publishes them for AntMaze and Kitchen.

The skills see the raw field `state`, and no stored goal. For other data, name its fields in
`data.state`. On OGBench, SUPE has `recurrent_size` 512 and three layers of 512 in each MLP.

Unlike in the reference, batches are drawn without replacement, and layers have Flax's default
initialisation.
"""

from typing import Any


def get_config() -> dict[str, Any]:
    return {
        "steps": 1_000_000,
        "save_freq": 100_000,
        "beta": 0.1,
        "data": {"state": ["state"], "normalize": "none", "n_action": 4, "batch_size": 256},
        "network": {
            "form": "opal",
            "latent_size": 8,
            "recurrent_size": 256,
            "hidden_dims": [256, 256],
            "prior_dims": [256, 256],
        },
        "optimizer": {"learning_rate": 3e-4, "schedule": "constant", "warmup_steps": 0},
    }
