"""The multiscale planner: Gaussians over state deltas, coarsest first, and then over the action."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from trackway.config import Config
from trackway.data.fields.structure import BatchSpec, columns_of
from trackway.policies.networks.interface import NetworkSpec
from trackway.policies.networks.layers import MLP, flat, gaussian_nll, normal_by_row
from trackway.registry import register_network

ACTOR = "actor"
# Without a floor, a constant dimension would drive its deviation to zero and the loss with it.
MIN_LOG_STD = -5.0


@dataclass(frozen=True)
class PlannerConfig(Config):
    hidden_dims: tuple[PositiveInt, ...] = (256, 256)
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    deterministic: bool = True  # act on the actor's mean, not on a sample
    # What the actor sees. None is everything, and no state fields leaves it the deltas alone.
    actor_fields: tuple[str, ...] | None = None
    actor_delta_fields: tuple[str, ...] | None = None
    kind: Literal["planner"] = "planner"
    # Classifier-free guidance of the first stage: it gives its mean without the goal, plus this
    # many times the difference that the goal makes.
    guidance: PositiveFloat = 1.0
    goal_dropout: Annotated[float, Field(gt=0, lt=1)] = 0.15  # the share trained without the goal


def stage_names(scales: tuple[int, ...]) -> list[str]:
    """In the order of training and of inference."""
    return [*(f"scale_{scale}" for scale in sorted(scales, reverse=True)), ACTOR]


class Gaussian(nn.Module):
    config: PlannerConfig
    width: int
    dtype: Any

    def setup(self) -> None:
        init = nn.initializers.orthogonal(math.sqrt(2))
        self.trunk = MLP(self.config.hidden_dims, self.config.dropout, self.dtype, init)
        self.mean = nn.Dense(self.width, kernel_init=init)
        self.free_log_std = self.param("log_std", nn.initializers.zeros, (self.width,))

    def __call__(self, inputs: list[jax.Array]) -> jax.Array:
        return self.mean(self.trunk(jnp.concatenate([flat(part) for part in inputs], axis=1)))

    def log_std(self) -> jax.Array:
        return jnp.maximum(self.free_log_std, MIN_LOG_STD)


class PlannerNetwork(nn.Module):
    config: PlannerConfig
    scales: tuple[int, ...]  # in the order that batches have them
    delta_width: int
    action_shape: tuple[int, int]
    actor_columns: tuple[tuple[int, ...], ...]  # of the state, the goal and the deltas
    dtype: Any = jnp.float32

    def setup(self) -> None:
        names = stage_names(self.scales)
        widths = [self.delta_width] * len(self.scales) + [math.prod(self.action_shape)]
        self.stages = [
            Gaussian(self.config, width, self.dtype, name=name)
            for name, width in zip(names, widths, strict=True)
        ]
        self.coarse_to_fine = np.argsort(self.scales)[::-1]

    def __call__(self, inputs: Mapping[str, Any], keys: jax.Array) -> dict[str, jax.Array]:
        """Chain the planners' means. `delta` [B, K, S] is the plan, normalised as in a batch."""
        deltas: list[jax.Array] = []
        for _ in self.scales:
            # Columns that this robot lacks were zeros in training, and no loss shaped them.
            deltas.append(inputs.get("delta_state_mask", True) * self._guided(inputs, deltas))
        actor, action = self.stages[-1], self._guided(inputs, deltas)
        if not self.config.deterministic:
            action += jnp.exp(actor.log_std()) * normal_by_row(keys, action.shape[1:])
        plan = {"delta": jnp.stack(deltas, 1)[:, self.coarse_to_fine.argsort()]} if deltas else {}
        return {"action": action.reshape(-1, *self.action_shape), **plan}

    def loss(self, batch: Mapping[str, Any], key: jax.Array, stage: int) -> tuple[Any, Any]:
        """One stage's summed negative log-likelihood, and the number of targets that it covers."""
        known = batch.get("delta_state_mask", True)
        deltas = []
        for earlier, index in enumerate(self.coarse_to_fine[:stage]):
            # As wrong as the planner that will supply it, and no more.
            true = batch["delta"][:, index]
            noise = jax.random.normal(jax.random.fold_in(key, earlier), true.shape)
            deviation = jax.lax.stop_gradient(jnp.exp(self.stages[earlier].log_std()))
            deltas.append(true + known * deviation * noise)
        if stage == len(self.scales):
            target, mask = batch["action"], batch["action_mask"]
        else:
            # A delta that was clamped is still a target: near the end, the plan is to stop there.
            target = batch["delta"][:, self.coarse_to_fine[stage], None]
            mask = jnp.ones_like(target[:, 0], bool) & known
            mask = (mask & batch["valid"][:, None] if "valid" in batch else mask)[:, None]
        model = self.stages[stage]
        has_goal: Any = True
        if self._is_guided(stage) and self.has_rng("dropout"):
            share = 1 - self.config.goal_dropout
            has_goal = jax.random.bernoulli(self.make_rng("dropout"), share, (len(target), 1))
        mean = model(self._inputs(batch, deltas, has_goal))
        losses = gaussian_nll(flat(jnp.where(mask, target, 0)), mean, model.log_std())
        return jnp.where(flat(mask), losses, 0).sum(), mask.any(axis=-1).sum()

    def _is_guided(self, stage: int) -> bool:
        return stage == 0 and self.config.guidance != 1

    def _guided(self, inputs: Mapping[str, Any], deltas: list[jax.Array]) -> jax.Array:
        """The mean of the stage that follows `deltas`, with any guidance."""
        model = self.stages[len(deltas)]
        mean = model(self._inputs(inputs, deltas))
        if not self._is_guided(len(deltas)):
            return mean
        unconditional = model(self._inputs(inputs, deltas, has_goal=False))
        return unconditional + self.config.guidance * (mean - unconditional)

    def _inputs(
        self, inputs: Mapping[str, Any], deltas: list[jax.Array], has_goal: Any = True
    ) -> list[jax.Array]:
        """What the stage that follows `deltas` sees."""
        state = inputs["observation"]["state"]
        goal = inputs["goal"]["state"] if "goal" in inputs else state[:, 0, :0]
        if len(deltas) == len(self.scales):
            of_state, of_goal, of_delta = (np.array(columns, int) for columns in self.actor_columns)
            state, goal = state[..., of_state], goal[:, of_goal]
            deltas = [delta[:, of_delta] for delta in deltas]
        if self._is_guided(len(deltas)):
            # With a flag, because zeros alone would be a goal at the data's centre.
            goal = has_goal * jnp.pad(goal, ((0, 0), (0, 1)), constant_values=1)
        return [state, goal, *deltas]


def actor_columns(config: PlannerConfig, structure: BatchSpec) -> tuple[tuple[int, ...], ...]:
    return (
        columns_of(structure.state, config.actor_fields),
        columns_of(structure.goal, config.actor_fields),
        columns_of(structure.delta, config.actor_delta_fields),
    )


@register_network("planner", PlannerConfig)
def build(config: PlannerConfig, spec: NetworkSpec, dtype: Any) -> PlannerNetwork:
    width, columns = sum(spec.structure.delta.values()), actor_columns(config, spec.structure)
    return PlannerNetwork(config, spec.scales, width, spec.action_shape, columns, dtype)
