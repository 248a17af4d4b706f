"""AdamW, RAdam or Muon with a warm-up and a schedule, clipping and weight averaging."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from trackway.config import Config


@dataclass(frozen=True)
class OptimizerConfig(Config):
    kind: Literal["adam", "radam", "muon"] = "adam"
    learning_rate: PositiveFloat = 1e-3
    schedule: Literal["cosine", "constant", "inverse_sqrt"] = "cosine"
    final_learning_rate: NonNegativeFloat = 1e-6
    warmup_steps: NonNegativeInt = 200  # at most a tenth of the run
    weight_decay: NonNegativeFloat = 1e-4
    clip_gradient: PositiveFloat | None = None  # the largest global norm
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0.0  # above 0, the policy is the average
    timescale: PositiveInt = 10_000  # of `inverse_sqrt`, in steps


def make_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The learning rate at each step of a run of `steps`.

    It rises in a line to its peak. Then it follows a cosine to `final_learning_rate`, stays
    constant, or with `inverse_sqrt` is peak / sqrt(1 + t / timescale) at t steps after the warm-up.
    """
    warmup = min(config.warmup_steps, steps // 10)
    peak = config.learning_rate
    if config.schedule == "inverse_sqrt":
        rise = optax.linear_schedule(peak / (warmup + 1), peak, warmup)
        return optax.join_schedules(
            [rise, lambda step: peak / jnp.sqrt(1 + jnp.maximum(step, 0) / config.timescale)],
            [warmup],
        )
    final = peak if config.schedule == "constant" else min(config.final_learning_rate, peak)
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps, final)


class TrainState(NamedTuple):
    """Weights, and all that training them needs."""

    step: Any
    params: Any
    optimizer: Any
    average: Any  # None without weight averaging

    @property
    def inference_params(self) -> Any:
        return self.params if self.average is None else self.average


class Optimizer:
    """`rates` is a tree like the weights, of factors on the learning rate.

    Weights whose factor is 0 are frozen: they get no gradient and no state, and keep every bit.
    """

    def __init__(self, config: OptimizerConfig, steps: int, rates: Any = None) -> None:
        self._rates = rates
        self._decay, self._schedule = config.ema_decay, make_schedule(config, steps)
        limit, decay = config.clip_gradient, config.weight_decay
        self._transform = optax.chain(
            optax.clip_by_global_norm(limit) if limit else optax.identity(),
            _direction(config.kind),
            optax.add_decayed_weights(decay, _kernels) if decay else optax.identity(),
            optax.scale_by_learning_rate(self._schedule),
        )

    @classmethod
    def adam(cls, rate: float, clip_gradient: float | None = None) -> "Optimizer":
        """Plain Adam at a constant rate."""
        plain = OptimizerConfig(
            "adam", rate, "constant", weight_decay=0, clip_gradient=clip_gradient
        )
        return cls(plain, steps=1)

    def init(self, params: Any) -> TrainState:
        average = jax.tree.map(jnp.copy, params) if self._decay else None
        return TrainState(
            jnp.int32(0), params, self._transform.init(self._trained(params)), average
        )

    def apply_loss(
        self,
        state: TrainState,
        loss: Callable[[Any], tuple[jax.Array, dict[str, Any]]],
        name: str = "",
    ) -> tuple[TrainState, dict[str, Any]]:
        """One update. `loss(params)` gives the loss and any further metrics.

        Where a trainer has several losses, `name` tells their metrics apart.
        """
        trained, average = self._trained(state.params), None
        (value, metrics), gradients = jax.value_and_grad(
            lambda trained: loss(_filled(trained, state.params)), has_aux=True
        )(trained)
        changes, optimizer = self._transform.update(gradients, state.optimizer, trained)
        if self._rates is not None:
            changes = jax.tree.map(jnp.multiply, changes, self._trained(self._rates))
        trained = optax.apply_updates(trained, changes)
        params = _filled(trained, state.params)
        if self._decay:
            # The memory starts short, or the random initial weights would linger in a brief run.
            decay = jnp.minimum(self._decay, (1 + state.step) / (10 + state.step))
            average = optax.incremental_update(trained, self._trained(state.average), 1 - decay)
            average = _filled(average, state.average)
        summary = {"loss": value, "gradient_norm": optax.tree.norm(gradients)}
        if name:
            summary = {f"{name}_{key}": item for key, item in summary.items()}
        else:
            summary["learning_rate"] = self._schedule(state.step)
        return TrainState(state.step + 1, params, optimizer, average), summary | metrics

    def _trained(self, params: Any) -> Any:
        """With None for each frozen array."""
        if self._rates is None:
            return params
        return jax.tree.map(lambda rate, array: array if rate else None, self._rates, params)


def _filled(trained: Any, params: Any) -> Any:
    return jax.tree.map(lambda old, new: old if new is None else new, params, trained)


def _direction(kind: str) -> optax.GradientTransformation:
    if kind != "muon":
        return optax.scale_by_radam() if kind == "radam" else optax.scale_by_adam()
    # Muon takes dense layers and leaves the rest to Adam. Its steps are sized like Adam's, so both
    # share one learning rate. This undoes the sign of the rate that it applies by itself.
    muon = optax.contrib.muon(1.0, ns_steps=4, consistent_rms=0.2)
    return optax.chain(muon, optax.scale(-1.0))


def _kernels(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)
