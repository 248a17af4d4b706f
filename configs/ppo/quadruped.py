"""A free base, with no outside data: the built-in quadruped tracks trots that it records itself."""

from typing import Any


def get_config() -> dict[str, Any]:
    return {
        "steps": 320_000,
        "data": {"datasets": {"trots": {"path": "runs/data/quadruped"}}},
        "record": {"trots": {"env": "quadruped", "episodes": 100, "val_fraction": 0.1}},
        "env": {
            "model": "quadruped",
            "physics": {"substeps": 4},
            "scales": [1, 2, 5],
            "bodies": [
                f"{end}_{side}_shin" for end in ("front", "hind") for side in ("left", "right")
            ],
            # The published sharpnesses suit a body a few centimetres long.
            "reward": {
                "root_position": {"sharpness": 30},
                "joints": {"sharpness": 2},
                "end_effectors": {"sharpness": 10},
            },
            "termination": {"height": [0.1, 0.5], "root_position": 0.09},
            "randomization": {"mass": [0.9, 1.1], "friction": [0.8, 1.2]},
        },
        "network": {"layers": "swish", "initial_latent_std": 0.05},
        # At 0.95 the value's errors drown an action's effect. docs/benchmarks.md has the figures.
        "discount": 0.9,
        "learning_rate": 3e-3,
        "schedule": "cosine",
        "reward_scale": 0.1,
    }
