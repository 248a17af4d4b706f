"""The loader baseline: interleave episodes, chunk, flatten, shuffle, decode, augment and batch."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workload import ACTION, SIDE, STATE
from pipelines.tensorflow_setup import import_tensorflow

tf = import_tensorflow()

SHUFFLED_FRAMES = 10_000


class Tuning(NamedTuple):
    calls: int  # parallel calls of each stage; -1 leaves it to tf.data
    flatten: str  # "unbatch" or "interleave"
    fast_dct: bool = False


def conventional(folder: Path, config: dict[str, Any], tuning: Tuning) -> Any:
    """It parses only the fields that it needs, decodes only the crop, and keeps no order."""
    statistics = json.loads((folder / "statistics.json").read_text())["fields"]
    has_images, augment = "images" in config, config.get("augment", {})
    parallel = {"num_parallel_calls": tuning.calls, "deterministic": False}

    def chunk(record: Any) -> dict[str, Any]:
        types = {"observation/state": tf.float32, "action": tf.float32}
        types |= {"observation/camera": tf.string} if has_images else {}
        spec = {f"steps/{k}": tf.io.FixedLenSequenceFeature([], t, True) for k, t in types.items()}
        parsed = tf.io.parse_single_example(record, spec)
        state, action = (
            (tf.reshape(parsed[f"steps/{key}"], (-1, width)) - np.float32(statistics[key]["mean"]))
            / np.float32(statistics[key]["std"])
            for key, width in (("observation/state", STATE), ("action", ACTION))
        )
        length = tf.shape(action)[0]
        history = tf.maximum(tf.range(length)[:, None] + tf.range(1 - config["n_obs"], 1), 0)
        ahead = tf.range(length)[:, None] + tf.range(config["n_action"])
        steps = {
            "state": tf.gather(state, history),
            "action": tf.gather(action, tf.minimum(ahead, length - 1)),
            "mask": ahead < length,
        }
        return steps | (
            {"image": tf.gather(parsed["steps/observation/camera"], history)} if has_images else {}
        )

    def decode(step: dict[str, Any]) -> dict[str, Any]:
        side = tf.cast(SIDE * tf.random.uniform([], *augment["scale_range"]), tf.int32)
        window = tf.concat([tf.random.uniform([2], 0, SIDE - side + 1, tf.int32), [side, side]], 0)
        method = "INTEGER_FAST" if tuning.fast_dct else "INTEGER_ACCURATE"
        crops = [
            tf.io.decode_and_crop_jpeg(data, window, channels=3, dct_method=method)
            for data in tf.unstack(step["image"], config["n_obs"])
        ]
        frames = tf.image.resize(tf.stack(crops), config["images"]["camera"])
        if "hue" in augment:
            frames = tf.image.random_brightness(frames, 255 * augment["brightness"])
            frames = tf.image.random_contrast(frames, *augment["contrast_range"])
            frames = tf.image.random_saturation(frames, *augment["saturation_range"])
            frames = tf.clip_by_value(tf.image.random_hue(frames, augment["hue"]), 0, 255)
        # Bytes, as Trackway gives them: batching floats would copy four times as much.
        return step | {"image": tf.cast(frames, tf.uint8)}

    shards = sorted(map(str, folder.glob("*-train.tfrecord-*")))
    files = tf.data.Dataset.from_tensor_slices(shards).shuffle(len(shards)).repeat()
    episodes = files.interleave(tf.data.TFRecordDataset, cycle_length=4, **parallel).map(
        chunk, **parallel
    )
    if tuning.flatten == "unbatch":
        steps = episodes.unbatch()
    else:
        steps = episodes.interleave(tf.data.Dataset.from_tensor_slices, cycle_length=4)
    steps = steps.shuffle(SHUFFLED_FRAMES)
    steps = steps.map(decode, **parallel) if has_images else steps
    return steps.batch(config["batch_size"], drop_remainder=True).prefetch(2)
