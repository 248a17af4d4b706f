"""Real files, against counts and means computed without Trackway."""

import io
import json
import shutil

import numpy as np
import pytest
import zarr
from PIL import Image

import trackway
from tests.support import convert, read_episodes
from trackway import TrackwayError

# path, episodes, real actions, mean of action dimension 0
FILES = [
    ("bridge_dataset/1.0.0", 25, 250, 0.00159247),
    ("minari/D4RL/door/human-v2", 25, 6729, -0.07869254),
    ("lerobot_v2", 5, 2096, 0.02412526),
    ("d4rl/maze2d-medium-v1.hdf5", 63, 10000, -0.00168275),
    ("d4rl/maze2d-umaze-v1.hdf5", 137, 10000, 0.00123363),
    ("d4rl/soccer.hdf5", 10, 20000, -0.02233161),
    ("experts/expert_pendulum.npz", 100, 20000, -0.13810982),
    ("experts/expert_cartpole.npz", 100, 49527, 0.49968704),
]


def stored_statistics(folder):
    return json.loads((folder / "statistics.json").read_text())["fields"]


@pytest.mark.parametrize(("path", "episodes", "actions", "mean"), FILES)
def test_counts_and_means(public_data, tmp_path, path, episodes, actions, mean):
    settings = {}
    if path == "lerobot_v2":
        with pytest.raises(TrackwayError, match=r"observation\.images\.egoview.*is missing"):
            convert(public_data / path, tmp_path / "out")
        settings = {"exclude": "egoview"}
    convert(public_data / path, tmp_path / "out", **settings)
    stored = read_episodes(tmp_path / "out", "train", decode_images=False)
    real = np.concatenate([e["action"][: len(e["action"]) - e["has_filler"], 0] for e in stored])
    assert (len(stored), len(real)) == (episodes, actions)
    assert real.mean(dtype=np.float64) == pytest.approx(mean, abs=1e-8)
    assert stored_statistics(tmp_path / "out")["action"]["mean"][0] == pytest.approx(mean, abs=1e-8)
    if "door" in path:
        assert sum(e["reward"].sum() for e in stored) == pytest.approx(20070.3308, abs=1e-3)
        assert not any(e["is_terminal"].any() for e in stored)


def test_mouse_arm_clips(public_data, tmp_path):
    manifest = convert(public_data / "mouse_arm/clips", tmp_path / "out")
    assert manifest["splits"] == {"train": {"episodes": 46, "steps": 4600}}
    assert stored_statistics(tmp_path / "out")["observation/qpos"]["mean"][0] == pytest.approx(
        -0.22731289, abs=1e-8
    )
    assert "action" not in trackway.load({"datasets": {"d": {"path": tmp_path / "out"}}}).batch(0)


@pytest.mark.long
def test_pusht_chunks_and_deltas_equal_plain_numpy(public_data, tmp_path):
    convert(public_data / "pusht.zarr", tmp_path / "out", chunk=16, scales=[1, 4, 16], workers=2)
    episodes = read_episodes(tmp_path / "out", decode_images=False)
    assert (len(episodes), sum(len(e["action"]) for e in episodes)) == (206, 25650)
    assert stored_statistics(tmp_path / "out")["action"]["mean"][0] == pytest.approx(
        228.23965, abs=1e-5
    )
    source = zarr.open_group(public_data / "pusht.zarr", mode="r")
    states, actions = (
        np.split(source[f"data/{k}"][:], source["meta/episode_ends"][:-1])
        for k in ("state", "action")
    )
    for stored, state, action in zip(episodes, states, actions, strict=True):
        last = len(state) - 1
        for t in range(last + 1):
            assert np.array_equal(
                stored["action_chunk"][t], action[[min(t + i, last) for i in range(16)]]
            )
            assert stored["action_chunk_mask"][t].tolist() == [t + i <= last for i in range(16)]
            assert np.array_equal(
                stored["delta"][t], [state[min(t + k, last)] - state[t] for k in (1, 4, 16)]
            )
            assert stored["delta_mask"][t].tolist() == [t + k <= last for k in (1, 4, 16)]
    data = trackway.load(
        {"datasets": {"d": {"path": tmp_path / "out"}}, "images": {"img": [96, 96]}}
    )
    frame = data.sample("d", 0, 100)["observation"]["image"]["img"][0, 0]
    assert np.abs(frame - source["data/img"][100]).mean() < 2


def test_bridge_loads_in_place_and_its_folder_is_left_alone(public_data, tmp_path, cache):
    import tensorflow_datasets as tfds

    folder, unindexed = tmp_path / "bridge/1.0.0", shutil.ignore_patterns("index-*")
    shutil.copytree(public_data / "bridge_dataset/1.0.0", folder, ignore=unindexed).chmod(0o555)
    before = sorted(folder.iterdir())
    config = {
        "images": {"image_0": [64, 64]},
        "language": True,
        "normalize": "none",
        "batch_size": 250,
    }
    data = trackway.load({"datasets": {"bridge": {"path": folder.parent}}, **config})
    assert data.statistics["bridge"]["action"]["mean"][0] == pytest.approx(0.00159247, abs=1e-8)
    encoded = {"steps": {"observation": {"image_0": tfds.decode.SkipDecoding()}}}
    stock = tfds.builder_from_directory(str(folder)).as_dataset("train", decoders=encoded)
    episodes = [list(episode["steps"]) for episode in tfds.as_numpy(stock)]
    batch = data.batch(0)
    for row, (episode, step) in enumerate(zip(batch["episode_id"], batch["step_id"], strict=True)):
        expected = episodes[episode][step]
        np.testing.assert_array_equal(batch["action"][row, 0], expected["action"])
        assert batch["language_instruction"][row] == expected["language_instruction"].decode()
        pixels = np.asarray(Image.open(io.BytesIO(expected["observation"]["image_0"])), int)
        assert np.abs(pixels - batch["observation"]["image"]["image_0"][row, 0]).max() <= 1
    assert sorted(folder.iterdir()) == before and list(cache.rglob("index-train.zip"))
