"""One flow-matching policy for two arms: three samples of Bridge to each of robomimic."""

from typing import Any

from trackway.flags import read_preset


def get_config() -> dict[str, Any]:
    return {
        "steps": 200_000,
        "data": read_preset("configs/mixtures/bridge_and_robomimic.py") | {"language": False},
        "network": {"encoder": {"kind": "resnet18"}, "hidden_dims": [], "head": {"kind": "flow"}},
        "optimizer": {"learning_rate": 2e-4, "warmup_steps": 1_000, "ema_decay": 0.999},
        "save_freq": 20_000,
    }
