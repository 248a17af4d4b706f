"""Returns over several steps, where episodes terminate, time out, and lack a final observation."""

import jax
import numpy as np
import pytest

import trackway
from tests.support import demo, make_dataset, solid
from train.common.device_feed import DeviceFeed

# By (terminated, has its final observation), for rewards 1, 2, 4, 8 and the discount 0.5.
# Each step's return, discount, next step, terminated and truncated, over 3 steps.
EXPECTED = {
    (True, True): [(3, 1 / 8, 3, 0, 0), (6, 0, 4, 1, 0), (8, 0, 4, 1, 0), (8, 0, 4, 1, 0)],
    (True, False): [(3, 1 / 8, 3, 0, 0), (6, 0, 3, 1, 0), (8, 0, 3, 1, 0), (8, 0, 3, 1, 0)],
    (False, True): [(3, 1 / 8, 3, 0, 0), (6, 1 / 8, 4, 0, 1), (8, 1 / 4, 4, 0, 1), (8, 1 / 2, 4, 0, 1)],
    (False, False): [(3, 1 / 8, 3, 0, 1), (4, 1 / 4, 3, 0, 1), (4, 1 / 2, 3, 0, 1)],
}  # fmt: skip


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    def episode(terminal, final):
        top = np.vstack([solid([10 * step] * 3, 1, (8, 8)) for step in range(5)])
        columns = {"state": np.arange(5, dtype=np.float32), "top": top}
        made = demo(4, terminal=terminal) | {"rewards": np.float32([1, 2, 4, 8])}
        made["obs"] = {name: column[:4] for name, column in columns.items()}
        return made | ({"next_obs": {n: c[1:] for n, c in columns.items()}} if final else {})

    folder, images = tmp_path_factory.mktemp("n_step") / "d", {"*": {"encoding": "png"}}
    return make_dataset(folder, [episode(*kind) for kind in EXPECTED], images=images)


def load(path, **settings):
    config = {"datasets": {"d": {"path": path}}, "normalize": "none", "batch_size": 15}
    return trackway.load(config | {"transitions": True} | settings)


@pytest.mark.parametrize("feed", ["indexed", "device", "stream"])
def test_n_step_returns_bootstrap_at_timeouts_and_not_at_terminals(path, feed):
    data = load(path, feed=feed, n_step=3, discount=0.5)
    batch = jax.device_get(DeviceFeed(data).batch(0)) if feed == "device" else next(data.batches())
    following = batch["next_observation"]["state"][:, 0, 0]
    columns = batch["reward"], batch["discount"], following, batch["terminated"], batch["truncated"]
    tables = list(EXPECTED.values())
    places = zip(batch["episode_id"], batch["step_id"], strict=True)
    np.testing.assert_array_equal(np.transpose(columns), [tables[e][step] for e, step in places])
    assert data.sizes == {"d": 15} and batch["discount"].dtype == np.float32


def test_n_step_frames_are_those_of_the_next_observation(path):
    following = load(path, n_step=2, discount=1, images={"top": [8, 8]}).batch(0)[
        "next_observation"
    ]
    assert (following["image"]["top"][:, 0, 0, 0, 0] == 10 * following["state"][:, 0, 0]).all()


def test_a_discount_is_needed_for_a_sum_and_optional_for_one_step(path):
    with pytest.raises(trackway.TrackwayError, match="needs a `discount`"):
        load(path, n_step=2)
    assert "discount" not in load(path).batch(0)
    batch = load(path, discount=0.25).batch(0)
    assert (batch["discount"] == 0.25 * ~batch["terminated"]).all()
    assert (batch["reward"] == 2 ** batch["step_id"]).all()
