"""The planner on the data of configs/bc/ogbench.py, sized for two cores.

Most goals drawn from anywhere later in an episode say nothing of the next move, so the mean plan is
mostly the data's drift. So it draws nearer goals, geometrically, and guidance takes away the drift
that is left.
"""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    changes = {
        "steps": 10_000,
        "data": {"scales": [32], "goal": {"discount": 0.99}},
        "network": {"guidance": 3.0},
    }
    return merged(read_preset("configs/bc/ogbench.py"), changes)
