"""Heads turn features [B, F] into action chunks [B, T, A], and each owns its masked loss.

`__call__(features, keys, columns)` acts, with a key for each row, in the action columns that the
robot has. `losses(features, actions, mask, key)` gives the loss [B, T, A] of each dimension,
zero where the mask is false.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from trackway.config import Config
from trackway.policies.networks.denoisers import DenoiserConfig, ResidualMLP, UNet
from trackway.policies.networks.layers import normal_by_row, uniform_by_row
from trackway.registry import register_head

DDPM_STEPS, FLOW_STEPS = 100, 10
_MOST_GUIDANCE = 5.0  # real-time chunking's beta


@dataclass(frozen=True)
class HeadConfig(Config):
    """The settings of the built-in heads."""

    kind: str = "l2"
    bins: Annotated[int, Field(ge=2, le=256)] = 256
    binning: Literal["uniform", "gaussian"] = "uniform"
    temperature: NonNegativeFloat = 1.0  # discrete: 0 is argmax. flow: scales the first noise.
    steps: PositiveInt | None = None  # ddpm: 100, flow: 10
    variance: Literal["fixed_small", "fixed_large"] = "fixed_small"
    denoiser: DenoiserConfig = field(default_factory=DenoiserConfig)
    draws: PositiveInt = 1  # of noise and time for each sample, whose frames are encoded only once

    @property
    def unused(self) -> set[str]:
        """The settings that this kind does not read."""
        used = {
            "discrete": {"bins", "binning", "temperature"},
            "ddpm": {"steps", "variance", "denoiser", "draws"},
            "flow": {"steps", "temperature", "denoiser", "draws"},
        }
        return set().union(*used.values()) - used.get(self.kind, set())

    @property
    def needs_bounds(self) -> bool:
        """Whether it can only give actions within ±1."""
        return self.kind == "ddpm" or (self.kind == "discrete" and self.binning == "uniform")


class Head(nn.Module):
    config: HeadConfig
    shape: tuple[int, int]  # (T, A)
    dtype: Any = jnp.float32


@register_head("l2", HeadConfig)
@register_head("l1", HeadConfig)
class RegressionHead(Head):
    @nn.compact
    def __call__(self, features: jax.Array, keys: Any = None, columns: Any = True) -> jax.Array:
        return nn.Dense(math.prod(self.shape), name="output")(features).reshape(-1, *self.shape)

    def losses(self, features: Any, actions: Any, mask: Any, key: Any) -> jax.Array:
        # `where`, not a product: a padded value must not reach the gradient even if it is NaN.
        errors = jnp.where(mask, self(features) - actions, 0)
        return jnp.abs(errors) if self.config.kind == "l1" else jnp.square(errors)


@register_head("discrete", HeadConfig)
class DiscreteHead(Head):
    """An independent softmax over bins for each dimension of each step."""

    def __call__(self, features: jax.Array, keys: jax.Array, columns: Any = True) -> jax.Array:
        logits, temperature = self._logits(features), self.config.temperature
        if temperature:
            below = nn.softmax(logits / temperature).cumsum(axis=-1)[..., :-1]
            bins = (below < uniform_by_row(keys, self.shape)[..., None]).sum(axis=-1)
        else:
            bins = logits.argmax(axis=-1)
        edges = bin_edges(self.config)
        return jnp.asarray((edges[:-1] + edges[1:]) / 2)[bins]

    def losses(self, features: Any, actions: Any, mask: Any, key: Any) -> jax.Array:
        # Against the inner edges alone, so that the ends of the range fall in the outer bins.
        inner = bin_edges(self.config)[1:-1]
        bins = jnp.searchsorted(inner, actions, side="right", method="compare_all")
        log_probs = nn.log_softmax(self._logits(features))
        return jnp.where(mask, -jnp.take_along_axis(log_probs, bins[..., None], -1)[..., 0], 0)

    @nn.compact
    def _logits(self, features: jax.Array) -> jax.Array:
        shape = (*self.shape, self.config.bins)
        return nn.Dense(math.prod(shape), name="output")(features).reshape(-1, *shape)


class _DenoisingHead(Head):
    def setup(self) -> None:
        network = UNet if self.config.denoiser.kind == "unet" else ResidualMLP
        self.denoiser = network(self.config.denoiser, self.dtype)

    def losses(self, features: Any, actions: Any, mask: Any, key: Any) -> jax.Array:
        draws = self.config.draws
        features, actions, mask = (jnp.repeat(part, draws, 0) for part in (features, actions, mask))
        losses = self._noised_losses(features, actions, mask, key)
        return losses.reshape(-1, draws, *self.shape).mean(axis=1)

    def _noised_losses(self, features: Any, actions: Any, mask: Any, key: Any) -> jax.Array:
        """With one draw of noise and time for each row."""
        raise NotImplementedError

    def _iterate(self, step: Any, actions: jax.Array, steps: jax.Array) -> jax.Array:
        """Fold `step(module, actions, one of steps)` in a loop that compiles once."""
        if self.is_initializing():
            return step(self, actions, steps[0])
        loop = nn.scan(
            lambda module, carry, at: (step(module, carry, at), None), variable_broadcast="params"
        )
        return loop(self, actions, steps)[0]

    def _hide_padding(self, actions: Any, mask: Any) -> jax.Array:
        """The denoiser reads the whole chunk, so padding is rebuilt from real actions alone.

        The last real action repeats, which is the likeliest way for a chunk to go on.
        """
        latest = jax.lax.cummax(jnp.where(mask, jnp.arange(self.shape[0])[:, None], 0), axis=1)
        return jnp.take_along_axis(jnp.where(mask, actions, 0), latest, axis=1)


@register_head("ddpm", HeadConfig)
class DDPMHead(_DenoisingHead):
    """Predicts the noise. It samples ancestrally, or given `steps` by DDIM (Song et al.)."""

    def __call__(
        self, features: jax.Array, keys: jax.Array, columns: Any = True, steps: int | None = None
    ) -> jax.Array:
        if steps:
            return self._ddim(features, keys, columns, steps)
        betas = cosine_betas(self.config.steps or DDPM_STEPS)
        alpha_bar = np.cumprod(1 - betas)
        alpha_bar_prev = np.concatenate([[1.0], alpha_bar[:-1]])
        posterior = betas * (1 - alpha_bar_prev) / (1 - alpha_bar)
        variance = posterior if self.config.variance == "fixed_small" else betas * (posterior > 0)
        table = jnp.array(
            [
                np.sqrt(alpha_bar),
                np.sqrt(1 - alpha_bar),
                np.sqrt(alpha_bar_prev) * betas / (1 - alpha_bar),
                np.sqrt(1 - betas) * (1 - alpha_bar_prev) / (1 - alpha_bar),
                np.sqrt(variance),
            ]
        )

        def step(head: "DDPMHead", noisy: jax.Array, at: jax.Array) -> jax.Array:
            signal, spread, towards_clean, towards_noisy, deviation = table[:, at]
            noise = head.denoiser(features, columns * noisy, jnp.full(len(noisy), at / len(betas)))
            clean = jnp.clip((noisy - spread * noise) / signal, -1, 1)
            mean = towards_clean * clean + towards_noisy * noisy
            return mean + deviation * normal_by_row(keys, self.shape, at + 1)

        return self._iterate(step, normal_by_row(keys, self.shape), jnp.arange(len(betas))[::-1])

    def _ddim(self, features: jax.Array, keys: jax.Array, columns: Any, steps: int) -> jax.Array:
        betas = cosine_betas(self.config.steps or DDPM_STEPS)
        # Evenly spaced from the noisiest level, which is where sampling starts, down to none.
        levels = np.rint(np.linspace(len(betas), 0, steps + 1)).astype(int)
        alpha_bar = np.cumprod([1.0, *(1 - betas)])[levels]
        times = jnp.array((levels - 1) / len(betas))
        signal, spread = jnp.array([alpha_bar**0.5, (1 - alpha_bar) ** 0.5])

        def step(head: "DDPMHead", noisy: jax.Array, at: jax.Array) -> jax.Array:
            noise = head.denoiser(features, columns * noisy, jnp.full(len(noisy), times[at]))
            clean = jnp.clip((noisy - spread[at] * noise) / signal[at], -1, 1)
            # The noise that fits the clipped chunk.
            noise = (noisy - signal[at] * clean) / spread[at]
            return signal[at + 1] * clean + spread[at + 1] * noise

        return self._iterate(step, normal_by_row(keys, self.shape), jnp.arange(steps))

    def _noised_losses(self, features: Any, actions: Any, mask: Any, key: Any) -> jax.Array:
        betas = cosine_betas(self.config.steps or DDPM_STEPS)
        time_key, noise_key = jax.random.split(key)
        at = jax.random.randint(time_key, (len(actions),), 0, len(betas))
        noise = jax.random.normal(noise_key, actions.shape)
        alpha_bar = jnp.asarray(np.cumprod(1 - betas))[at, None, None]
        clean = jnp.clip(self._hide_padding(actions, mask), -1, 1)
        noisy = jnp.sqrt(alpha_bar) * clean + jnp.sqrt(1 - alpha_bar) * noise
        predicted = self.denoiser(features, _columns(mask) * noisy, at / len(betas))
        return mask * jnp.square(predicted - noise)


@register_head("flow", HeadConfig)
class FlowHead(_DenoisingHead):
    """Predicts the velocity along a straight line from noise, at time 0, to the actions, at 1.

    Given `previous`, it samples by real-time chunking (Black et al., arXiv 2506.07339). Each step then
    draws the chunk that it foresees towards `previous["action"]` [B, T, A], by `previous["weights"]` [T].
    """

    def __call__(
        self,
        features: jax.Array,
        keys: jax.Array,
        columns: Any = True,
        steps: int | None = None,
        previous: Mapping[str, jax.Array] | None = None,
    ) -> jax.Array:
        steps = steps or self.config.steps or FLOW_STEPS

        def step(head: "FlowHead", noisy: jax.Array, time: jax.Array) -> jax.Array:
            times = jnp.full(len(noisy), time)
            if previous is None:
                return noisy + head.denoiser(features, columns * noisy, times) / steps
            denoiser, variables = head.denoiser.unbind()  # JAX cannot differentiate a bound module.

            def velocity(chunk: jax.Array) -> Any:
                return denoiser.apply(variables, features, columns * chunk, times)

            weights = columns * previous["weights"][:, None]
            guided = guided_velocity(velocity, noisy, time, previous["action"], weights)
            return noisy + guided / steps

        noise = self.config.temperature * normal_by_row(keys, self.shape)
        return self._iterate(step, noise, jnp.arange(steps) / steps)

    def _noised_losses(self, features: Any, actions: Any, mask: Any, key: Any) -> jax.Array:
        time_key, noise_key = jax.random.split(key)
        time = jax.random.uniform(time_key, (len(actions),))
        noise = jax.random.normal(noise_key, actions.shape)
        velocity = self._hide_padding(actions, mask) - noise
        noisy = noise + time[:, None, None] * velocity
        return mask * jnp.square(self.denoiser(features, _columns(mask) * noisy, time) - velocity)


def guided_velocity(
    velocity: Callable[[jax.Array], jax.Array],
    noisy: jax.Array,
    time: Any,
    target: Any,
    weights: Any,
) -> jax.Array:
    """The flow's velocity, plus the pseudoinverse guidance that draws its end towards `target`."""

    def denoised(chunk: jax.Array) -> tuple[jax.Array, jax.Array]:
        unguided = velocity(chunk)
        return chunk + (1 - time) * unguided, unguided

    clean, pull_back, unguided = jax.vjp(denoised, noisy, has_aux=True)
    (correction,) = pull_back(weights * (target - clean))
    guidance_weight = jnp.divide(time**2 + (1 - time) ** 2, time * (1 - time))
    return unguided + jnp.minimum(guidance_weight, _MOST_GUIDANCE) * correction


def _columns(mask: Any) -> jax.Array:
    """A column that a robot lacks has no loss, so what sampling made of it must not be read."""
    return mask.any(axis=1, keepdims=True)


def bin_edges(config: HeadConfig) -> np.ndarray:
    if config.binning == "uniform":
        return np.linspace(-1, 1, config.bins + 1, dtype=np.float32)
    quantile = statistics.NormalDist(0, 2).inv_cdf
    return np.array([quantile(p) for p in np.linspace(0.005, 0.995, config.bins + 1)], np.float32)


def cosine_betas(steps: int) -> np.ndarray:
    alpha_bar = np.cos((np.linspace(0, 1, steps + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.minimum(1 - alpha_bar[1:] / alpha_bar[:-1], 0.999)
