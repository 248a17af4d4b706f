"""The behaviour cloning network: encoders, a trunk and a head."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from trackway.config import Config
from trackway.policies.networks.encoders import EncoderConfig, ImageEncoder, depth_channels
from trackway.policies.networks.heads import HeadConfig
from trackway.policies.networks.interface import NetworkSpec
from trackway.policies.networks.layers import MLP, flat
from trackway.registry import ENCODERS, HEADS, register_network


@dataclass(frozen=True)
class NetworkConfig(Config):
    hidden_dims: tuple[PositiveInt, ...] = (256, 256)  # the trunk's MLP, which may be empty
    encoder: Annotated[EncoderConfig, ENCODERS] = field(default_factory=EncoderConfig)
    head: Annotated[HeadConfig, HEADS] = field(default_factory=HeadConfig)
    dense: PositiveInt | None = None  # projects each step's features before time is flattened
    magnify: tuple[PositiveFloat, ...] = ()  # gains of further inputs, for fine control
    state_history: bool = True  # false zeroes all but the newest state
    image_history: bool = True  # false encodes the newest frames alone
    kind: Literal["bc"] = "bc"
    language_width: PositiveInt = 64  # an instruction's embedding is projected to this
    language_noise: NonNegativeFloat = 0.0  # added to the embedding in training, over its length


class CloningNetwork(nn.Module):
    """Maps a batch's `observation`, `goal` and `language` to normalised action chunks [B, T, A].

    With `previous`, a chunk goes on from one that is under way, as `FlowHead` describes.
    """

    config: NetworkConfig
    action_shape: tuple[int, int]
    dtype: Any = jnp.float32
    denoising_steps: int | None = None

    def setup(self) -> None:
        self.head = HEADS[self.config.head.kind](self.config.head, self.action_shape, self.dtype)

    def __call__(self, inputs: Mapping[str, Any], keys: jax.Array) -> dict[str, jax.Array]:
        columns = inputs["action_mask"].any(1, keepdims=True) if "action_mask" in inputs else True
        # A user's own head takes neither.
        options = {"steps": self.denoising_steps, "previous": inputs.get("previous")}
        options = {name: value for name, value in options.items() if value is not None}
        return {"action": self.head(self._features(inputs), keys, columns, **options)}

    def loss(self, batch: Mapping[str, Any], key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The summed loss, and the number of real actions that it covers."""
        mask = batch["action_mask"]
        losses = self.head.losses(self._features(batch), batch["action"], mask, key)
        return losses.sum(), mask.any(axis=-1).sum()

    @nn.compact
    def _features(self, inputs: Mapping[str, Any]) -> jax.Array:
        """`train.finetuning.columns` labels these in the same order."""
        config, observation, goal = self.config, inputs["observation"], inputs.get("goal", {})
        state = observation["state"]
        if not config.state_history:
            state = jnp.asarray(state).at[:, :-1].set(0)
        steps = [state]
        constants = [
            part[key] for part, key in ((observation, "state_mask"), (goal, "state")) if key in part
        ]
        if config.magnify:
            constants.append(_magnified(state, config.magnify))
        if language := inputs.get("language"):
            constants.append(self._instruction(language["embedding"]) * language["mask"][:, None])
        goal_views = _views(goal)
        for number, (camera, frames) in enumerate(_views(observation).items()):
            frames = frames if config.image_history else frames[:, -1:]
            if goal_views:
                goal_frames = jnp.broadcast_to(goal_views[camera][:, None], frames.shape)
                frames = jnp.concatenate([frames, goal_frames], axis=-1)
            encoder = ImageEncoder(config.encoder, self.dtype, name=f"encoder_{number}")
            features = encoder(frames.reshape(-1, *frames.shape[2:])).reshape(*frames.shape[:2], -1)
            if "image_mask" in observation:
                features *= observation["image_mask"][camera][:, None, None]
            (steps if config.image_history else constants).append(features)
        features = jnp.concatenate(steps, axis=2)
        if config.dense and features.shape[2]:
            features = nn.Dense(config.dense, dtype=self.dtype, name="dense")(features)
        features = jnp.concatenate([flat(part) for part in (features, *constants)], axis=1)
        return MLP(config.hidden_dims, dtype=self.dtype, name="trunk")(features)

    @nn.nowrap
    def _instruction(self, embedding: jax.Array) -> jax.Array:
        config = self.config
        embedding = embedding * embedding.shape[1] ** 0.5  # Entries near 1 suit a new layer.
        if config.language_noise and self.has_rng("dropout") and not self.is_initializing():
            noise = jax.random.normal(self.make_rng("dropout"), embedding.shape)
            embedding += config.language_noise * noise
        return nn.Dense(config.language_width, dtype=self.dtype, name="language")(embedding)


@register_network("bc", NetworkConfig)
def build(config: NetworkConfig, spec: NetworkSpec, dtype: Any) -> CloningNetwork:
    return CloningNetwork(config, spec.action_shape, dtype, spec.denoising_steps)


def _views(part: Mapping[str, Any]) -> dict[str, jax.Array]:
    """What each camera's encoder is shown, in the order in which the encoders are numbered."""
    views = dict(part.get("image", {}))
    for camera, metres in part.get("depth", {}).items():
        views[camera] = depth_channels(metres, part["depth_mask"][camera])
    return {camera: views[camera] for camera in sorted(views)}


def _magnified(state: jax.Array, gains: tuple[float, ...]) -> jax.Array:
    """The newest state near its centre, and small motions, both of which an MLP is slow to resolve."""
    newest = state[:, -1:]
    return jnp.tanh(
        jnp.concatenate([state[:, :-1] - newest, newest], 1)[..., None] * jnp.array(gains)
    )
