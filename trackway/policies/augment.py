"""Augmentation inside the training step, for batches loaded with `augment.on_device`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from trackway.data.images.augment import BOX_KEYS


def augment_batch(batch: Mapping[str, Any], sizes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Apply the crops and colours that the loader drew. Images become floats in 0-255.

    `sizes` is the config's `images`. A batch that the host has augmented passes unchanged.
    """
    result = dict(batch)
    for name, part in batch.items():
        if isinstance(part, Mapping) and "augment" in part:
            result[name] = {key: value for key, value in part.items() if key != "augment"}
            result[name]["image"] = {
                camera: jax.vmap(_augment, (0, 0, None))(
                    frames, part["augment"][camera], tuple(sizes[camera])
                )
                for camera, frames in part["image"].items()
            }
    return result


def _augment(frames: jax.Array, look: Mapping[str, jax.Array], size: tuple[int, ...]) -> jax.Array:
    method = next(method for method, key in BOX_KEYS.items() if key in look)
    height, width, top, left = look[BOX_KEYS[method]]
    resample = _average if method == "area" else _resample
    pixels = resample(resample(frames, top, height, size[0], -3), left, width, size[1], -2)
    if "colour" not in look:
        return pixels
    matrix, shift = look["colour"][:, :3], look["colour"][:, 3]
    return jnp.clip((pixels[..., None, :] * matrix).sum(axis=-1) + shift, 0, 255)


def _resample(
    frames: jax.Array, start: jax.Array, length: jax.Array, size: int, axis: int
) -> jax.Array:
    """Bilinear, with pixel centres placed as OpenCV places them."""
    position = jnp.clip((jnp.arange(size) + 0.5) * length / size - 0.5, 0, length - 1)
    below = position.astype(jnp.int32)
    near, far = (
        jnp.take(frames, start + index, axis, mode="clip").astype(jnp.float32)
        for index in (below, jnp.minimum(below + 1, length - 1))
    )
    return near + (far - near) * (position - below).reshape(-1, *[1] * (-axis - 1))


def _average(
    frames: jax.Array, start: jax.Array, length: jax.Array, size: int, axis: int
) -> jax.Array:
    """As `trackway.data.images.area`, with each pixel's weights as a row of one matrix."""
    span = jnp.maximum(length / size, 1)
    low = start + jnp.clip((jnp.arange(size) + 0.5) * length / size - span / 2, 0, length - span)
    edges = jnp.arange(frames.shape[axis])
    overlaps = jnp.minimum(low[:, None] + span, edges + 1) - jnp.maximum(low[:, None], edges)
    weights, pixels = jnp.maximum(overlaps, 0) / span, frames.astype(jnp.float32)
    return jnp.moveaxis(jnp.tensordot(weights, pixels, (1, axis), precision="highest"), 0, axis)
