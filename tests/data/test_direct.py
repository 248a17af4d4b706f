"""The shortcut for plain batches gives what the one definition of a sample gives."""

import dataclasses
import itertools

import numpy as np
import pytest

import pipelines
import trackway
from tests.support import assert_same, demo, make_dataset
from trackway.config import parse
from trackway.data.config import DataConfig, DatasetConfig
from trackway.data.sampling import direct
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
def test_the_shortcut_gives_the_general_batch_bit_for_bit(
    datasets, names, state, is_direct, monkeypatch
):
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


# A value other than the default for each setting. A new setting must be given one here.
SERVED = {
    "datasets": None,
    "weight_by_size": True,
    "batch_size": 9,
    "seed": 3,
    "feed": "device",
    "n_obs": 2,
    "n_action": 3,
    "state": ["state"],
    "action": ["action"],
    "normalize": "bounds",
    "order": "runs",
    "shuffle_bytes": 1,
    "disk_cache_bytes": 1,
    "field_order": "declared",
}
NOT_SERVED = {
    "scales": [1],
    "delta_fields": ["state"],
    "goal": {},
    "value_goal": {},
    "language": True,
    "extra": ["reward"],
    "transitions": True,
    "sequences": True,
    "images": {"top": [8, 8]},
    "resize": "area",
    "augment": {"hue": 0.1},
    "image_cache_bytes": 1,
    "reduced_decoding": False,
    "n_step": 2,
    "discount": 0.9,
    "layout": "octo",
    "resize_with_pad": True,
    "keep_image_prob": 0.5,
    "fps": 5,
}
DATASET_NOT_SERVED = {
    "images": {"a": "b"},
    "depth_units": {"a": 1},
    "language": "text",
    "action_mask": "count",
    "drop_first": 1,
    "drop_last": 1,
    "transform": lambda trajectory: trajectory,
}


def test_every_setting_that_the_shortcut_does_not_list_turns_it_off(datasets):
    assert {*SERVED, *NOT_SERVED} == {field.name for field in dataclasses.fields(DataConfig)}
    of_datasets = {field.name for field in dataclasses.fields(DatasetConfig)}
    assert of_datasets - direct._DATASET_SETTINGS == set(DATASET_NOT_SERVED)
    base = SERVED | {"datasets": {"a": datasets["a"]}}
    data = trackway.load(base)

    def plan(config):
        index = data.train["a"]
        return direct.plan_windows(config, data.codecs["a"], index.source, index.last_action)

    assert plan(data.config)
    for key, value in NOT_SERVED.items():
        needed = {"n_step": {"discount": 0.9}, "value_goal": {"goal": {}}}.get(key, {})
        assert plan(parse(DataConfig, base | needed | {key: value})) is None, key
    for key, value in DATASET_NOT_SERVED.items():
        changed = {"datasets": {"a": datasets["a"] | {key: value}}}
        assert plan(parse(DataConfig, base | changed)) is None, key

    @dataclasses.dataclass(frozen=True)
    class Later(DataConfig):
        new_setting: int = 0

    assert plan(parse(Later, base)) and plan(parse(Later, base | {"new_setting": 1})) is None
