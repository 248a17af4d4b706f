"""AdamW on a warm-up and cosine schedule."""

from dataclasses import dataclass
from typing import Any

import jax
import optax
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from trackway.config import Config


@dataclass(frozen=True)
class OptimizerConfig(Config):
    learning_rate: PositiveFloat = 1e-3
    final_learning_rate: NonNegativeFloat = 1e-6
    warmup_steps: NonNegativeInt = 200  # at most a tenth of the run
    weight_decay: NonNegativeFloat = 1e-4


def make_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    warmup = min(config.warmup_steps, steps // 10)
    peak = config.learning_rate
    return optax.warmup_cosine_decay_schedule(
        peak / (warmup + 1), peak, warmup, steps, min(config.final_learning_rate, peak)
    )


def make_optimizer(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    def kernels(params: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

    return optax.adamw(make_schedule(config, steps), weight_decay=config.weight_decay, mask=kernels)
