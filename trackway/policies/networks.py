"""Policy networks: encoders, a trunk, and a head that owns its masked loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import PositiveInt

from trackway.config import Config


@dataclass(frozen=True)
class NetworkConfig(Config):
    hidden_dims: tuple[PositiveInt, ...] = (256, 256)
    image_channels: tuple[PositiveInt, ...] = (16, 32, 32)
    head: Literal["l2"] = "l2"


class MLP(nn.Module):
    hidden_dims: Sequence[int]

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        for layer, width in enumerate(self.hidden_dims):
            features = nn.relu(nn.Dense(width, name=f"layer_{layer}")(features))
        return features


class ConvEncoder(nn.Module):
    """Stride-2 convolutions, then each channel's expected position and its mean."""

    channels: Sequence[int]

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        """Frames [B, T, H, W, 3] in 0-255 to features [B, F]."""
        maps = frames.reshape(-1, *frames.shape[2:]) / 127.5 - 1
        for layer, width in enumerate(self.channels):
            maps = nn.relu(nn.Conv(width, (3, 3), strides=2, name=f"layer_{layer}")(maps))
        attention = nn.softmax(maps, axis=(1, 2))
        y = jnp.einsum("nhwc,h->nc", attention, jnp.linspace(-1, 1, maps.shape[1]))
        x = jnp.einsum("nhwc,w->nc", attention, jnp.linspace(-1, 1, maps.shape[2]))
        return jnp.concatenate([y, x, maps.mean(axis=(1, 2))], axis=1).reshape(len(frames), -1)


class L2Head(nn.Module):
    n_action: int
    action_dim: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        flat = nn.Dense(self.n_action * self.action_dim, name="output")(features)
        return flat.reshape(len(features), self.n_action, self.action_dim)

    def losses(self, features: jax.Array, actions: jax.Array, mask: jax.Array) -> jax.Array:
        """[B, n_action], summed over the real dimensions."""
        # `where`, not a product: a padded value must not reach the gradient even if it is NaN.
        return jnp.square(jnp.where(mask, self(features) - actions, 0)).sum(axis=-1)


class PolicyNetwork(nn.Module):
    """Maps a batch's `observation` to normalised action chunks [B, n_action, A]."""

    config: NetworkConfig
    cameras: tuple[str, ...]
    n_action: int
    action_dim: int

    def setup(self) -> None:
        self.encoders = [ConvEncoder(self.config.image_channels) for _ in self.cameras]
        self.trunk = MLP(self.config.hidden_dims)
        self.head = L2Head(self.n_action, self.action_dim)

    def __call__(self, observation: Mapping[str, Any]) -> jax.Array:
        return self.head(self._features(observation))

    def loss(self, batch: Mapping[str, Any]) -> tuple[jax.Array, jax.Array]:
        """The summed loss, and the number of real actions that it covers."""
        mask = batch["action_mask"]
        losses = self.head.losses(self._features(batch["observation"]), batch["action"], mask)
        return losses.sum(), mask.any(axis=-1).sum()

    def _features(self, observation: Mapping[str, Any]) -> jax.Array:
        state = observation["state"]
        parts = [state.reshape(len(state), state.shape[1] * state.shape[2])]
        if "state_mask" in observation:
            parts.append(observation["state_mask"])
        for camera, encoder in zip(self.cameras, self.encoders, strict=True):
            features = encoder(observation["image"][camera])
            if "image_mask" in observation:
                features *= observation["image_mask"][camera][:, None]
            parts.append(features)
        return self.trunk(jnp.concatenate(parts, axis=1))
