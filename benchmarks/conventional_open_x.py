"""The baseline for Open X: read each dataset with TFDS, standardise, chunk, mix, shuffle, decode.

It parses only the fields that it needs, resizes only frames of another size, and keeps no order.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.conventional_loader import SHUFFLED_FRAMES, tf
from benchmarks.open_x_data import EPISODES_PER_SHARD
from benchmarks.open_x_schemas import SCHEMAS, SECOND_SPLITS, SUFFIX, VERSIONS
from trackway.trees import flatten

PROPRIO = 8  # the widest state


class Tuning(NamedTuple):
    resize: str = "area"  # or a kernel of `tf.image.resize`, which is then antialiased
    calls: int = -1  # parallel calls that decode; -1 leaves it to tf.data
    fast_dct: bool = False


class Recipe(NamedTuple):
    """Keys, and columns as `key:start:stop`. A number stands for itself. `+` joins parts."""

    weight: float
    arm: str
    gripper: str  # a part, after the operations on it, outermost first
    proprio: str  # under `observation/`, as are the cameras
    primary: str = "image"
    wrist: str = ""
    language: str = ""


_ARM, _GRIP = "action/world_vector+action/rotation_delta", "action/gripper_closedness_action"
_LATCH, _FLIP, _A6 = f"latch {_GRIP}", "invert clip action:6:7", "action:0:6"
_N, _L = "observation/natural_language_instruction", "language_instruction"
_EULER, _WRIST = "action:0:3+euler action:3:7", ("image", "wrist_image")
_POSE = "base_pose_tool_reached+gripper_closed"

RECIPES = {
    "fractal20220817_data": Recipe(0.54087122203, _ARM, _LATCH, _POSE, language=_N),
    "kuka": Recipe(0.8341046294, _ARM, _LATCH, f"clip_function_input/{_POSE}"),
    "bridge_dataset": Recipe(
        1, "reached observation/state:0:6", "binarise action:6:7", "state", "image_0", "", _L
    ),
    "taco_play": Recipe(
        2,
        "action/rel_actions_world:0:6",
        "clip action/rel_actions_world:6:7",
        "robot_obs:0:6+robot_obs:7:8",
        *("rgb_static", "rgb_gripper", _N),
    ),
    "jaco_play": Recipe(
        1,
        "action/world_vector+0+0+0",
        *(_LATCH, "end_effector_cartesian_pos", "image", "image_wrist", _N),
    ),
    "berkeley_cable_routing": Recipe(1, _ARM, "0", "robot_state", "image", "wrist45_image"),
    "roboturk": Recipe(2, _ARM, f"invert clip {_GRIP}", "0", "front_rgb"),
    "nyu_door_opening_surprising_effectiveness": Recipe(1, _ARM, _LATCH, "0", "", "image"),
    "viola": Recipe(
        *(2, _ARM, f"invert clip {_GRIP}", "joint_states+gripper_states"),
        *("agentview_rgb", "eye_in_hand_rgb"),
    ),
    "berkeley_autolab_ur5": Recipe(2, _ARM, _LATCH, "robot_state:6:14", "image", "hand_image", _N),
    "toto": Recipe(1, _ARM, "action/open_gripper", "state"),
    "language_table": Recipe(
        0.1, "action+0+0+0+0", "1", "effector_translation", "rgb", "", "observation/instruction"
    ),
    f"stanford_hydra_dataset{SUFFIX}": Recipe(
        2, _A6, "invert action:6:7", "state:0:3+state:7:10+state:24:25", *_WRIST
    ),
    f"austin_buds_dataset{SUFFIX}": Recipe(1, _A6, _FLIP, "state:0:8", *_WRIST),
    f"nyu_franka_play_dataset{SUFFIX}": Recipe(3, "action:7:13", "clip action:13:14", "state:7:13"),
    f"furniture_bench_dataset{SUFFIX}": Recipe(
        0.1, _EULER, "invert clip action:7:8", "state:0:7+state:34:35", *_WRIST, _L
    ),
    f"ucsd_kitchen_dataset{SUFFIX}": Recipe(2, _A6, "action:6:7", "state:0:7", language=_L),
    f"austin_sailor_dataset{SUFFIX}": Recipe(1, _A6, _FLIP, "state", *_WRIST),
    f"austin_sirius_dataset{SUFFIX}": Recipe(1, _A6, _FLIP, "state", *_WRIST),
    "bc_z": Recipe(
        0.2,
        "action/future/xyz_residual:0:3+action/future/axis_angle_residual:0:3",
        "invert action/future/target_close:0:1",
        "present/xyz+present/axis_angle+present/sensed_close",
        language=_N,
    ),
    f"dlr_edan_shared_control{SUFFIX}": Recipe(1, _A6, "invert action:6:7", "state", language=_L),
    f"iamlab_cmu_pickup_insert{SUFFIX}": Recipe(1, _EULER, "action:7:8", "state:0:8", *_WRIST, _L),
    "utaustin_mutex": Recipe(1, _A6, _FLIP, "state:0:8", *_WRIST),
    "berkeley_fanuc_manipulation": Recipe(
        2, "action", "invert observation/state:6:7", "state:0:7", *_WRIST, _L
    ),
    "cmu_stretch": Recipe(1, _A6, "action:6:7", "state:0:3+0+0+0+state:3:4", language=_L),
}


def _latch(commands: Any) -> Any:
    decisive = tf.abs(commands[:, 0]) > 0.1
    opens = tf.cast(tf.boolean_mask(commands, decisive) < 0, tf.float32)
    before = tf.concat([1 - opens[:1], [[1.0]]], 0)[:1]
    return tf.gather(tf.concat([before, opens], 0), tf.cumsum(tf.cast(decisive, tf.int32)))


def _binarise(values: Any) -> Any:
    settled = (values[:, 0] > 0.95) | (values[:, 0] < 0.05)
    states = tf.concat(
        [tf.cast(tf.boolean_mask(values, settled) > 0.5, tf.float32), values[-1:]], 0
    )
    return tf.gather(states, tf.cumsum(tf.cast(settled, tf.int32), exclusive=True))


def _euler(quaternions: Any) -> Any:
    x, y, z, w = tf.unstack(quaternions, 4, axis=1)
    roll = tf.atan2(2 * (w * x + y * z), 1 - 2 * (x * x + y * y))
    yaw = tf.atan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
    return tf.stack([roll, tf.asin(tf.clip_by_value(2 * (w * y - x * z), -1, 1)), yaw], 1)


OPERATIONS = {
    "clip": lambda values: tf.clip_by_value(values, 0, 1),
    "invert": lambda values: 1 - values,
    "reached": lambda values: tf.roll(values, -1, 0) - values,
    "latch": _latch,
    "binarise": _binarise,
    "euler": _euler,
}


def conventional(
    root: Path,
    config: Mapping[str, Any],
    shares: Mapping[str, float],
    statistics: Mapping[str, Any],
    tuning: Tuning,
    shuffled: int = SHUFFLED_FRAMES,
) -> Any:
    """`statistics` has each dataset's `action` and `proprio`, each a mean and a deviation."""
    names = sorted(RECIPES)
    datasets = [
        _samples(root, name, number, config, statistics[name]) for number, name in enumerate(names)
    ]
    mixed = tf.data.Dataset.sample_from_datasets(datasets, [shares[name] for name in names])

    def decode(sample: dict[str, Any]) -> dict[str, Any]:
        sizes = config["images"].items()
        return sample | {name: _frames(sample[name], size, tuning) for name, size in sizes}

    decoded = mixed.shuffle(shuffled).map(decode, tuning.calls, deterministic=False)
    return decoded.batch(config["batch_size"], drop_remainder=True).prefetch(2)


def _frames(encoded: Any, size: list[int], tuning: Tuning) -> Any:
    def resized(frames: Any, method: str) -> Any:
        pixels = tf.image.resize(frames, size, method, antialias=method == tuning.resize)
        if method.startswith("lanczos"):  # which overshoots
            pixels = tf.clip_by_value(pixels, 0, 255)
        return tf.cast(pixels + 0.5, tf.uint8)

    def present() -> Any:
        dct = "INTEGER_FAST" if tuning.fast_dct else "INTEGER_ACCURATE"
        # This operation reads PNGs too.
        frames = tf.stack([tf.io.decode_jpeg(e, 3, dct_method=dct) for e in tf.unstack(encoded)])
        stored = tf.shape(frames)[1:3]
        cases = [(tf.reduce_all(stored == size), lambda: frames)]
        if tuning.resize == "area":  # It would repeat the pixels of a frame that grows.
            cases.append((tf.reduce_all(stored <= size), lambda: resized(frames, "bilinear")))
        return tf.case(cases, lambda: resized(frames, tuning.resize))

    shape = [encoded.shape[0], *size, 3]
    frames = tf.cond(encoded[0] == "", lambda: tf.zeros(shape, tf.uint8), present)
    return tf.ensure_shape(frames, shape)


def _samples(
    root: Path, name: str, number: int, config: Mapping[str, Any], statistics: Mapping[str, Any]
) -> Any:
    import tensorflow_datasets as tfds

    recipe, fields = RECIPES[name], flatten(SCHEMAS[name]["steps"])

    def chunk(episode: dict[str, Any]) -> dict[str, Any]:
        steps = flatten(episode["steps"])
        stored = tf.shape(steps["is_last"])[0]

        def join(parts: str, prefix: str = "") -> Any:
            columns = []
            for part in parts.split("+"):
                *operations, place = part.split()
                key, *bounds = (prefix + place).split(":")
                if place.isdigit():
                    values = tf.fill([stored, 1], float(place))
                elif fields[key].encoding == "zlib":
                    values = tf.io.decode_raw(
                        tf.io.decode_compressed(steps[key], "ZLIB"), "float32"
                    )
                else:
                    values = tf.cast(steps[key], tf.float32)
                values = tf.reshape(values, [stored, 1 if place.isdigit() else fields[key].size])
                values = values[:, slice(*map(int, bounds))] if bounds else values
                for operation in reversed(operations):
                    values = OPERATIONS[operation](values)
                columns.append(values)
            return tf.concat(columns, 1)

        action, proprio = (
            (values - np.float32(statistics[key][0])) / np.float32(statistics[key][1])
            for key, values in (
                ("action", join(f"{recipe.arm}+{recipe.gripper}")),
                ("proprio", join(recipe.proprio, "observation/")),
            )
        )
        length = stored - 1 if "reached" in recipe.arm else stored
        now = tf.range(length)
        history = tf.maximum(now[:, None] + tf.range(1 - config["n_obs"], 1), 0)
        ahead = now[:, None] + tf.range(config["n_action"])
        blank = tf.fill([stored], "")
        text = steps.get(recipe.language, blank)
        if text.dtype != tf.string:  # Bytes, padded with zeros. An episode has one instruction.
            codes = tf.boolean_mask(text[0], text[0] != 0)
            text = tf.fill([stored], tf.strings.unicode_encode(codes, "UTF-8"))
        # An id ends in "-<shard>-of-<shards>__<record>".
        place = tf.strings.regex_replace(episode["tfds_id"], r".*-(\d+)-of-\d+__", r"\1 ")
        shard, record = tf.unstack(tf.strings.to_number(tf.strings.split(place), tf.int32), 2)
        return {
            "proprio": tf.gather(
                tf.pad(proprio, [[0, 0], [0, PROPRIO - proprio.shape[1]]]), history
            ),
            "action": tf.gather(action, tf.minimum(ahead, length - 1)),
            "action_mask": ahead < length,
            "language_instruction": text[:length],
            "primary": tf.gather(steps.get(f"observation/{recipe.primary}", blank), history),
            "wrist": tf.gather(steps.get(f"observation/{recipe.wrist}", blank), history),
            "ids": tf.stack(
                [now * 0 + number, now * 0 + shard * EPISODES_PER_SHARD + record, now], 1
            ),
        }

    builder = tfds.builder_from_directory(str(root / name / VERSIONS[name]))
    needed = {"steps": tfds.features.Dataset(_needed(name, builder.info.features["steps"]))}
    # Skipping gives whole columns, with frames still encoded.
    decoders = tfds.decode.PartialDecoding(needed, decoders={"steps": tfds.decode.SkipDecoding()})
    # By itself it cannot select among a step's fields.
    decoders.extract_features = lambda _: tfds.features.FeaturesDict(needed)
    episodes = builder.as_dataset(
        split="train" if SECOND_SPLITS.get(name) == "val" else "train[:95%]",
        shuffle_files=True,
        decoders=decoders,
        read_config=tfds.ReadConfig(
            try_autocache=False,
            add_tfds_id=True,
            skip_prefetch=True,
            interleave_cycle_length=1,
            num_parallel_calls_for_interleave_files=1,
            num_parallel_calls_for_decode=1,
        ),
    )
    return episodes.repeat().map(chunk).unbatch()


def _needed(name: str, features: Any) -> dict[str, Any]:
    """Those of a step's features that the dataset's recipe reads."""
    recipe = RECIPES[name]

    def keys(parts: str) -> list[str]:
        return [part.split()[-1].split(":")[0] for part in parts.split("+")]

    observed = (*keys(recipe.proprio), recipe.primary, recipe.wrist)
    read = {"is_last", recipe.language, *keys(f"{recipe.arm}+{recipe.gripper}")}
    read |= {f"observation/{key}" for key in observed}
    needed: dict[str, Any] = {}
    for key in read & flatten(SCHEMAS[name]["steps"]).keys():
        group, _, inner = key.partition("/")
        if inner:
            needed.setdefault(group, {})[inner] = features[group][inner]
        else:
            needed[key] = features[key]
    return needed
