"""Cloning with goals relabelled in hindsight: the baseline of configs/tseq/hindsight.py."""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset

ENV = "pointmaze-medium-v0"


def get_config() -> dict[str, Any]:
    config = merged(
        read_preset("configs/bc/pointmaze.py"),
        {
            "data": {"state": ["state"], "goal": {"horizon": 200}, "feed": "device"},
            "eval": {"env": ENV},
        },
    )
    config["data"]["datasets"] = {"pointmaze": {"path": "runs/data/pointmaze-medium-wander"}}
    config["record"] = {"pointmaze": {"env": ENV, "episodes": 250, "wander": 1000}}
    return config
