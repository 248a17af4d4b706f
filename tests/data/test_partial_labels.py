"""Keeping a fraction of the episodes, masking actions, and sharing statistics."""

import numpy as np
import pytest

import pipelines
import trackway
from tests.support import demo, make_dataset
from trackway import TrackwayError
from trackway.data.transforms import add_return_to_go
from train.common.device_feed import DeviceFeed

USABLE = np.array([1, 1, 0, 1, 0, 0], np.float32)
EPISODES = [demo(6, seed, usable=USABLE) for seed in range(10)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("partial") / "d", EPISODES)


@pytest.mark.parametrize("feed", ["indexed", "device", "stream"])
def test_every_feed_keeps_the_fraction_masks_flagged_actions_and_gives_final_goals(folder, feed):
    dataset = {"path": folder, "fraction": 0.25, "action_mask": "usable"}
    config = {
        "datasets": {"d": dataset},
        "n_action": 2,
        "batch_size": 18,
        "goal": {"source": "final"},
    }
    data = pipelines.open_data(config | {"feed": feed})
    batch = (
        DeviceFeed(data).batch(0)
        if feed == "device"
        else next(pipelines.feed(data).as_numpy_iterator())
    )
    assert set(np.asarray(batch["episode_id"]).tolist()) == {0, 2, 5} and data.sizes["d"] == 18
    assert (batch["goal"]["step_id"] == 5).all() and batch["observation"]["state"].shape == (
        18,
        1,
        3,
    )
    masks = np.array([[1, 1], [1, 0], [0, 1], [1, 0], [0, 0], [0, 0]], bool)
    np.testing.assert_array_equal(batch["action_mask"][..., 0], masks[batch["step_id"]])
    usable = np.concatenate([EPISODES[n]["actions"][USABLE > 0] for n in (0, 2, 5)])
    np.testing.assert_allclose(data.statistics["d"]["action"]["mean"], usable.mean(0), atol=1e-6)


def test_a_dataset_can_take_the_units_of_another(folder):
    datasets = {
        "all": {"path": folder},
        "one": {"path": folder, "fraction": 0.1, "statistics_of": "all"},
    }
    data = trackway.load({"datasets": datasets})
    np.testing.assert_array_equal(*(data.sample(name, 0, 3)["action"] for name in datasets))
    with pytest.raises(TrackwayError, match="cannot take the statistics of 'all'"):
        trackway.load({"datasets": {"one": datasets["one"]}})
    with pytest.raises(TrackwayError, match="one number for each step"):
        trackway.load({"datasets": {"d": {"path": folder, "action_mask": "state"}}})


@pytest.mark.parametrize("final", [False, True])
def test_the_return_to_go_is_per_remaining_real_step(tmp_path, final):
    path = make_dataset(tmp_path / "d", [demo(3, final=final) | {"rewards": np.array([1.0, 2, 6])}])
    dataset = {"path": path, "transform": add_return_to_go}
    data = trackway.load(
        {"datasets": {"d": dataset}, "state": ["return_to_go"], "normalize": "none"}
    )
    assert [data.sample("d", 0, n)["observation"]["state"].item() for n in range(3)] == [3, 4, 6]
