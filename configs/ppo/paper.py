"""The published rodent run. Give --data and --config.env.model; it needs a GPU."""

from typing import Any


def get_config() -> dict[str, Any]:
    layers = dict.fromkeys(("encoder_dims", "decoder_dims", "value_dims"), (512, 512))
    return {
        "steps": 3_000_000_000,
        "log_freq": 1_000_000,
        "save_freq": 50_000_000,
        "eval_freq": 50_000_000,
        "network": layers | {"latent_size": 60},
        "env": {
            "physics": {"timestep": 0.002, "substeps": 5},  # control at 100 Hz
            "episode_length": 390,
            "start_frames": 44,
            "termination": {"height": [0.0325, 0.5]},
        },
        "unroll_length": 20,
        "batch_size": 128,
        "learning_rate": 1e-4,
        "clip_gradient": None,
        "discount": 0.95,
        "entropy_cost": 1e-2,
        "kl_weight": 1e-4,
    }
