"""Goal-reaching by force in the large point maze: the baseline of configs/tseq/few_actions.py."""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset

ENV = "pointmaze-large-inertia-v0"


def get_config() -> dict[str, Any]:
    return merged(
        read_preset("configs/bc/pointmaze.py"),
        {
            "data": {
                "datasets": {"pointmaze": {"path": "runs/data/pointmaze_large_inertia"}},
                "feed": "device",
            },
            "record": {"pointmaze": {"env": ENV}},
            "eval": {"env": ENV},
        },
    )
