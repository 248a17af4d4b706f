"""SPiRL's published settings for Kitchen, on the raw field `state`. Its maze has `beta` 0.01.

Unlike in the reference, training lasts a million updates and not a number of epochs, and layers have
Flax's default initialisation.
"""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    network = {"form": "spirl_open", "latent_size": 10, "recurrent_size": 128}
    return merged(
        read_preset("configs/skills/paper.py"),
        {
            "beta": 5e-4,
            "data": {"n_action": 10, "batch_size": 128},
            "network": network | {"hidden_dims": [128] * 6, "prior_dims": [128] * 7},
            "optimizer": {"kind": "radam", "learning_rate": 1e-3},
        },
    )
