"""The published settings for D4RL's Adroit, conditioned on the return to go. Set `eval.target_return`.

The published targets are the returns that score 70 on `cloned` data and 140 on `expert` data.

It differs from the reference as paper.py does. Also, standardising adds no 1e-4 to the deviation,
and door-expert keeps its return to go, which the reference drops.
"""

from typing import Any

from trackway.config import merged
from trackway.data.transforms import RETURN_TO_GO, add_return_to_go
from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    fields = {"state": "state", RETURN_TO_GO: RETURN_TO_GO}
    data = {"delta_fields": sorted(fields), "normalize": {"default": "gaussian", "action": "none"}}
    changes = {"steps": 5_000, "data": data, "network": {"deterministic": True}}
    config = merged(read_preset("configs/tseq/paper.py"), changes)
    dataset = {"path": "data/adroit", "transform": add_return_to_go, "state": fields}
    config["data"]["datasets"] = {"adroit": dataset}
    return config
