"""Soft actor-critic, for any penalty on the policy: its log density, or a divergence from a prior."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from pydantic import Field, PositiveFloat, PositiveInt

from trackway.config import Config
from trackway.errors import TrackwayError
from train.common.optimizer import Optimizer, TrainState
from train.online.replay import Transitions

# (actor weights, states, key) -> actions, the penalty of each, and further metrics
SampleActions = Callable[[Any, jax.Array, jax.Array], tuple[jax.Array, jax.Array, dict[str, Any]]]
Metrics = dict[str, jax.Array]


@dataclass(frozen=True)
class SACConfig(Config):
    hidden_dims: tuple[PositiveInt, ...] = (64, 64)
    critics: PositiveInt = 2
    target_critics: PositiveInt = 2  # A target is the least of this many, drawn at random.
    actor_value: Literal["mean", "min"] = "mean"  # of the critics
    layer_norm: bool = True
    leak: Annotated[float, Field(ge=0, lt=1)] = 0.0  # the critics' slope below zero
    critic_loss_scale: PositiveFloat = 1.0
    learning_rate: PositiveFloat = 3e-4
    discount: Annotated[float, Field(ge=0, le=1)] = 0.99
    tau: Annotated[float, Field(gt=0, le=1)] = 0.005
    initial_temperature: PositiveFloat = 0.05
    backup_entropy: bool = True  # put the penalty into the critics' target

    def __post_init__(self) -> None:
        if self.target_critics > self.critics:
            raise TrackwayError(
                f"`target_critics` is more than the {self.critics} critics. Lower it."
            )


class StateActionMLP(nn.Module):
    """An MLP of a state and an action."""

    hidden_dims: Sequence[int]
    size: int = 1
    layer_norm: bool = False
    leak: float = 0.0

    @nn.compact
    def __call__(self, state: jax.Array, action: jax.Array) -> jax.Array:
        features = jnp.concatenate([state, action], axis=-1)
        for layer, width in enumerate(self.hidden_dims):
            features = nn.Dense(width, name=f"layer_{layer}")(features)
            if self.layer_norm:
                features = nn.LayerNorm(name=f"norm_{layer}")(features)
            features = nn.leaky_relu(features, self.leak) if self.leak else nn.relu(features)
        return nn.Dense(self.size, name="output")(features)


class Agent(NamedTuple):
    actor: TrainState
    critic: TrainState
    target: Any
    log_temperature: TrainState


class SAC:
    def __init__(self, config: SACConfig) -> None:
        self._config, self.optimizer = config, Optimizer.adam(config.learning_rate)
        self._critic = StateActionMLP(config.hidden_dims, 1, config.layer_norm, config.leak)

    def init(self, key: jax.Array, actor: Any, like: Transitions) -> Agent:
        keys = jax.random.split(key, self._config.critics)
        critics = jax.vmap(lambda key: self._critic.init(key, like.state, like.action))(keys)
        log_temperature = jnp.float32(math.log(self._config.initial_temperature))
        target = jax.tree.map(jnp.copy, critics)
        start = self.optimizer.init
        return Agent(start(actor), start(critics), target, start(log_temperature))

    def values(self, critics: Any, state: jax.Array, action: jax.Array) -> jax.Array:
        """[critics, B]"""
        values: Any = jax.vmap(self._critic.apply, (0, None, None))(critics, state, action)
        return values[..., 0]

    def update_critic(
        self, agent: Agent, batch: Transitions, sample_actions: SampleActions, key: jax.Array
    ) -> tuple[Agent, Metrics]:
        config, (action_key, subset_key) = self._config, jax.random.split(key)
        next_action, penalty, _ = sample_actions(agent.actor.params, batch.next_state, action_key)
        target_critics = agent.target
        if config.target_critics < config.critics:
            subset = jax.random.choice(subset_key, config.critics, (config.target_critics,), False)
            target_critics = jax.tree.map(lambda leaf: leaf[subset], target_critics)
        next_q = self.values(target_critics, batch.next_state, next_action).min(axis=0)
        if config.backup_entropy:
            next_q -= jnp.exp(agent.log_temperature.params) * penalty
        # One discount for a whole skill, not one for each of its steps.
        target_q = batch.reward + config.discount * batch.mask * next_q

        def loss(params: Any) -> tuple[jax.Array, Metrics]:
            values = self.values(params, batch.state, batch.action)
            error = jnp.square(values - target_q).mean()
            return config.critic_loss_scale * error, {"q": values.mean()}

        critic, metrics = self.optimizer.apply_loss(agent.critic, loss, "critic")
        target = optax.incremental_update(critic.params, agent.target, config.tau)
        return agent._replace(critic=critic, target=target), metrics

    def update_actor(
        self,
        agent: Agent,
        state: jax.Array,
        sample_actions: SampleActions,
        key: jax.Array,
        target_penalty: Any,
    ) -> tuple[Agent, Metrics]:
        """The actor, and then the temperature, which rises while the penalty is above its target."""
        config, temperature = self._config, jnp.exp(agent.log_temperature.params)

        def actor_loss(params: Any) -> tuple[jax.Array, Metrics]:
            action, penalty, metrics = sample_actions(params, state, key)
            values = self.values(agent.critic.params, state, action)
            value = values.min(axis=0) if config.actor_value == "min" else values.mean(axis=0)
            return (temperature * penalty - value).mean(), metrics | {"penalty": penalty.mean()}

        actor, metrics = self.optimizer.apply_loss(agent.actor, actor_loss, "actor")
        slack = target_penalty - metrics.pop("penalty")
        log_temperature, tuning = self.optimizer.apply_loss(
            agent.log_temperature,
            lambda log: (jnp.exp(log) * slack, {"temperature": temperature}),
            "temperature",
        )
        return agent._replace(actor=actor, log_temperature=log_temperature), metrics | tuning
