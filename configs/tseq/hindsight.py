"""The medium point maze, learned from wandering with goals relabelled in hindsight."""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    return merged(
        read_preset("configs/bc/pointmaze_hindsight.py"),
        {"steps": 5_000, "data": {"scales": [32]}, "network": {"guidance": 3.0}},
    )
