"""The published recipe for any dataset with state and actions. Name its cameras in `data.images`."""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    config = read_preset("configs/bc/robomimic.py")
    return config | {"data": {key: config["data"][key] for key in ("n_obs", "n_action", "augment")}}
