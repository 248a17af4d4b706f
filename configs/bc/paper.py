"""openx's robomimic recipe for any dataset with state and actions. Name its cameras in `data.images`.

It differs from the reference as robomimic.py does. Also, since it cannot know a dataset's fields, it
sees every numeric observation, and maps all of the action to ±1, where the reference leaves the
gripper raw. Name your fields in the dataset's `state` and `action`, as robomimic.py does.
"""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    config = read_preset("configs/bc/robomimic.py")
    data = {key: config["data"][key] for key in ("batch_size", "n_obs", "n_action", "augment")}
    return config | {"data": data | {"normalize": {"observation": "none", "action": "bounds"}}}
