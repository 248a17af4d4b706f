"""The published settings for Adroit, conditioned on the return to go. Set `eval.target_return`."""

from typing import Any

from trackway.config import merged
from trackway.data.transforms import add_return_to_go
from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    dataset = {"path": "data/adroit", "transform": add_return_to_go}
    data = {"datasets": {"adroit": dataset}, "normalize": {"action": "none"}}
    changes = {"steps": 5_000, "data": data, "network": {"deterministic": True}}
    return merged(read_preset("configs/tseq/paper.py"), changes)
