"""RLDS datasets written by a stock TFDS builder, with no Trackway code involved."""

import numpy as np


def write_rlds(data_dir, step_features, splits, metadata_features=None, shards=None):
    """`splits` maps a name to episodes; an episode is a nested dict of columns."""
    import tensorflow_datasets as tfds

    from trackway.trees import flatten, map_leaves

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


def varied_rlds(data_dir):
    """Every tensor encoding, both image formats, nested actions and text. Returns the episodes too."""
    import tensorflow_datasets as tfds

    from tests.support import smooth_frames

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
