"""The `stream` feed's decoding and augmentation, for one sample at a time."""

from typing import Any

from pipelines.stream.arrays import tf, xp
from trackway.data.config import DataConfig
from trackway.data.fields.structure import BatchSpec
from trackway.data.images import augment
from trackway.data.images.cameras import delivered_size
from trackway.data.sampling.features import Batch


def decode_images(
    config: DataConfig, structure: BatchSpec, sample: Batch, seed: Any = None
) -> Batch:
    """Replace encoded frames with pixels. Without a `seed` they are centre crops."""
    settings, goal = config.augment, config.goal
    for number, (camera, size) in enumerate(config.images.items()):
        for part in [
            name for name, value in sample.items() if isinstance(value, dict) and "image" in value
        ]:
            crop, colour = tf.constant(augment.centre_crops(settings.centre_scale, 1)), None
            if seed is not None:
                apart = part == "goal" and goal is not None and not goal.aligned
                key = tf.stack([seed, tf.constant(2 * number + apart, tf.int64)])
                draws = tf.random.stateless_uniform((1, augment.DRAWS), key)
                crop = augment.random_crops(settings, draws, xp)
                colour = (
                    augment.colour_matrices(settings, draws, xp)[0]
                    if settings.changes_colour
                    else None
                )
                if settings.on_device:
                    size = delivered_size(config, structure, camera)
                    look = {"box": augment.pixel_boxes(crop, size, xp)[0]}
                    look |= {} if colour is None else {"colour": colour}
                    sample[part].setdefault("augment", {})[camera] = look
                    crop, colour = tf.constant(augment.centre_crops(1.0, 1)), None
            frames = [
                _frame(data, crop, colour, size)
                for data in tf.unstack(sample[part]["image"][camera])
            ]
            sample[part]["image"][camera] = frames[0] if part == "goal" else tf.stack(frames)
    return sample


def _frame(data: Any, crop: Any, colour: Any, size: tuple[int, int]) -> Any:
    def decode() -> Any:
        # decode_jpeg reads PNG too.
        frame = tf.io.decode_jpeg(data, channels=3, dct_method="INTEGER_ACCURATE")
        height, width, top, left = tf.unstack(augment.pixel_boxes(crop, tf.shape(frame)[:2], xp)[0])
        pixels = tf.image.resize(frame[top : top + height, left : left + width], size)
        if colour is not None:
            pixels = tf.tensordot(pixels, colour[:, :3], [[2], [1]]) + colour[:, 3]
        return tf.saturate_cast(pixels + 0.5, tf.uint8)

    return tf.cond(data == "", lambda: tf.zeros((*size, 3), tf.uint8), decode)
