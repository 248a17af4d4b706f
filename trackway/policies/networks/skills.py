"""The skill VAE, in OPAL's form and in SPiRL's: an encoder, a decoder and a learned prior."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import PositiveInt

from trackway.config import Config
from trackway.policies.networks.layers import MLP, Normal, flat

MOMENTS = "batch_moments"  # Where this collection is mutable, layers normalise by the batch.

_LOG_STD_RANGE = {"opal": (-20, 2), "spirl_open": (-10, 2), "spirl_closed": (-10, 2)}


@dataclass(frozen=True)
class SkillConfig(Config):
    form: Literal["opal", "spirl_open", "spirl_closed"] = "opal"
    latent_size: PositiveInt = 8
    recurrent_size: PositiveInt = 64
    hidden_dims: tuple[PositiveInt, ...] = (128, 128)  # the decoder, and OPAL's state encoder
    prior_dims: tuple[PositiveInt, ...] = (128, 128)


class BatchNorm(nn.Module):
    """Keeps its running moments among the weights, where no gradient reaches them.

    A policy is then one tree, and any use but pretraining finds the normalisation frozen.
    """

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        zeros, ones, shape = nn.initializers.zeros, nn.initializers.ones, features.shape[-1:]
        running = self.param("mean", zeros, shape), self.param("variance", ones, shape)
        mean, variance = jax.lax.stop_gradient(running)
        if self.is_mutable_collection(MOMENTS) and not self.is_initializing():
            rows = features.reshape(-1, *shape)
            mean, variance = rows.mean(axis=0), rows.var(axis=0)
            self.put_variable(MOMENTS, "mean", mean)
            self.put_variable(MOMENTS, "variance", variance)
        standard = (features - mean) * jax.lax.rsqrt(variance + 1e-5)
        return standard * self.param("scale", ones, shape) + self.param("bias", zeros, shape)


class GaussianMLP(nn.Module):
    hidden_dims: Sequence[int]
    size: int
    form: str = "opal"  # SPiRL's have batch norm and leaky units.
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, features: jax.Array) -> Normal:
        for layer, width in enumerate(self.hidden_dims):
            features = nn.Dense(width, dtype=self.dtype, name=f"layer_{layer}")(features)
            if self.form == "opal":
                features = nn.relu(features)
            else:
                features = nn.leaky_relu(BatchNorm(name=f"norm_{layer}")(features), 0.2)
        mean, log_std = jnp.split(nn.Dense(2 * self.size, name="output")(features), 2, axis=-1)
        return Normal(mean, jnp.clip(log_std, *_LOG_STD_RANGE[self.form]))


class Encoder(nn.Module):
    config: SkillConfig
    dtype: Any

    @nn.compact
    def __call__(self, states: jax.Array, actions: jax.Array) -> Normal:
        """States and actions [B, H, ...] to the posterior over skills."""
        config = self.config
        if config.form != "opal":
            closed = config.form == "spirl_closed"
            cell = nn.OptimizedLSTMCell(config.recurrent_size, name="lstm")
            outputs: Any = nn.RNN(cell)(
                jnp.concatenate([actions, states], -1) if closed else actions
            )
            return GaussianMLP((), config.latent_size, config.form, name="head")(outputs[:, -1])
        embedded = MLP(config.hidden_dims, dtype=self.dtype, name="states")(states)
        outputs = jnp.concatenate([embedded, actions], axis=-1)
        for layer in range(2):
            gru = functools.partial(nn.GRUCell, config.recurrent_size)
            forward: Any = nn.RNN(gru(name=f"forward_{layer}"))
            backward: Any = nn.RNN(gru(name=f"backward_{layer}"), reverse=True, keep_order=True)
            outputs = jnp.concatenate([forward(outputs), backward(outputs)], axis=-1)
        head = nn.Dense(2 * config.latent_size, name="head")
        mean, log_variance = jnp.split(head(flat(outputs)), 2, axis=-1)
        return Normal(mean, log_variance / 2)


class OpenLoopDecoder(nn.Module):
    """An LSTM that is fed the skill and its own last action."""

    recurrent_size: int
    action_shape: tuple[int, int]

    @nn.compact
    def __call__(self, skills: jax.Array) -> jax.Array:
        def step(module: nn.Module, carry: Any, _: None) -> tuple[Any, jax.Array]:
            cell = nn.OptimizedLSTMCell(self.recurrent_size, name="lstm", parent=module)
            memory, output = cell(carry[0], jnp.concatenate([skills, carry[1]], axis=1))
            action = nn.Dense(self.action_shape[1], name="output", parent=module)(output)
            return (memory, action), action

        start = jnp.split(nn.Dense(2 * self.recurrent_size, name="start")(skills), 2, axis=1)
        loop = nn.scan(
            step,
            variable_broadcast="params",
            split_rngs={"params": False},
            length=self.action_shape[0],
            out_axes=1,
        )
        return loop(self, (tuple(start), jnp.zeros((len(skills), self.action_shape[1]))), None)[1]


class SkillVAE(nn.Module):
    config: SkillConfig
    action_shape: tuple[int, int]  # (H, A)
    dtype: Any = jnp.float32

    def setup(self) -> None:
        config = self.config
        self.encoder = Encoder(config, self.dtype)
        self.prior = GaussianMLP(config.prior_dims, config.latent_size, config.form, self.dtype)
        self.decoder: Any = (
            OpenLoopDecoder(config.recurrent_size, self.action_shape)
            if config.form == "spirl_open"
            else GaussianMLP(config.hidden_dims, self.action_shape[1], config.form, self.dtype)
        )

    def __call__(
        self, states: jax.Array, actions: jax.Array, noise: jax.Array
    ) -> tuple[Normal, Normal, jax.Array, Normal]:
        """The posterior, the prior, a skill from the posterior, and the actions that it gives."""
        posterior = self.encoder(states, actions)
        skills = posterior.shifted(noise)
        return posterior, self.prior(states[:, 0]), skills, self.decode(states, skills)

    def decode(self, states: jax.Array, skills: jax.Array) -> Normal:
        """An action for each of `states` [B, T, S]; or, in an open loop, all H whatever they are.

        SPiRL's decoders give a mean alone, which is scored with unit deviation.
        """
        if self.config.form == "spirl_open":
            means = self.decoder(skills)
        else:
            held = jnp.broadcast_to(skills[:, None], (*states.shape[:2], skills.shape[1]))
            actions = self.decoder(jnp.concatenate([states, held], axis=-1))
            if self.config.form == "opal":
                return actions
            means = actions.mean
        return Normal(means, jnp.zeros_like(means))
