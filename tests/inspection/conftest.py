"""A dataset written by stock TFDS, with one known fault planted in each of several episodes."""

import numpy as np
import pytest

from tests.support import smooth_frames
from tests.support.foreign import write_rlds
from trackway.trees import map_leaves

STEPS = 40
MARKUP = '</script><img src=x onerror="document.title=1"><!-- \x1b[2J'


def sound_episode(seed):
    """With what must not be taken for a fault: a wrapping angle, a flipping quaternion, a gripper."""
    rng, time = np.random.default_rng(seed), np.arange(STEPS)[:, None]
    joints = np.sin(0.03 * time + rng.uniform(0, 6, 3))
    angle = (rng.uniform(-3, 3) + 0.02 * time + np.pi) % (2 * np.pi) - np.pi
    quaternion = np.hstack(
        [np.sin(joints[:, :1] / 2) * [0.6, 0.48, 0.64], np.cos(joints[:, :1] / 2)]
    )
    quaternion[25:] *= -1 if seed % 5 == 0 else 1
    still = np.hstack([np.full((STEPS, 1), 7), rng.normal(1.569, 1e-4, (STEPS, 1))])
    return {
        "observation": {
            "joints": np.float32(joints),
            "angle": np.float32(
                angle if seed != 17 else (3 + 0.02 * time + np.pi) % (2 * np.pi) - np.pi
            ),
            "quaternion": np.float32(quaternion),
            "gripper": np.float32(time > rng.integers(10, 30)),
            "still": np.float32(still),
            "wrist": smooth_frames(STEPS, (32, 32), seed),
        },
        "action": np.float32(rng.normal(size=(STEPS, 2))),
        "language_instruction": [f"task {seed}"] * STEPS,
        "is_first": time[:, 0] == 0,
        "is_last": time[:, 0] == STEPS - 1,
    }


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    import tensorflow_datasets as tfds

    episodes = [sound_episode(seed) for seed in range(32)]
    observed = [episode["observation"] for episode in episodes]
    observed[1]["joints"][7, 2] = np.nan
    episodes[2]["action"][5, 1] = 1e6
    observed[3]["joints"][20:] = -observed[3]["joints"][20:] + np.float32([0.5, -0.5, 0.5])
    observed[4]["wrist"][13] = 3
    observed[6]["wrist"][:] = observed[6]["wrist"][0]
    observed[7]["wrist"][12:28] = observed[7]["wrist"][12]
    for key in ("joints", "angle", "quaternion", "gripper"):
        observed[8][key] = observed[8][key][np.maximum(np.arange(STEPS) - 14, 0)]
    episodes[9]["language_instruction"] = [" "] * STEPS
    episodes[11] = map_leaves(np.copy, episodes[10]) | {"language_instruction": [MARKUP] * STEPS}
    episodes[12]["is_last"][19] = True
    episodes[13]["action"][-1] = 1e6  # a filler, which is no outlier
    episodes[31] = episodes[14]
    for episode in episodes:
        episode["episode_metadata"] = {"file_path": MARKUP}

    def vector(width):
        return tfds.features.Tensor(shape=(width,), dtype=np.float32)

    observation = {key: vector(own.shape[1]) for key, own in observed[0].items()}
    features = {
        "observation": observation | {"wrist": tfds.features.Image(shape=(32, 32, 3))},
        "action": vector(2),
        "language_instruction": tfds.features.Text(),
        "is_first": np.bool_,
        "is_last": np.bool_,
    }
    splits = {"train": episodes[:28], "val": episodes[28:]}
    metadata = {"file_path": tfds.features.Text()}
    return write_rlds(tmp_path_factory.mktemp("planted"), features, splits, metadata), episodes
