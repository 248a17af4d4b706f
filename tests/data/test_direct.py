"""The shortcut for plain batches gives what the one definition of a sample gives."""

import itertools

import numpy as np
import pytest

import pipelines
import trackway
from tests.support import assert_same, demo, make_dataset
from trackway.data import direct
from trackway.trees import flatten


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    def episodes(scale, final):
        for seed, length in enumerate([1, 2, 7, 30]):
            rng = np.random.default_rng(seed)
            more = {
                "wide": 1e6 + rng.normal(size=(length, 4)),
                "more": np.float32(rng.normal(size=length)),
            }
            yield demo(length, seed, final=final, scale=scale, count=np.arange(length), **more)

    root = tmp_path_factory.mktemp("direct")
    return {
        "a": {
            "path": make_dataset(root / "a", list(episodes(1, True)), shard_bytes=500),
            "exclude": [1],
        },
        "b": {"path": make_dataset(root / "b", list(episodes(9, False))), "weight": 2},
    }


@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.parametrize(
    ("state", "is_direct"),
    [
        ({"x": "state"}, True),
        ({"x": "more", "y": "state[1:3]", "z": "state[0]"}, True),
        ({"x": "wide[2:4]", "y": "wide"}, True),
        ({"x": "state[2,0]"}, False),
        ({"x": "state", "y": "wide"}, False),
        ({"x": "count"}, False),
        ({"x": {"key": "state", "gripper": [3, 1]}}, False),
    ],
)
def test_it_is_the_general_batch_bit_for_bit(datasets, names, state, is_direct, monkeypatch):
    config = {"datasets": {name: datasets[name] | {"state": state} for name in names}}
    config |= {"n_obs": 3, "n_action": 5, "batch_size": 120, "normalize": {"action": "quantile"}}
    data = trackway.load(config)
    monkeypatch.setattr(direct, "plan_windows", lambda *_: None)
    general = trackway.load(config)
    assert bool(data._windows) == is_direct and not general._windows
    for arguments in ((0,), (10**9, 7, 120)):
        first, second = (flatten(own.batch(*arguments)) for own in (data, general))
        assert_same(first, second)
        assert [own.dtype for own in first.values()] == [own.dtype for own in second.values()]


def test_the_trainers_feed_splits_its_blocks_into_the_same_batches(datasets):
    data = trackway.load({"datasets": datasets, "state": ["state"], "batch_size": 6})
    fed = itertools.islice(pipelines.batches(data, 5, process_index=1, process_count=2), 300)
    assert_same(list(fed), [data.batch(step, 1, 2) for step in range(5, 305)])
    streamed = trackway.load({"datasets": datasets, "state": ["state"], "feed": "stream"})
    assert next(pipelines.batches(streamed))["action"].shape == (256, 1, 2)
