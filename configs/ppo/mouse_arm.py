"""A mouse's forelimb, driven by nine muscles. Give --data CLIPS and --config.env.model=MJCF."""

from typing import Any


def get_config() -> dict[str, Any]:
    return {
        "steps": 1_500_000,
        "env": {
            "frame_rate": 200,
            "physics": {
                "timestep": 0.00125,
                "substeps": 2,
                "contacts": False,
                "iterations": 4,
                "line_search_iterations": 4,
            },
            "action_repeat": 2,
            "scales": [1, 3, 8],
            "bodies": ["ulna", "wrist_body"],
            "end_effectors": ["wrist_body"],
            # Reaches are quickest at their start, which episodes that began anywhere would seldom meet.
            "start_frames": 30,
            "reward": {
                "joints": {"sharpness": 2},
                "end_effectors": {"sharpness": 50_000, "weight": 0.25},  # The arm is 13 mm long.
                "action_cost": 0,
                "action_change_cost": 0.002,
            },
        },
        "learning_rate": 7e-4,
        "entropy_cost": 3e-3,
        "discount": 0.95,
        "reward_scale": 0.1,
    }
