"""GCIQL's networks: an actor, which is the policy, and the MLP of its value and its critics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import PositiveFloat, PositiveInt

from trackway.config import Config
from trackway.policies.networks.interface import NetworkSpec
from trackway.policies.networks.layers import flat
from trackway.registry import register_network


@dataclass(frozen=True)
class GCIQLNetworkConfig(Config):
    """The hidden layers of the actor, and of the value and each critic."""

    actor_dims: tuple[PositiveInt, ...] = (256, 256, 256)
    value_dims: tuple[PositiveInt, ...] = (256, 256, 256)
    kind: Literal["gciql"] = "gciql"
    frequencies: tuple[PositiveFloat, ...] = ()  # of Fourier features of the state and the goal


class GeluMLP(nn.Module):
    """Maps a state, a goal and any action, each [B, ...], to [B, size]."""

    hidden_dims: Sequence[int]
    size: int = 1
    layer_norm: bool = False
    output_scale: float = 1.0  # of the last layer's initial variance
    dtype: Any = jnp.float32
    frequencies: Sequence[float] = ()

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        # Without waves, a small network's values leak through thin walls.
        angles = [flat(part) * frequency for part in inputs[:2] for frequency in self.frequencies]
        waves = (*map(jnp.sin, angles), *map(jnp.cos, angles))
        features = jnp.concatenate([flat(part) for part in (*inputs, *waves)], axis=1)
        for layer, width in enumerate(self.hidden_dims):
            # bfloat16 could not tell a state from the next one.
            dtype = self.dtype if layer else jnp.float32
            dense = nn.Dense(width, dtype=dtype, kernel_init=_glorot(1.0), name=f"layer_{layer}")
            features = nn.gelu(dense(features))
            if self.layer_norm:
                features = nn.LayerNorm(name=f"norm_{layer}")(features)
        return nn.Dense(self.size, kernel_init=_glorot(self.output_scale), name="output")(features)


class Actor(nn.Module):
    """A Gaussian of unit deviation over one action, given the state and the goal. It acts on its mean."""

    config: GCIQLNetworkConfig
    action_size: int
    dtype: Any = jnp.float32

    def __call__(self, inputs: Mapping[str, Any], keys: Any = None) -> dict[str, jax.Array]:
        mean = self.mean(inputs["observation"]["state"], inputs["goal"]["state"])
        return {"action": jnp.clip(mean, -1, 1)[:, None]}

    @nn.compact
    def mean(self, state: jax.Array, goal: jax.Array) -> jax.Array:
        """[B, A], not clipped."""
        dims, frequencies = self.config.actor_dims, self.config.frequencies
        mlp = GeluMLP(dims, self.action_size, False, 0.01, self.dtype, frequencies, name="mlp")
        return mlp(state, goal)


@register_network("gciql", GCIQLNetworkConfig)
def build(config: GCIQLNetworkConfig, spec: NetworkSpec, dtype: Any) -> Actor:
    return Actor(config, spec.action_shape[1], dtype)


def _glorot(scale: float) -> Any:
    return nn.initializers.variance_scaling(scale, "fan_avg", "uniform")
