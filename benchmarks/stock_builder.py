"""The conversion baseline: a stock TFDS generator builder, with shuffling off to spare it the sort."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorflow_datasets as tfds

from benchmarks.workload import ACTION, SIDE, STATE, STATE_EPISODE


def build(raw: Path, out: Path, most_episodes: int | None = None) -> None:
    """`raw` is the workload's state file, or its folder of image files."""

    class Stock(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> Any:
            observation = {"state": tfds.features.Tensor(shape=(STATE,), dtype=np.float32)}
            if raw.is_dir():
                observation["camera"] = tfds.features.Image(
                    shape=(SIDE, SIDE, 3), encoding_format="jpeg"
                )
            step = {
                "observation": observation,
                "action": tfds.features.Tensor(shape=(ACTION,), dtype=np.float32),
            }
            step |= dict.fromkeys(("reward", "discount"), np.float32)
            step |= dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)
            features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, dl_manager: Any) -> Any:
            return {"train": self._generate_examples()}

        def _generate_examples(self) -> Any:
            return enumerate({"steps": steps} for steps in _episodes(raw))

    config = tfds.download.DownloadConfig(
        try_download_gcs=False, max_examples_per_split=most_episodes
    )
    Stock(data_dir=out).download_and_prepare(download_config=config)


def _episodes(raw: Path) -> Iterator[dict[str, Any]]:
    if raw.is_dir():
        for path in sorted(raw.iterdir()):
            with h5py.File(path) as file:
                for demo in file["data"].values():
                    yield _columns(
                        {key: array[:] for key, array in demo["obs"].items()}, demo["actions"][:]
                    )
        return
    with h5py.File(raw) as file:
        for start in range(0, len(file["actions"]), STATE_EPISODE):
            rows = slice(start, start + STATE_EPISODE)
            yield _columns({"state": file["observations"][rows]}, file["actions"][rows]) | {
                "reward": file["rewards"][rows]
            }


def _columns(observation: dict[str, np.ndarray], action: np.ndarray) -> dict[str, Any]:
    """Whole columns, which TFDS takes a little faster than a list of steps."""
    position = np.arange(len(action))
    return {
        "observation": observation,
        "action": action,
        "reward": np.zeros(len(action), np.float32),
        "discount": np.ones(len(action), np.float32),
        "is_first": position == 0,
        "is_last": position == len(action) - 1,
        "is_terminal": position < 0,
    }
