"""Networks that map (features [B, F], noisy actions [B, T, A], time [B]) to [B, T, A]."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import Field, PositiveInt

from trackway.config import Config
from trackway.policies.networks.layers import convolved, dropout, flat

_UNET_KERNEL, _UNET_GROUPS, _UNET_TIME_WIDTH, MLP_TIME_WIDTH = 5, 8, 128, 64


@dataclass(frozen=True)
class DenoiserConfig(Config):
    kind: Literal["mlp", "unet"] = "mlp"
    width: PositiveInt = 256
    blocks: PositiveInt = 3
    expansion: PositiveInt = 4
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    channels: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (256, 512, 1024)  # unet


class ResidualMLP(nn.Module):
    config: DenoiserConfig
    dtype: Any

    @nn.compact
    def __call__(self, features: jax.Array, actions: jax.Array, time: jax.Array) -> jax.Array:
        config, dtype = self.config, self.dtype
        inputs = jnp.concatenate([features, flat(actions), _sinusoids(time, MLP_TIME_WIDTH)], 1)
        hidden = nn.Dense(config.width, name="input")(inputs)
        for block in range(config.blocks):
            branch = dropout(self, nn.LayerNorm(name=f"norm_{block}")(hidden), config.dropout)
            branch = nn.Dense(config.width * config.expansion, dtype=dtype, name=f"in_{block}")(
                branch
            )
            hidden += nn.Dense(config.width, dtype=dtype, name=f"out_{block}")(nn.swish(branch))
        output = nn.Dense(math.prod(actions.shape[1:]), name="output")
        return output(nn.swish(hidden)).reshape(actions.shape)


class UNet(nn.Module):
    """Convolves along time. Features and time scale and shift the channels (FiLM)."""

    config: DenoiserConfig
    dtype: Any

    @nn.compact
    def __call__(self, features: jax.Array, actions: jax.Array, time: jax.Array) -> jax.Array:
        channels, dtype = self.config.channels, self.dtype
        embedded = nn.Dense(4 * _UNET_TIME_WIDTH, name="time_in")(
            _sinusoids(time, _UNET_TIME_WIDTH)
        )
        embedded = nn.Dense(_UNET_TIME_WIDTH, name="time_out")(jax.nn.mish(embedded))
        condition = jax.nn.mish(jnp.concatenate([embedded, features], axis=1))

        def two_blocks(hidden: jax.Array, width: int, name: str) -> jax.Array:
            for block in range(2):
                hidden = _FiLMBlock(width, dtype, name=f"{name}_{block}")(hidden, condition)
            return hidden

        hidden, skips = actions, []
        for level, width in enumerate(channels[:-1]):
            skips.append(two_blocks(hidden, width, f"down_{level}"))
            hidden = nn.Conv(width, (3,), 2, dtype=dtype, name=f"halve_{level}")(skips[-1])
        hidden = two_blocks(two_blocks(hidden, channels[-1], "bottom"), channels[-1], "middle")
        for level, skip in reversed(list(enumerate(skips))):
            double = nn.ConvTranspose(
                skip.shape[2], (4,), (2,), dtype=dtype, name=f"double_{level}"
            )
            # Cut to the skip's length, so that any chunk length works.
            hidden = jnp.concatenate([double(hidden)[:, : skip.shape[1]], skip], axis=2)
            hidden = two_blocks(hidden, skip.shape[2], f"up_{level}")
        hidden = _MishConv(channels[0], dtype, name="final")(hidden)
        return nn.Dense(actions.shape[2], name="output")(hidden)


class _FiLMBlock(nn.Module):
    width: int
    dtype: Any

    @nn.compact
    def __call__(self, inputs: jax.Array, condition: jax.Array) -> jax.Array:
        film = nn.Dense(2 * self.width, dtype=self.dtype, name="film")(condition)
        scale, shift = jnp.split(film[:, None], 2, axis=2)
        hidden = _MishConv(self.width, self.dtype, name="first")(inputs) * (1 + scale) + shift
        hidden = _MishConv(self.width, self.dtype, name="second")(hidden)
        if inputs.shape != hidden.shape:
            inputs = nn.Dense(self.width, dtype=self.dtype, name="skip")(inputs)
        return inputs + hidden


class _MishConv(nn.Module):
    width: int
    dtype: Any

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        pads = [(_UNET_KERNEL // 2,) * 2]
        hidden = convolved(hidden, self.width, _UNET_KERNEL, 1, pads, self.dtype, use_bias=True)
        groups = math.gcd(self.width, _UNET_GROUPS)
        return jax.nn.mish(nn.GroupNorm(groups, dtype=self.dtype, name="norm")(hidden))


def _sinusoids(time: jax.Array, width: int) -> jax.Array:
    """`time` is in [0, 1]."""
    angles = time[:, None] * jnp.geomspace(1, 100, width // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)
