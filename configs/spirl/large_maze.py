"""SPiRL on the task and the data of configs/supe/large_maze.py.

Only the prior can find the reward, so it acts alone for long. Its skills must follow corridors round
their bends, which takes a deeper decoder, and enter dead ends, which takes a lower `beta`.
Even so it arrives in only about one episode in a hundred, so the run is twice as long as SUPE's.
"""

from typing import Any

from trackway.config import merged
from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    supe = read_preset("configs/supe/large_maze.py")
    task = {key: supe[key] for key in ("env", "data", "record", "eval_freq")}
    skills = {
        "steps": 4_000,
        "beta": 0.005,
        "data": {"n_action": 20},
        "network": {"hidden_dims": [64, 64, 64]},
        "optimizer": {"kind": "muon", "learning_rate": 1e-2},
    }
    changes = {"steps": 500_000, "pretrain": skills, "warmup_skills": 5_000}
    return merged(read_preset("configs/spirl/pointmaze.py") | task, changes)
