"""Image encoders that start from published weights: timm's ResNet-18, and DINOv2-small.

These are the architectures alone. `trackway.policies.pretrained.images` fills in each `backbone`.
"""

import functools
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from trackway.config import Config
from trackway.errors import TrackwayError
from trackway.policies.networks.encoders import pool
from trackway.policies.networks.layers import convolved
from trackway.registry import register_encoder

BACKBONE = "backbone"
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
_KEYPOINTS = 64


@dataclass(frozen=True)
class PretrainedConfig(Config):
    """The settings of the encoders with published weights."""

    kind: str = "resnet18_imagenet"
    weights: str | None = None  # another name on the Hugging Face Hub, or a folder
    revision: str | None = None  # its commit on the Hub
    learning_rate: NonNegativeFloat = 0.0  # the backbone's own peak rate; 0 keeps it frozen
    pooling: Literal["spatial_softmax", "mean", "flatten", "class_token"] = "spatial_softmax"
    keypoints: PositiveInt | None = None
    stages: Annotated[int, Field(ge=1, le=4)] = 4  # of the ResNet; fewer leave a finer map

    @property
    def unused(self) -> set[str]:
        """The settings that this kind does not read."""
        unused = {"stages"} if self.kind == "dinov2_small" else set()
        return unused if self.pooling == "spatial_softmax" else unused | {"keypoints"}

    def __post_init__(self) -> None:
        if self.pooling == "class_token" and self.kind != "dinov2_small":
            raise TrackwayError("A ResNet has no class token. Set `pooling` to mean.")


@register_encoder("dinov2_small", PretrainedConfig)
@register_encoder("resnet18_imagenet", PretrainedConfig)
class PretrainedEncoder(nn.Module):
    """A goal's frame goes through the backbone apart, and joins the channels of its features."""

    config: PretrainedConfig
    dtype: Any

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        config = self.config
        pictures = (_pictures(frames) / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
        batch = pictures.reshape(-1, *pictures.shape[2:])
        if config.kind == "dinov2_small":
            class_token, maps = DINOv2(self.dtype, name=BACKBONE)(batch)
            maps = class_token[:, None, None] if config.pooling == "class_token" else maps
        else:
            maps = ResNet18(config.stages, self.dtype, name=BACKBONE)(batch)
        # The published features have scales of their own, which suit no new layer.
        maps = nn.LayerNorm(name="norm")(maps)
        maps = jnp.concatenate(maps.reshape(*pictures.shape[:2], *maps.shape[1:]), axis=-1)
        if config.pooling == "class_token":
            return maps[:, 0, 0]
        return pool(config, frames, maps, _KEYPOINTS)


class ResNet18(nn.Module):
    """[N, H, W, 3] to the last stage's map. Batch norm is an affine layer, at its saved statistics."""

    stages: int = 4
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        conv = functools.partial(_AffineConv, dtype=self.dtype)
        maps = nn.relu(conv(64, 7, 2, name="stem")(maps))
        maps = nn.max_pool(maps, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage in range(self.stages):
            for block in range(2):
                width, stride = 64 << stage, 2 if stage and not block else 1
                name = f"block_{stage}_{block}"
                branch = nn.relu(conv(width, 3, stride, name=f"{name}_0")(maps))
                branch = conv(width, 3, 1, name=f"{name}_1")(branch)
                if stride == 2:
                    maps = conv(width, 1, stride, name=f"{name}_skip")(maps)
                maps = nn.relu(maps + branch)
        return maps


class _AffineConv(nn.Module):
    width: int
    size: int
    stride: int
    dtype: Any

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        pads = [(self.size // 2,) * 2] * 2  # as PyTorch pads, unlike "SAME"
        maps = convolved(maps, self.width, self.size, self.stride, pads, self.dtype)
        scale = self.param("scale", nn.initializers.ones, (self.width,))
        return maps * scale + self.param("bias", nn.initializers.zeros, (self.width,))


class DINOv2(nn.Module):
    """[N, H, W, 3] to the class token [N, 384] and the patches' [N, H / 14, W / 14, 384]."""

    dtype: Any = jnp.float32
    patch: int = 14
    width: int = 384
    depth: int = 12
    heads: int = 6

    @nn.compact
    def __call__(self, pictures: jax.Array) -> tuple[jax.Array, jax.Array]:
        patch, width, zeros = self.patch, self.width, nn.initializers.zeros
        if any(side % patch for side in pictures.shape[1:3]):
            raise TrackwayError(
                f"DINOv2 cannot divide frames of {list(pictures.shape[1:3])}. Give `data.images` "
                f"sides that are multiples of {patch}, such as 224."
            )
        maps = nn.Conv(width, (patch, patch), patch, dtype=self.dtype, name="embed")(pictures)
        maps += self.param("positions", zeros, maps.shape[1:])
        class_token = jnp.broadcast_to(
            self.param("class_token", zeros, (width,)), (len(maps), 1, width)
        )
        tokens = jnp.concatenate([class_token, maps.reshape(len(maps), -1, width)], axis=1)
        for layer in range(self.depth):
            tokens = _Block(self.heads, self.dtype, name=f"layer_{layer}")(tokens)
        tokens = nn.LayerNorm(name="norm")(tokens)
        return tokens[:, 0], tokens[:, 1:].reshape(maps.shape)


class _Block(nn.Module):
    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width, dense = tokens.shape[-1], functools.partial(nn.Dense, dtype=self.dtype)
        gains = [
            self.param(f"{n}_scale", nn.initializers.ones, (width,)) for n in ("attention", "mlp")
        ]
        normed = nn.LayerNorm(name="attention_norm")(tokens)
        query, key, value = (
            dense(width, name=name)(normed).reshape(*tokens.shape[:2], self.heads, -1)
            for name in ("query", "key", "value")
        )
        mixed = nn.dot_product_attention(query, key, value).reshape(tokens.shape)
        tokens += gains[0] * dense(width, name="attention_out")(mixed)
        hidden = dense(4 * width, name="mlp_in")(nn.LayerNorm(name="mlp_norm")(tokens))
        return tokens + gains[1] * dense(width, name="mlp_out")(nn.gelu(hidden, approximate=False))


def _pictures(frames: jax.Array) -> jax.Array:
    """[N, H, W, C] to [P, N, H, W, 3]: a frame and any goal's. Depth is shown twice beside its mask."""
    is_depth = frames.shape[-1] % 3
    parts = jnp.stack(jnp.split(frames, frames.shape[-1] // (2 if is_depth else 3), axis=-1))
    return (parts[..., (0, 0, 1)] if is_depth else parts).astype(jnp.float32)
