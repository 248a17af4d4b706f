"""Small parts that several networks use."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from trackway.data.sampling import mixing

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Normal(NamedTuple):
    """A diagonal Gaussian."""

    mean: jax.Array
    log_std: jax.Array

    @classmethod
    def standard(cls, shape: tuple[int, ...] = ()) -> "Normal":
        return cls(jnp.zeros(shape), jnp.zeros(shape))

    @property
    def entropy(self) -> jax.Array:
        """Of each dimension."""
        return self.log_std + _HALF_LOG_TAU + 0.5

    def shifted(self, noise: jax.Array) -> jax.Array:
        """The sample that standard `noise` gives."""
        return self.mean + jnp.exp(self.log_std) * noise

    def sample(self, key: jax.Array) -> jax.Array:
        return self.shifted(jax.random.normal(key, self.mean.shape))

    def divergence_from(self, other: "Normal") -> jax.Array:
        """KL(self ‖ other) of each dimension."""
        log_ratio = self.log_std - other.log_std
        gap = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return 0.5 * (jnp.exp(2 * log_ratio) + jnp.square(gap) - 1) - log_ratio


class MLP(nn.Module):
    """Hidden layers alone, so the output is activated."""

    hidden_dims: Sequence[int]
    dropout: float = 0.0
    dtype: Any = jnp.float32
    kernel_init: Callable[..., Any] = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        for layer, width in enumerate(self.hidden_dims):
            dense = nn.Dense(
                width, dtype=self.dtype, kernel_init=self.kernel_init, name=f"layer_{layer}"
            )
            features = dropout(self, nn.relu(dense(features)), self.dropout)
        return features


def dropout(module: nn.Module, features: jax.Array, rate: float) -> jax.Array:
    """Active only in training, which is the one caller that supplies a "dropout" key."""
    if not (rate and module.has_rng("dropout")) or module.is_initializing():
        return features
    kept = jax.random.bernoulli(module.make_rng("dropout"), 1 - rate, features.shape)
    return jnp.where(kept, features / (1 - rate), 0)


def convolved(
    maps: jax.Array,
    width: int,
    size: int,
    stride: int,
    pads: Any,
    dtype: Any,
    use_bias: bool = False,
) -> jax.Array:
    """[N, ..., C] by a kernel of `size` along each padded axis. It is the calling module's `conv`."""
    kernel = (size,) * len(pads)
    if min(maps.shape[1:-1]) < size:  # XLA would take this 50 times slower on a CPU.
        maps, pads = jax.lax.optimization_barrier(jnp.pad(maps, [(0, 0), *pads, (0, 0)])), "VALID"
    return nn.Conv(width, kernel, stride, pads, use_bias=use_bias, dtype=dtype, name="conv")(maps)


def flat(values: jax.Array) -> jax.Array:
    """[B, ...] to [B, N], also where N is 0."""
    return values.reshape(len(values), math.prod(values.shape[1:]))


def uniform_by_row(keys: jax.Array, shape: Sequence[int], draw: Any = 0) -> jax.Array:
    """Noise [B, *shape] in (0, 1) from a uint32 key for each row.

    No episode depends on those beside it, and a saved policy acts alike under every JAX release.
    """
    row_keys = mixing.fold(jnp.asarray(keys), jnp.asarray(draw, jnp.uint32))[:, None]
    values = mixing.uniform(row_keys, jnp.arange(math.prod(shape)), jnp)
    return jnp.maximum(values, 2**-25).reshape(len(keys), *shape)


def normal_by_row(keys: jax.Array, shape: Sequence[int], draw: Any = 0) -> jax.Array:
    return jax.scipy.special.ndtri(uniform_by_row(keys, shape, draw))


def gaussian_nll(values: jax.Array, mean: jax.Array, log_std: jax.Array) -> jax.Array:
    """The negative log density of each dimension."""
    return 0.5 * jnp.square((values - mean) * jnp.exp(-log_std)) + log_std + _HALF_LOG_TAU


def log_tanh_slope(values: jax.Array) -> jax.Array:
    """log(1 - tanh²), written so that it does not overflow."""
    return 2 * (math.log(2) - values - nn.softplus(-2 * values))
