"""The `stream` feed's decoding and augmentation, for one sample at a time."""

import functools
from collections.abc import Callable
from typing import Any

from pipelines.stream.arrays import tf, xp
from pipelines.stream.rows import EpisodeSource
from trackway.data.config import DataConfig, Resize
from trackway.data.fields.cameras import Camera
from trackway.data.fields.structure import BatchSpec
from trackway.data.images import augment, depth
from trackway.data.images.cameras import delivered_size
from trackway.data.sampling.features import Batch
from trackway.data.storage.schema import Field


def encoded_frames(source: EpisodeSource, camera: Camera | None, episodes: Any, steps: Any) -> Any:
    """A string for each of `steps`, so that samples mix however their datasets store a camera."""
    if camera is None or camera.stored.is_image:
        return source.texts(camera.key if camera else None, episodes, steps)
    planes = tf.cast(source.values(camera.key, episodes, steps), tf.float32)
    planes = tf.reshape(planes, (-1, *camera.stored.shape[:2]))
    strings = tf.map_fn(tf.io.serialize_tensor, planes, fn_output_signature=tf.string)
    return tf.ensure_shape(tf.reshape(strings, tf.shape(steps)), steps.shape)


def decode_images(
    config: DataConfig, structure: BatchSpec, sample: Batch, seed: Any = None
) -> Batch:
    """Replace encoded frames with pixels. Without a `seed` they are centre crops."""
    parts = [name for name, value in sample.items() if isinstance(value, dict) and "image" in value]
    is_deferred = config.augment.on_device and seed is not None
    for part in parts:
        for name, size in config.images.items():
            crop, colour = _draw(config, name, part, seed)
            is_depth = name in structure.depth_cameras
            if is_deferred and not is_depth:
                size = delivered_size(config, structure, name)
                look = {augment.BOX_KEYS[config.resize]: augment.pixel_boxes(crop, size, xp)[0]}
                look |= {} if colour is None else {"colour": colour}
                sample[part].setdefault("augment", {})[name] = look
                crop, colour = tf.constant(augment.centre_crops(1.0, 1)), None
            view = (
                functools.partial(_depth_view, crop, size)
                if is_depth
                else functools.partial(_view, crop, colour, size, config.resize)
            )
            frames = _as_its_dataset_stores(config, structure, sample, part, name, view)
            sample[part]["image"][name] = frames[0] if part == "goal" else frames
            if is_depth:
                depth.put(sample[part], name, sample[part]["image"].pop(name))
        if not sample[part]["image"]:
            del sample[part]["image"]
    return sample


def _draw(config: DataConfig, camera: str, part: str, seed: Any) -> tuple[Any, Any]:
    """A crop [1, 4], and a colour matrix or None."""
    settings, goal = config.augment, config.goal
    if seed is None:
        return tf.constant(augment.centre_crops(settings.centre_scale, 1)), None
    apart = part == "goal" and goal is not None and not goal.aligned
    number = list(config.images).index(settings.same_as.get(camera, camera))
    key = tf.stack([seed, tf.constant(2 * number + apart, tf.int64)])
    draws = tf.random.stateless_uniform((1, augment.DRAWS), key)
    colour = augment.colour_matrices(settings, draws, xp)[0] if settings.changes_colour else None
    return augment.random_crops(settings, draws, xp), colour


def _as_its_dataset_stores(
    config: DataConfig,
    structure: BatchSpec,
    sample: Batch,
    part: str,
    name: str,
    view: Callable[[Camera, Any], Any],
) -> Any:
    """`view` of each frame. Decoders are fixed in the graph, so each dataset gets its own branch."""
    encoded = tf.unstack(sample[part]["image"][name])
    cameras = {
        config.dataset_id(dataset): layout.cameras[name]
        for dataset, layout in structure.layouts.items()
        if name in layout.cameras
    }
    kinds = list(dict.fromkeys(cameras.values())) or [
        Camera(name, Field((-1, -1, 3), "uint8", "png"))
    ]
    branches = [lambda kind=kind: tf.stack([view(kind, one) for one in encoded]) for kind in kinds]
    if len(kinds) == 1:
        return branches[0]()
    # A dataset that lacks the camera has no bytes, which every branch turns into zeros.
    table = [kinds.index(cameras.get(number, kinds[0])) for number in range(len(config.datasets))]
    return tf.switch_case(tf.gather(table, sample["dataset_id"]), branches)


def _view(
    crop: Any, colour: Any, size: tuple[int, int], method: Resize, camera: Camera, data: Any
) -> Any:
    def decode() -> Any:
        # decode_jpeg reads PNG too.
        frame = tf.io.decode_jpeg(data, 3, camera.reduction, dct_method="INTEGER_ACCURATE")
        height, width, top, left = tf.unstack(augment.pixel_boxes(crop, tf.shape(frame)[:2], xp)[0])
        region = frame[top : top + height, left : left + width]
        if method == "area":  # It shrinks what is too large, and the next resize grows the rest.
            region = tf.image.resize(region, tf.minimum(tf.shape(region)[:2], size), "area")
        pixels = tf.image.resize(region, size)
        if colour is not None:
            pixels = tf.tensordot(pixels, colour[:, :3], [[2], [1]]) + colour[:, 3]
        return tf.saturate_cast(pixels + 0.5, tf.uint8)

    return tf.cond(data == "", lambda: tf.zeros((*size, 3), tf.uint8), decode)


def _depth_view(crop: Any, size: tuple[int, int], camera: Camera, data: Any) -> Any:
    """As `trackway.data.images.depth.crop`."""

    def decode() -> Any:
        if not camera.stored.is_image:
            frame = tf.ensure_shape(tf.io.parse_tensor(data, tf.float32), (None, None))
        elif camera.stored.dtype == "float32":  # TFDS keeps each float's bytes as an RGBA pixel.
            frame = tf.bitcast(tf.io.decode_png(data, 4), tf.float32)
        else:
            frame = tf.cast(tf.io.decode_png(data, 1, tf.uint16)[..., 0], tf.float32)
        height, width, top, left = tf.unstack(augment.pixel_boxes(crop, tf.shape(frame), xp)[0])
        rows = tf.gather(frame, depth.nearest(top, height, size[0]))
        metres = tf.gather(rows, depth.nearest(left, width, size[1]), axis=1) * camera.depth_unit
        return tf.where(tf.math.is_finite(metres) & (metres > 0), metres, 0.0)[..., None]

    frame = tf.cond(tf.strings.length(data) > 0, decode, lambda: tf.zeros((*size, 1)))
    return tf.ensure_shape(frame, (*size, 1))
