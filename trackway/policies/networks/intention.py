"""The tracking policy: an encoder turns the reference into an intention, which a decoder acts on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import PositiveFloat, PositiveInt

from trackway.config import Config
from trackway.policies.networks.interface import NetworkSpec
from trackway.policies.networks.layers import Normal, normal_by_row
from trackway.registry import register_network

PROPRIOCEPTION, REFERENCE = "proprioception", "reference"


@dataclass(frozen=True)
class IntentionConfig(Config):
    encoder_dims: tuple[PositiveInt, ...] = (64, 64)
    decoder_dims: tuple[PositiveInt, ...] = (64, 64)
    value_dims: tuple[PositiveInt, ...] = (128, 128)
    latent_size: PositiveInt = 16
    # At 1 the noise drowns what a new encoder says, and the decoder is slow to start listening.
    initial_latent_std: PositiveFloat = 1.0
    # The published layers are "relu_norm". Small "swish" ones start nearly linear, and learn sooner.
    layers: Literal["relu_norm", "swish"] = "relu_norm"
    deterministic: bool = True  # act on the means of both the intention and the action
    kind: Literal["intention"] = "intention"

    acts_step_by_step: ClassVar[bool] = True


class _Stack(nn.Module):
    hidden_dims: Sequence[int]
    size: int
    layers: str
    layer_norm: bool = True

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        for layer, width in enumerate(self.hidden_dims):
            features = nn.Dense(width, name=f"layer_{layer}")(features)
            features = nn.swish(features) if self.layers == "swish" else nn.relu(features)
            if self.layer_norm and self.layers == "relu_norm":
                features = nn.LayerNorm(name=f"norm_{layer}")(features)
        # Normalised features are large, and an untrained policy should start near its range's middle.
        gain = 1.0 if self.layers == "swish" else 0.1
        init = nn.initializers.variance_scaling(gain, "fan_in", "truncated_normal")
        return nn.Dense(self.size, kernel_init=init, name="output")(features)


class TrackingNetwork(nn.Module):
    """What `trackway train ppo` trains. A subclass gives `distributions` and `value`.

    Both take a `state` [..., S]: the normalised proprioception followed by the normalised reference.
    Of its `config`, this class reads `latent_size` (0 if absent) and `deterministic` (true if absent).
    docs/tracking-parts.md has a whole one.
    """

    config: Any

    @property
    def latent_size(self) -> int:
        return getattr(self.config, "latent_size", 0)

    def distributions(
        self, state: jax.Array, latent_noise: jax.Array
    ) -> tuple[Normal | None, Normal]:
        """The distribution of the intention, if there is one, and that of the action before its tanh.

        `latent_noise` [..., latent_size] is standard normal, and draws the intention.
        """
        raise NotImplementedError

    def value(self, state: jax.Array) -> jax.Array:
        """The expected return [...]."""
        raise NotImplementedError

    def act(self, state: jax.Array, keys: jax.Array, deterministic: bool) -> jax.Array:
        """Actions [B, A] within ±1, from states [B, S] and a uint32 key for each."""
        spread = not deterministic
        _, action = self.distributions(state, spread * normal_by_row(keys, (self.latent_size,)))
        return jnp.tanh(action.shifted(spread * normal_by_row(keys, action.mean.shape[1:], draw=1)))

    def __call__(self, inputs: Mapping[str, Any], keys: jax.Array) -> dict[str, jax.Array]:
        state = inputs["observation"]["state"][:, 0]
        if self.is_initializing():
            self.value(state)
        deterministic = getattr(self.config, "deterministic", True)
        return {"action": self.act(state, keys, deterministic)[:, None]}


class IntentionNetwork(TrackingNetwork):
    """The built-in one: `encoder`, `decoder` and `critic`, each a stack of dense layers."""

    config: IntentionConfig
    proprioception_size: int
    action_size: int

    def setup(self) -> None:
        config = self.config
        self.encoder = _Stack(config.encoder_dims, 2 * config.latent_size, config.layers)
        self.decoder = _Stack(config.decoder_dims, 2 * self.action_size, config.layers)
        self.critic = _Stack(config.value_dims, 1, config.layers, layer_norm=False)

    def distributions(self, state: jax.Array, latent_noise: jax.Array) -> tuple[Normal, Normal]:
        proprioception, reference = jnp.split(state, [self.proprioception_size], axis=-1)
        mean, log_variance = jnp.split(self.encoder(reference), 2, axis=-1)
        intention = Normal(mean, log_variance / 2 + math.log(self.config.initial_latent_std))
        inputs = jnp.concatenate([intention.shifted(latent_noise), proprioception], axis=-1)
        centre, spread = jnp.split(self.decoder(inputs), 2, axis=-1)
        return intention, Normal(centre, jnp.log(nn.softplus(spread) + 0.001))

    def value(self, state: jax.Array) -> jax.Array:
        return self.critic(state)[..., 0]


@register_network("intention", IntentionConfig)
def build(config: IntentionConfig, spec: NetworkSpec, dtype: Any) -> IntentionNetwork:
    return IntentionNetwork(config, spec.structure.state[PROPRIOCEPTION], spec.action_shape[1])
