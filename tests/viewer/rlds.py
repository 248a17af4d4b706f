"""Small datasets as another tool would write them, made in milliseconds and without TensorFlow."""

import json

import cv2
import numpy as np

from tests.support.lerobot import painted
from trackway.data.storage.examples import encode_example
from trackway.data.storage.records import write_record
from trackway.data.storage.schema import TEXT, Field
from trackway.data.storage.shards import StoredSplit

STEPS = 40
MARKUP = '</script><img src=x onerror="document.title=1"><b>100%_\'$$x$$</b>'
INSTRUCTIONS = ["open the drawer", "Öffne die TÜR", MARKUP]


def encoded(frames, kind):
    """As TFDS stores images. A float's four bytes are an RGBA pixel."""
    frames = np.asarray(frames)
    is_float = frames.dtype == np.float32
    stored = frames.view(np.uint8)[..., [2, 1, 0, 3]] if is_float else frames[..., ::-1]
    images = [cv2.imencode(f".{kind}", frame)[1].tobytes() for frame in stored]
    return Field(frames.shape[1:], frames.dtype.name, kind), images


def write(folder, splits, per_shard=4, indexed=True, **manifest):
    """An episode maps step keys to arrays, lists of text or `encoded` frames. `file_path` is its own."""
    folder.mkdir(parents=True)
    listed = []
    for split, episodes in splits.items():
        shards = [episodes[at : at + per_shard] for at in range(0, len(episodes), per_shard)]
        for number, shard in enumerate(shards):
            with (folder / f"d-{split}.tfrecord-{number:05}-of-{len(shards):05}").open(
                "wb"
            ) as file:
                for episode in shard:
                    columns = dict(_column(key, values) for key, values in episode.items())
                    write_record(file, encode_example(columns))
        listed.append({"name": split, "shardLengths": [str(len(shard)) for shard in shards]})
    features = _features({name: field for name, (field, _) in columns.items()})
    members = features["featuresDict"]["features"]
    members["steps"] = {"sequence": {"feature": members["steps"]}}
    (folder / "features.json").write_text(json.dumps(features))
    (folder / "dataset_info.json").write_text(json.dumps({"name": "d", "splits": listed}))
    if manifest:
        (folder / "manifest.json").write_text(json.dumps({"format_version": 1, **manifest}))
    for split in splits if indexed else ():
        StoredSplit(folder, split)
    return folder


def _column(key, values):
    if key == "file_path":
        return "episode_metadata/file_path", (TEXT, [values.encode()])
    if isinstance(values, list):
        values = TEXT, [text.encode() for text in values]
    elif isinstance(values, np.ndarray):
        values = Field.tensor(values.shape[1:], values.dtype), values
    return f"steps/{key}", values


def _features(fields):
    members = {}
    for name in {key.split("/")[0] for key in fields}:
        if (field := fields.get(name)) is None:
            inner = {k.split("/", 1)[1]: f for k, f in fields.items() if k.startswith(f"{name}/")}
            members[name] = _features(inner)
            continue
        spec = {"shape": {"dimensions": field.shape}, "dtype": field.dtype}
        if field.is_image:
            members[name] = {"image": spec | {"encodingFormat": field.encoding}}
        else:
            tensor = {"tensor": spec | {"encoding": field.encoding}}
            members[name] = {"text": {}} if field == TEXT else tensor
    return {"featuresDict": {"features": members}}


def arm_episode(number, length):
    """Step t shows t in both cameras, and has the state (t, -t, number) and the action 2t."""
    steps = np.arange(length, dtype=np.float32)[:, None]
    depth = np.full((length, 16, 16, 1), 1000, np.uint16) + np.uint16(10 * steps)[..., None, None]
    depth[:, :8, :8], depth[:, 8:, 8:] = 0, 1000
    return {
        "observation/front": encoded([painted(t, 0) for t in range(length)], "jpeg"),
        "observation/wrist": encoded([painted(t, 1) for t in range(length)], "png"),
        "observation/depth": encoded(depth, "png"),
        "observation/state": np.hstack([steps, -steps, 0 * steps + number]),
        "action": 2 * steps,
        "language_instruction": [INSTRUCTIONS[number % 3]] * length,
        "is_first": steps[:, 0] == 0,
        "is_last": steps[:, 0] == length - 1,
        "file_path": f"day_{number // 5}/take_{9 - number}.bag",
    }


def write_arm(folder, indexed=True):
    """Episodes 0 to 7 train, 8 and 9 validate. 3 has a NaN at step 7, and 9 is a copy of 0."""
    episodes = [arm_episode(number, STEPS - number % 4) for number in range(9)]
    episodes[3]["observation/state"][7, 1] = np.nan
    episodes.append(episodes[0] | {"file_path": "copy.bag"})
    names = {"observation/state": ["shoulder", "elbow", MARKUP]}
    splits = {"val": episodes[8:], "train": episodes[:8]}
    return write(folder, splits, indexed=indexed, fps=20, names=names)


def flip_a_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
