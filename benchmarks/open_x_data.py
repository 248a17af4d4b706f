"""Writes made-up episodes in the schemas of Open X-Embodiment, for the tests and the benchmark.

Records are encoded a column at a time, because TFDS would take minutes over 27 datasets.
"""

import dataclasses
import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.open_x_schemas import SCHEMAS, SUFFIX, VERSIONS, Tree
from trackway.data.storage.examples import encode_example
from trackway.data.storage.records import write_record
from trackway.data.storage.schema import FEATURES_FILE, INFO_FILE, Field
from trackway.trees import flatten, map_leaves

Episode = dict[str, Any]  # a column for each step field: an array, or a list of byte strings
Frames = Callable[[str, Field, int], list[bytes]]  # from a camera's key, its field and a length

# Episodes take these in turn, repeating one that is too short.
RELATIVE_COMMANDS = (
    (0, 0.05, 0.8, 0, -0.6, 0),
    (0, 0, -1, 0, 1, 0),
    (0, 0.1, -0.1, 0.09, 0),  # no command, though two lie on the thresholds
    (0.1, -0.1001, 0.1, 0.1001, -0.1, 1, 0.4),
    (1,),
    (0, -1),
    (0,),
    (-1, -1, 1, 1),
)
BRIDGE_COMMANDS = (
    (1, 0.7, 0.3, 0.01, 0.5, 0.98),
    (0, 0.96, 0.8, 0.6, 0.3, 0.4),  # ends in transit
    (0.95, 0, 0.05, 1, 0.5),
    (0.9501, 0.0499, 0.9501, -1, 0.5, 0.5, 0),
    (1,),
    (0.5, 1),
    (0.5,),
    (1, 0.5, 0.2, 1.5),
)
_HAVE_QUATERNIONS = (f"furniture_bench_dataset{SUFFIX}", f"iamlab_cmu_pickup_insert{SUFFIX}")
_NAME = "generated"  # which no entry of TFDS's catalogue has
EPISODES_PER_SHARD = 5
_SETTINGS = {
    "jpeg": [cv2.IMWRITE_JPEG_QUALITY, 95],
    "png": [cv2.IMWRITE_PNG_COMPRESSION, 6, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_ALL_FILTERS],
}


def with_frames_of(size: tuple[int, int], schema: Tree) -> Tree:
    """The schema with every image and depth tensor at another size."""

    def shrink(field: Field) -> Field:
        if len(field.shape) < 2 or field.size < 1000:
            return field
        return dataclasses.replace(field, shape=(*size, *field.shape[2:]))

    return map_leaves(shrink, schema)


def encode_frame(pixels: np.ndarray, field: Field) -> bytes:
    """With the settings of TensorFlow's encoders, which TFDS uses."""
    if field.dtype == "float32":  # TFDS keeps each float's four bytes as an RGBA pixel.
        pixels = cv2.cvtColor(pixels[..., :1].astype("<f4").view(np.uint8), cv2.COLOR_RGBA2BGRA)
    else:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(f".{field.encoding}", pixels, _SETTINGS[field.encoding])[1].tobytes()


def make_episode(
    name: str, schema: Tree, number: int, length: int, frames: Frames, instruction: str
) -> Episode:
    """Random values, but for those that a rule of the standard action depends on."""
    rng = np.random.default_rng([zlib.crc32(name.encode()), number])
    episode: Episode = {}
    for key, field in flatten(schema["steps"]).items():
        if field.is_image:
            episode[key] = frames(key, field, length)
        elif field.encoding == "text":
            is_main = key in ("observation/natural_language_instruction", "language_instruction")
            episode[key] = [(instruction if is_main else f"the text of {key}").encode()] * length
        else:
            episode[key] = _random_values(rng, field, length)
    episode["is_first"] = np.arange(length) == 0
    episode["is_last"] = np.arange(length) == length - 1
    episode["is_terminal"] = episode["is_last"] & (number % 2 == 0)
    if (commands := episode.get("action/gripper_closedness_action")) is not None:
        commands.flat = np.resize(RELATIVE_COMMANDS[number % len(RELATIVE_COMMANDS)], length)
    if name == "bridge_dataset":
        episode["action"][:, 6] = np.resize(BRIDGE_COMMANDS[number % len(BRIDGE_COMMANDS)], length)
    if name in _HAVE_QUATERNIONS:
        turns = rng.normal(size=(length, 4))
        episode["action"][:, 3:7] = turns / np.linalg.norm(turns, axis=1, keepdims=True)
    if (codes := episode.get("observation/instruction")) is not None:
        codes[:] = np.frombuffer(instruction.encode().ljust(codes.shape[1], b"\0"), np.uint8)
    return episode


def write_dataset(
    root: Path,
    name: str,
    splits: Mapping[str, Sequence[Episode]],
    schema: Tree | None = None,
) -> Path:
    """Write `root/<name>/<version>` as TFDS would, with no index."""
    schema, folder = schema or SCHEMAS[name], root / name / VERSIONS[name]
    folder.mkdir(parents=True)
    listed = []
    for split, episodes in splits.items():
        starts = range(0, len(episodes), EPISODES_PER_SHARD)
        shards = [episodes[start : start + EPISODES_PER_SHARD] for start in starts]
        size = 0
        for number, shard in enumerate(shards):
            path = folder / f"{_NAME}-{split}.tfrecord-{number:05}-of-{len(shards):05}"
            size += _write_shard(path, schema, shard)
        lengths = [str(len(shard)) for shard in shards]
        listed.append({"name": split, "shardLengths": lengths, "numBytes": str(size)})
    info = {"name": _NAME, "version": VERSIONS[name], "fileFormat": "tfrecord", "splits": listed}
    (folder / INFO_FILE).write_text(json.dumps(info))
    (folder / FEATURES_FILE).write_text(json.dumps(_describe(schema)))
    return folder


def _random_values(rng: np.random.Generator, field: Field, length: int) -> np.ndarray:
    shape = (length, *field.shape)
    if "float" not in field.dtype:
        return rng.integers(0, 2, shape).astype(field.dtype)
    # Any column may be a gripper's, so each has values beyond, at and between its ends.
    values = rng.random(shape, np.float32) * 3 - 1.25
    return np.where(rng.random(shape) < 0.25, values.round(), values).astype(field.dtype)


def _write_shard(path: Path, schema: Tree, episodes: Iterable[Episode]) -> int:
    columns: dict[str, tuple[Field, Any]] = {
        key: (field, [b"made up"] if field.encoding == "text" else np.ones(1, field.dtype))
        for key, field in flatten(schema).items()
        if not key.startswith("steps/")
    }
    with path.open("wb") as file:
        for episode in episodes:
            for key, field in flatten(schema["steps"]).items():
                column = episode[key]
                if field.encoding == "zlib":
                    column = [zlib.compress(row.tobytes()) for row in column]
                columns[f"steps/{key}"] = field, column
            write_record(file, encode_example(columns))
        return file.tell()


def _describe(node: Tree | Field, name: str = "") -> dict[str, Any]:
    """A part of a schema, as `features.json` has it."""

    def feature(python_class: str, **body: Any) -> dict[str, Any]:
        return {"pythonClassName": f"tensorflow_datasets.core.features.{python_class}", **body}

    if name == "steps":
        sequence = {"feature": _describe(node), "length": "-1"}
        return feature("dataset_feature.Dataset", sequence=sequence)
    if isinstance(node, dict):
        features = {key: _describe(inner, key) for key, inner in node.items()}
        return feature("features_dict.FeaturesDict", featuresDict={"features": features})
    if node.encoding == "text":
        return feature("text_feature.Text", text={})
    common = {"shape": {"dimensions": list(map(str, node.shape))}, "dtype": node.dtype}
    if node.is_image:
        return feature("image_feature.Image", image=common | {"encodingFormat": node.encoding})
    return feature("tensor_feature.Tensor", tensor=common | {"encoding": node.encoding})
