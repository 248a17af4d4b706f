"""Runs where dlimp can be imported. It has no package release, so nothing installs it."""

import numpy as np
import pytest

import pipelines
from tests.support import assert_same, demo, make_dataset, smooth_frames

dlimp = pytest.importorskip("dlimp")


def test_our_episodes_are_dlimps_and_its_transforms_apply(tmp_path):
    import tensorflow_datasets as tfds

    episodes = [
        demo(4 + seed, seed, image=smooth_frames(4 + seed), exact=np.arange(4.0 + seed))
        for seed in range(3)
    ]
    folder = make_dataset(tmp_path / "d", episodes, chunk=2)
    theirs = dlimp.DLataset.from_rlds(
        tfds.builder_from_directory(folder), shuffle=False, num_parallel_reads=1
    )
    dataset = {"path": folder}
    config = {"datasets": {"d": dataset}, "feed": "stream", "normalize": "none", "batch_size": 8}
    ours = pipelines.open_data(config).episodes("d")
    in_order = sorted(
        theirs.as_numpy_iterator(), key=lambda trajectory: trajectory["_traj_index"][0]
    )
    for trajectory in in_order:  # dlimp skips all decoding, so it leaves float64 as bytes.
        observation = trajectory["observation"]
        observation["exact"] = np.frombuffer(b"".join(observation["exact"]), np.float64)
    assert_same(list(ours.as_numpy_iterator()), in_order)

    decoded = next(
        ours.map(dlimp.parallel_vmap(dlimp.transforms.decode_images)).as_numpy_iterator()
    )
    assert decoded["observation"]["image"].shape == (4, 48, 64, 3)
    dataset["transform"] = lambda t: dlimp.transforms.add_next_obs(
        t | {"observations": t["observation"]}, pad=False
    )
    dataset["state"] = {"next": "next_observations/state"}
    batch = next(pipelines.feed(pipelines.open_data(config)).as_numpy_iterator())
    for row, (episode, step) in enumerate(zip(batch["episode_id"], batch["step_id"], strict=True)):
        np.testing.assert_array_equal(
            batch["observation"]["state"][row, 0], episodes[episode]["obs"]["state"][step + 1]
        )
