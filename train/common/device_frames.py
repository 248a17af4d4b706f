"""Cameras on the `device` feed: every frame is decoded once, and cropped where it lies."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trackway.data.config import DataConfig
from trackway.data.images import augment
from trackway.data.images.cameras import Cameras, Request, delivered_size
from trackway.data.indexed import IndexedData
from trackway.data.sampling.features import Batch, FrameSteps
from trackway.errors import TrackwayError
from trackway.machine import memory_bytes
from trackway.policies.augment import augment_batch

log = logging.getLogger("trackway.train")

_FRAMES_AT_ONCE = 1024
_SHARE_OF_MEMORY = 0.4  # Uploading holds the frames twice, and training needs the rest.


class DeviceFrames:
    """Gives a batch the frames that the `indexed` feed would, to within rounding."""

    def __init__(self, data: IndexedData) -> None:
        config, structure = data.config, data.structure
        if structure.depth_cameras or (config.images and config.pads_frames):
            raise TrackwayError(
                "The `device` feed crops colour frames alone, with no depth and no "
                "`resize_with_pad`. Set `feed` to `indexed`."
            )
        self._data, self._config = data, config
        self._sizes = {name: delivered_size(config, structure, name) for name in config.images}
        if self._sizes:
            self._check_memory()

    def decoded(self, dataset: str, episodes: np.ndarray, steps: np.ndarray) -> dict[str, Any]:
        """Whole frames [N, H, W, 3] at these steps, for each camera that the dataset has."""
        data, source = self._data, self._data.train[dataset].source
        frames = {}
        for name, camera in data.structure.layouts[dataset].cameras.items():
            # The host leaves frames whole when it expects the device to crop them.
            settings = dataclasses.replace(self._config.augment, on_device=True, same_as={})
            whole = dataclasses.replace(
                self._config,
                images={name: self._config.images[name]},
                augment=settings,
                image_cache_bytes=0,
            )
            cameras = Cameras(whole, data.structure)
            frames[name] = np.empty((len(steps), *self._sizes[name], 3), np.uint8)
            held, reached = source.in_order([camera.key]), -1
            for first in range(0, len(steps), _FRAMES_AT_ONCE):
                block = slice(first, first + _FRAMES_AT_ONCE)
                while reached < episodes[block][-1]:
                    reached = next(held)
                batch: Batch = {"step_id": steps[block], "part": {}}
                rows, at = np.arange(len(steps[block])), {"part": steps[block, None]}
                request = Request(dataset, source, rows, episodes[block], at)
                cameras.fill(batch, [request], rows.astype(np.uint32))
                frames[name][block] = batch["part"]["image"][name][:, 0]
        return frames

    def fill(
        self, batch: Batch, frames: Mapping[str, Any], places: FrameSteps, keys: jax.Array
    ) -> Batch:
        """`places` gives each part's rows [B, K] of `frames`, which is what `decoded` returned."""
        config, batch = self._config, dict(batch)
        for part, rows in places.items() if self._sizes else ():
            images, looks = {}, {}
            for name, size in self._sizes.items():
                stored = frames.get(name, jnp.zeros((1, *size, 3), jnp.uint8))
                crops, colours = augment.draw(config, name, part, keys, jnp)
                looks[name] = augment.for_device(config, crops, colours, size, jnp)
                if name not in frames and not config.augment.on_device:  # Black stays black.
                    looks[name].pop("colour", None)
                at = rows * (name in frames)
                if config.augment.on_device:
                    images[name] = stored[at]
                else:
                    images[name] = _cropped(config, name, stored, at, looks[name])
                images[name] = images[name][:, 0] if part == "goal" else images[name]
            extra = {"augment": looks} if config.augment.on_device else {}
            batch[part] = batch[part] | {"image": images} | extra
        return batch

    def _check_memory(self) -> None:
        data = self._data
        needed = sum(
            int(data.train[name].source.lengths.sum()) * math.prod(self._sizes[camera]) * 3
            for name in data.names
            for camera in data.structure.layouts[name].cameras
        )
        device = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
        if needed > (room := _SHARE_OF_MEMORY * min(2 * device, memory_bytes())):
            raise TrackwayError(
                f"The decoded frames take {needed / 1e9:.3g} GB, and the `device` feed has room for "
                f"{room / 1e9:.3g}. Set `feed` to `indexed`, or convert smaller frames."
            )
        log.info("Decoding %.3g GB of frames for the `device` feed.", needed / 1e9)


def _cropped(config: DataConfig, camera: str, frames: Any, rows: Any, look: Batch) -> jax.Array:
    """uint8 [B, K, h, w, 3]."""
    size, settings = config.images[camera], config.augment
    extremes = np.array([[scale, scale, 0, 0] for scale in settings.scale_range])
    sides = augment.pixel_boxes(extremes, frames.shape[1:3])[:, :2]
    if (sides == size).all() and set(settings.aspect_ratio_range) == {1} and "colour" not in look:
        # Every crop has the size already, and copying costs a fraction of resampling.
        def copy(row: jax.Array, box: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice(frames, (row, box[2], box[3], 0), (1, *size, 3))[0]

        return jax.vmap(jax.vmap(copy, (0, None)))(rows, look[augment.BOX_KEYS[config.resize]])
    part = {"image": {camera: frames[rows]}, "augment": {camera: look}}
    pixels = augment_batch({"part": part}, config.images)["part"]["image"][camera]
    return jnp.round(pixels).astype(jnp.uint8)
