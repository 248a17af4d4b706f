"""The large point maze, with actions kept for 2% of the episodes.

The planners learn where to go from states alone. The actor only has to follow their deltas, which
a few episodes teach it. Shown the position and the goal too, it would learn those episodes by heart.
"""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    config = merged(read_preset("configs/bc/pointmaze.py"), {"action_fraction": 0.02})
    config["network"]["actor_fields"] = []
    return config
