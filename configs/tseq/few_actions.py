"""The large point maze with inertia, and actions kept for 2% of the episodes.

The planners learn where to go from states alone. The actor has to find the force that follows their
deltas, which a few episodes teach it. Shown the position and the goal too, it would learn those
episodes by heart.
"""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    changes = {
        "action_fraction": 0.02,
        "data": {"scales": [4, 16], "delta_fields": ["state"]},
        "network": {"actor_fields": ["velocity"]},
    }
    return merged(read_preset("configs/bc/pointmaze_inertia.py"), changes)
