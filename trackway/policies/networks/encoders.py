"""Image encoders: two small convolution stacks, ResNets with GroupNorm, and a ViT."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import PositiveInt

from trackway.config import Config
from trackway.errors import TrackwayError
from trackway.policies.networks.layers import convolved
from trackway.registry import ENCODERS, register_encoder

# Blocks in each stage, whether they are bottlenecks, and the default number of keypoints.
_RESNETS = {
    "resnet18": ((2, 2, 2, 2), False, 64),
    "resnet34": ((3, 4, 6, 3), False, 96),
    "resnet50": ((3, 4, 6, 3), True, 128),
}
_VIT_STEM = (32, 96, 192, 384)
_VIT_HEAD_WIDTH = 64
_PATCH_SIDES = (4, 2)  # of the first layers of `tiles`


@dataclass(frozen=True)
class EncoderConfig(Config):
    """The settings of the built-in encoders."""

    kind: str = "conv"
    channels: tuple[PositiveInt, ...] = (16, 32, 32)  # conv and tiles: one layer each
    width: PositiveInt | None = None  # a ResNet's first stage (64), or a ViT's tokens (192)
    depth: PositiveInt = 12  # a ViT's layers
    pooling: Literal["spatial_softmax", "mean", "flatten"] = "spatial_softmax"  # not for a ViT
    keypoints: PositiveInt | None = None
    coordinates: bool = False  # add each pixel's position as two channels

    @property
    def unused(self) -> set[str]:
        """The settings that this kind does not read."""
        if self.kind == "vit":
            return {"channels", "pooling", "keypoints"}
        unused = {"depth", "width" if self.kind in ("conv", "tiles") else "channels"}
        return unused if self.pooling == "spatial_softmax" else unused | {"keypoints"}

    def __post_init__(self) -> None:
        if self.kind == "vit" and max(self.width or 0, _VIT_HEAD_WIDTH) % _VIT_HEAD_WIDTH:
            raise TrackwayError(f"A ViT's `width` must be a multiple of {_VIT_HEAD_WIDTH}.")


class ImageEncoder(nn.Module):
    """The encoder of the kind that `config` names: frames [N, H, W, C] in 0-255 to features [N, F]."""

    config: Any
    dtype: Any = jnp.float32

    def setup(self) -> None:
        self.encoder = ENCODERS[self.config.kind](self.config, self.dtype)
        nn.share_scope(self, self.encoder)  # Its weights lie directly under this module's name.

    def __call__(self, frames: jax.Array) -> jax.Array:
        return self.encoder(frames)


class _Encoder(nn.Module):
    config: EncoderConfig
    dtype: Any

    @nn.nowrap
    def scaled(self, frames: jax.Array) -> jax.Array:
        maps = frames.astype(jnp.float32) / 127.5 - 1
        if not self.config.coordinates:
            return maps
        grid = jnp.broadcast_to(_grid(*maps.shape[1:3]), (*maps.shape[:3], 2))
        return jnp.concatenate([maps, grid], axis=-1)


@register_encoder("conv", EncoderConfig)
class ConvEncoder(_Encoder):
    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        maps = self.scaled(frames)
        for layer, width in enumerate(self.config.channels):
            maps = nn.relu(nn.Conv(width, (3, 3), 2, dtype=self.dtype, name=f"layer_{layer}")(maps))
        return pool(self.config, frames, maps, self.config.channels[-1])


@register_encoder("tiles", EncoderConfig)
class TileEncoder(_Encoder):
    """Convolutions written as dense layers, which a CPU trains fastest, and Muon can update.

    The first layer reads 4x4 patches and the second merges 2x2 of them. Each later one is a 2x2
    convolution of stride 1, which widens what a feature sees by 8 pixels.
    """

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        channels = self.config.channels
        cell = math.prod(_PATCH_SIDES[: len(channels)])
        least = cell * (1 + len(channels[len(_PATCH_SIDES) :]))
        if any(side % cell or side < least for side in frames.shape[1:3]):
            raise TrackwayError(
                f"The tiles encoder cannot divide frames of {list(frames.shape[1:3])}. Give "
                f"`data.images` sides that are multiples of {cell}, and {least} or more."
            )
        maps = self.scaled(frames)
        for layer, width in enumerate(channels):
            is_tiled = layer < len(_PATCH_SIDES)
            maps = _patches(maps, _PATCH_SIDES[layer]) if is_tiled else _neighbours(maps)
            maps = nn.relu(nn.Dense(width, dtype=self.dtype, name=f"layer_{layer}")(maps))
        return pool(self.config, frames, maps, channels[-1])


@register_encoder("resnet50", EncoderConfig)
@register_encoder("resnet34", EncoderConfig)
@register_encoder("resnet18", EncoderConfig)
class ResNetEncoder(_Encoder):
    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        blocks, bottleneck, keypoints = _RESNETS[self.config.kind]
        resnet = ResNet(blocks, bottleneck, self.config.width or 64, self.dtype, name="resnet")
        return pool(self.config, frames, resnet(self.scaled(frames)), keypoints)


@register_encoder("vit", EncoderConfig)
class ViTEncoder(_Encoder):
    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        vit = ViT(self.config.width or 192, self.config.depth, self.dtype, name="vit")
        return vit(self.scaled(frames))


def depth_channels(metres: jax.Array, mask: jax.Array) -> jax.Array:
    """Depth as frames for an encoder, which maps 0 and 255 to -1 and 1.

    The logarithm needs no range to be set, and resolves near things best, as sensors do.

    Args:
        metres: A batch's `depth[camera]`, [..., H, W, 1].
        mask: Its `depth_mask[camera]`. Values where it is false have no effect.

    Returns:
        float32 [..., H, W, 2], which the encoder sees as the natural logarithm of the depth, or 0
        where it is missing, and as 1 or -1 for whether it is there. Nothing is rounded or clipped.
    """
    logarithm = jnp.log(jnp.where(mask, metres, 1.0))
    return jnp.concatenate([127.5 * (logarithm + 1), jnp.where(mask, 255.0, 0.0)], axis=-1)


def pool(config: Any, frames: jax.Array, maps: jax.Array, usual_keypoints: int) -> jax.Array:
    """Maps [N, h, w, C] to features [N, F]. Any weights belong to the calling module."""
    if config.pooling == "mean":
        return maps.mean(axis=(1, 2))
    if config.pooling == "flatten":
        return maps.reshape(len(maps), -1)
    if maps.shape[1:3] == (1, 1):
        raise TrackwayError(
            f"The {config.kind} encoder shrinks frames of {list(frames.shape[1:3])} to one pixel, "
            "where spatial softmax sees nothing. Use larger `data.images`, or `pooling` mean."
        )
    # In float32: bfloat16 could not place a keypoint within a pixel.
    keypoints = nn.Dense(config.keypoints or usual_keypoints, name="keypoints")
    return spatial_softmax(keypoints(maps))


def spatial_softmax(maps: jax.Array) -> jax.Array:
    """[N, H, W, K] to each channel's expected (y, x) in [-1, 1], as [N, 2K]."""
    attention = nn.softmax(maps, axis=(1, 2))
    return jnp.einsum("nhwk,hwd->nkd", attention, _grid(*maps.shape[1:3])).reshape(len(maps), -1)


class ResNet(nn.Module):
    blocks: tuple[int, ...]
    bottleneck: bool
    width: int
    dtype: Any

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        maps = nn.relu(_NormedConv(self.width, 7, 2, self.dtype, name="stem")(maps))
        maps = nn.max_pool(maps, (3, 3), (2, 2), "SAME")
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                stride = 2 if stage and not block else 1
                maps = self._block(maps, self.width << stage, stride, f"block_{stage}_{block}")
        return maps

    def _block(self, maps: jax.Array, width: int, stride: int, name: str) -> jax.Array:
        layers = [(width, 3, stride), (width, 3, 1)]
        if self.bottleneck:
            layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        branch = maps
        for number, layer in enumerate(layers):
            branch = nn.relu(branch) if number else branch
            branch = _NormedConv(*layer, self.dtype, name=f"{name}_{number}")(branch)
        if branch.shape != maps.shape:
            maps = _NormedConv(branch.shape[-1], 1, stride, self.dtype, name=f"{name}_skip")(maps)
        return nn.relu(maps + branch)


class _NormedConv(nn.Module):
    width: int
    size: int
    stride: int
    dtype: Any

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        pads = jax.lax.padtype_to_pads(maps.shape[1:3], [self.size] * 2, [self.stride] * 2, "SAME")
        maps = convolved(maps, self.width, self.size, self.stride, pads, self.dtype)
        groups = math.gcd(self.width, max(1, self.width // 16))
        return nn.GroupNorm(groups, dtype=self.dtype, name="norm")(maps)


class ViT(nn.Module):
    width: int
    depth: int
    dtype: Any

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        width, dtype = self.width, self.dtype
        for layer, channels in enumerate(_VIT_STEM):
            maps = nn.relu(_NormedConv(channels, 3, 2, dtype, name=f"stem_{layer}")(maps))
        tokens = nn.Dense(width, dtype=dtype, name="embed")(maps).reshape(len(maps), -1, width)
        # The class token starts as zeros, so its position embedding is all that it is.
        tokens = jnp.pad(tokens, ((0, 0), (1, 0), (0, 0)))
        tokens += self.param("positions", nn.initializers.normal(0.02), tokens.shape[1:])
        heads = max(1, width // _VIT_HEAD_WIDTH)
        for layer in range(self.depth):
            attend = nn.MultiHeadAttention(heads, dtype=dtype, name=f"attention_{layer}")
            tokens += attend(nn.LayerNorm(name=f"attention_norm_{layer}")(tokens))
            hidden = nn.LayerNorm(name=f"mlp_norm_{layer}")(tokens)
            hidden = nn.gelu(nn.Dense(4 * width, dtype=dtype, name=f"mlp_in_{layer}")(hidden))
            tokens += nn.Dense(width, dtype=dtype, name=f"mlp_out_{layer}")(hidden)
        return nn.LayerNorm(name="norm")(tokens[:, 0])


def _patches(maps: jax.Array, side: int) -> jax.Array:
    """[N, H, W, C] to [N, H / side, W / side, side² C]."""
    count, rows, columns = len(maps), maps.shape[1] // side, maps.shape[2] // side
    tiles = maps.reshape(count, rows, side, columns, -1).swapaxes(2, 3)
    return tiles.reshape(count, rows, columns, -1)


def _neighbours(maps: jax.Array) -> jax.Array:
    """[N, H, W, C] to every 2x2 window, [N, H - 1, W - 1, 4 C]."""
    halves = slice(None, -1), slice(1, None)
    return jnp.concatenate([maps[:, y, x] for y in halves for x in halves], axis=-1)


def _grid(height: int, width: int) -> jax.Array:
    axes = jnp.linspace(-1, 1, height), jnp.linspace(-1, 1, width)
    return jnp.stack(jnp.meshgrid(*axes, indexing="ij"), axis=-1)
