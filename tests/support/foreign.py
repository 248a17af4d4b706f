"""RLDS datasets written by a stock TFDS builder, with no Trackway code involved."""

import json

import numpy as np

from tests.support import smooth_frames
from trackway.trees import flatten, map_leaves


def write_rlds(data_dir, step_features, splits, metadata_features=None, shards=None):
    """`splits` maps a name to episodes; an episode is a nested dict of columns."""
    import tensorflow_datasets as tfds

    class Foreign(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"steps": tfds.features.Dataset(step_features)}
            if metadata_features:
                features["episode_metadata"] = metadata_features
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
            )

        def _split_generators(self, dl_manager):
            return {name: self._generate_examples(episodes) for name, episodes in splits.items()}

        def _generate_examples(self, episodes):
            for number, episode in enumerate(episodes):
                columns = {k: v for k, v in episode.items() if k != "episode_metadata"}
                length = len(next(iter(flatten(columns).values())))
                steps = [map_leaves(lambda c, t=t: c[t], columns) for t in range(length)]
                yield (
                    number,
                    {k: episode[k] for k in episode.keys() - columns.keys()} | {"steps": steps},
                )

    builder = Foreign(data_dir=str(data_dir))
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    builder.download_and_prepare(download_config=config)
    return data_dir / "foreign" / "1.0.0"


def envlogger_rlds(folder, endings, crashed=0):
    """As envlogger's TFDS backend writes: two steps and a filler to an episode, two to a shard.

    An ending is "terminal", "timeout" or "cut". The last `crashed` shards are not listed.
    """
    import tensorflow_datasets as tfds

    vector = tfds.features.Tensor(shape=(2,), dtype=np.float32)
    step = {"observation": vector, "action": vector, "reward": np.float32, "discount": np.float32}
    step |= dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)
    features = {"steps": tfds.features.Dataset(step), "operator": tfds.features.Text()}
    identity = tfds.core.DatasetIdentity("logged", tfds.core.Version("0.0.1"), str(folder), "")
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    folder.mkdir(parents=True)
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=2)
    writer.initialize_splits(["train"])
    for number, ending in enumerate(endings):
        steps = [
            {
                "observation": np.float32([number, t]),
                "action": np.float32([1 + number, 1 + t]) * (t < 2),
                "reward": float(t < 2),
                "discount": float(t < 2 - (ending == "terminal")),
                "is_first": t == 0,
                "is_last": t == 2 and ending != "cut",
                "is_terminal": t == 2 and ending == "terminal",
            }
            for t in range(3)
        ]
        writer.add_examples({"train": [{"steps": steps, "operator": "ada"}]})
    writer.close_all()
    listed = json.loads((folder / "dataset_info.json").read_text())
    lengths = listed["splits"][0]["shardLengths"]
    del lengths[len(lengths) - crashed :]
    (folder / "dataset_info.json").write_text(json.dumps(listed))
    return folder


def sequences_rlds(data_dir):
    """One episode of 4 steps with TFDS's less usual features. At step t, `joints` is [t, 1, 2]."""
    import tensorflow_datasets as tfds

    kinds, steps = tfds.features, np.arange(4)
    label = kinds.ClassLabel(names=["no", "yes"])
    exact = kinds.Tensor(shape=(2,), dtype=np.float64, encoding="bytes")
    frames = np.zeros((4, 2, 8, 8, 3), np.uint8)
    observation = {
        "joints": (kinds.Sequence(np.float32, length=3), [[t, 1, 2] for t in steps]),
        "grid": (
            kinds.Sequence(kinds.Sequence(np.int32, length=2), length=3),
            100 * np.arange(24).reshape(4, 3, 2),
        ),
        "fingers": (kinds.Sequence({"touch": label}, length=2), [[{"touch": 0}, {"touch": 1}]] * 4),
        "height": (kinds.Scalar(np.float32), steps / 2),
        "holding": (label, steps % 2),
        "contacts": (kinds.Sequence(np.float32), [[1.0] * (t + 1) for t in steps]),
        "exact": (kinds.Sequence(exact, length=3), np.ones((4, 3, 2))),
        "clip": (kinds.Video(shape=(2, 8, 8, 3)), frames),
        "maybe": (kinds.Tensor(shape=(), dtype=np.float32, optional=True), steps / 4),
    }
    features, columns = ({name: pair[at] for name, pair in observation.items()} for at in (0, 1))
    metadata = {"goal": kinds.Sequence(np.float32, length=2), "photo": kinds.Image(shape=(8, 8, 3))}
    episode = {
        "observation": columns,
        "action": steps + 0.5,
        "episode_metadata": {"goal": [7, 8], "photo": frames[0, 0]},
    }
    step = {"observation": features, "action": np.float32}
    return write_rlds(data_dir, step, {"train": [episode]}, metadata)


def varied_rlds(data_dir):
    """Every tensor encoding, both image formats, nested actions and text. Returns the episodes too."""
    import tensorflow_datasets as tfds

    tensor = tfds.features.Tensor
    numeric = {
        "plain": ((3,), np.float32, "none"),
        "rounded": ((2,), np.float64, "none"),
        "half": ((2,), np.float16, "none"),
        "exact": ((2, 2), np.float64, "bytes"),
        "packed": ((5,), np.float32, "zlib"),
        "wide": ((2,), np.int64, "none"),
        "small": ((), np.uint8, "none"),
        "raw": ((3,), np.int16, "bytes"),
        "flags": ((2,), np.bool_, "none"),
    }
    features = {
        "observation": {
            **{k: tensor(shape=s, dtype=d, encoding=e) for k, (s, d, e) in numeric.items()},
            "front": tfds.features.Image(shape=(48, 64, 3), encoding_format="jpeg"),
            "side": tfds.features.Image(shape=(48, 64, 3), encoding_format="png"),
            "natural_language_instruction": tfds.features.Text(),
        },
        "action": {"move": tensor(shape=(2,), dtype=np.float32), "grip": np.int32},
        "reward": np.float32,
        "is_last": np.bool_,
        "is_terminal": np.bool_,
    }

    def episode(seed, length):
        rng = np.random.default_rng(seed)
        observation = {
            key: (rng.integers(-200, 200, (length, *shape)) / 8 * (1e6 if key == "wide" else 1))
            .astype(np.int64 if np.dtype(dtype).kind == "u" else dtype)
            .astype(dtype)
            for key, (shape, dtype, _) in numeric.items()
        }
        observation["flags"] = rng.random((length, 2)) < 0.5
        observation["front"] = smooth_frames(length, seed=seed)
        observation["side"] = smooth_frames(length, seed=seed + 50)
        observation["natural_language_instruction"] = [f"tâche {seed}"] * length
        last = np.arange(length) == length - 1
        return {
            "observation": observation,
            "action": {
                "move": rng.normal(size=(length, 2)).astype(np.float32),
                "grip": rng.integers(-1, 2, length).astype(np.int32),
            },
            "reward": rng.normal(size=length).astype(np.float32),
            "is_last": last,
            "is_terminal": last & (seed % 2 == 0),
            "episode_metadata": {"robot": f"arm {seed % 2}", "target": np.float32([seed, -seed])},
        }

    splits = {
        "train": [episode(seed, length) for seed, length in enumerate([6, 2, 9, 5])],
        "val": [episode(9, 4)],
    }
    metadata = {"robot": tfds.features.Text(), "target": tensor(shape=(2,), dtype=np.float32)}
    return write_rlds(data_dir, features, splits, metadata, shards=None), splits
