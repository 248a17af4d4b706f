"""SPiRL on the task and the data of configs/supe/large_maze.py."""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    supe = read_preset("configs/supe/large_maze.py")
    task = {key: supe[key] for key in ("steps", "env", "data", "record", "eval_freq")}
    return read_preset("configs/spirl/pointmaze.py") | task
