"""Goal-reaching in OGBench's large point maze. Records its own data if that is missing."""

from typing import Any

ENV = "pointmaze-large-v0"


def get_config() -> dict[str, Any]:
    return {
        "steps": 15_000,
        "data": {"datasets": {"pointmaze": {"path": "runs/data/pointmaze-large"}}},
        "record": {"pointmaze": {"env": ENV}},
        "eval": {"env": ENV, "episodes": 25},
    }
