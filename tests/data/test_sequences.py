"""Whole windows, for skills."""

import numpy as np
import pytest

import pipelines
from tests.support import demo, make_dataset
from train.common.device_feed import DeviceFeed

# Each has 5 actions, but the last has too few for a window.
EPISODES = [
    demo(5, 0, final=True, terminal=True),
    demo(5, 1, final=True),
    demo(5, 2, terminal=True),
    demo(5, 3),
    demo(2, 4, final=True),
]


@pytest.mark.parametrize("feed", ["indexed", "device", "stream"])
def test_windows_are_whole_and_only_a_real_ending_terminates(tmp_path, feed):
    datasets = {"d": {"path": make_dataset(tmp_path / "d", EPISODES)}}
    windows = {"n_action": 3, "sequences": True, "transitions": True, "normalize": "none"}
    data = pipelines.open_data({"datasets": datasets, "batch_size": 11, "feed": feed, **windows})
    if feed == "stream":
        batch = next(data.samples("d").batch(99).as_numpy_iterator())
    else:
        batch = DeviceFeed(data).batch(0) if feed == "device" else data.batch(0)
    rows = list(
        zip(*(np.asarray(batch[key]).tolist() for key in ("episode_id", "step_id")), strict=True)
    )
    # Episode 3 was cut off, so its last window has no next state.
    assert sorted(rows) == [(e, t) for e in range(4) for t in range(3) if (e, t) != (3, 2)]
    assert batch["action_mask"].all() and data.sizes["d"] == 11
    for row, (number, step) in enumerate(rows):
        episode = EPISODES[number]
        states = np.vstack(
            [episode["obs"]["state"], episode.get("next_obs", episode["obs"])["state"][-1:]]
        )
        np.testing.assert_array_equal(batch["state_sequence"][row], states[step : step + 4])
        np.testing.assert_array_equal(
            batch["reward_sequence"][row], episode["rewards"][step : step + 3]
        )
        assert batch["sequence_terminated"][row] == (number in (0, 2) and step == 2)
