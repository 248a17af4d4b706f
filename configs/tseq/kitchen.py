"""The published settings for Kitchen. Name the subtask flags in `data.goal.fields`."""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    data = {"batch_size": 256, "normalize": {"action": "none"}, "goal": {"source": "final"}}
    network = {"deterministic": True, "dropout": 0.1}
    return merged(
        read_preset("configs/tseq/paper.py"), {"steps": 30_000, "data": data, "network": network}
    )
