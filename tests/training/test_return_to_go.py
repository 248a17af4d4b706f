"""The return to go over the longest episode, from the loader to evaluation, and the planner's presets."""

import dataclasses
import json

import h5py
import numpy as np
import pytest

import pipelines
import trackway
from tests.support import convert, demo, make_dataset, write_hdf5
from tests.support.training import train
from trackway import TrackwayError
from trackway.config import parse
from trackway.data.config import DataConfig
from trackway.data.indexed import IndexedData
from trackway.data.pins import Pin
from trackway.data.transforms import add_return_to_go
from train import record, tseq
from train.common.cli import parse_command
from train.common.device_feed import DeviceFeed

OVER_THE_LONGEST = [1] * 10 + [2 / 10, 1 / 9]


def earning_1(*lengths):
    return [demo(n, n, state=3, action=1) | {"rewards": np.ones(n)} for n in lengths]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("returns") / "d", earning_1(10, 2))


def config_for(path, feed="indexed", **dataset):
    datasets = {"d": {"path": path, "transform": add_return_to_go, **dataset}}
    settings = {"state": ["return_to_go"], "normalize": "none", "batch_size": 12, "feed": feed}
    return parse(DataConfig, {"datasets": datasets, **settings})


def in_order(batch):
    order = np.lexsort((batch["step_id"], batch["episode_id"]))
    return np.asarray(batch["observation"]["state"]).ravel()[order]


def without_longest(pin):
    return Pin({n: dataclasses.replace(d, longest_episode=None) for n, d in pin.datasets.items()})


def test_the_return_to_go_is_over_the_steps_left_of_the_longest_episode(folder):
    data = IndexedData(config_for(folder, transform=lambda episode: add_return_to_go(episode)))
    for batch in (data.batch(0), DeviceFeed(data).batch(0)):
        np.testing.assert_allclose(in_order(batch), OVER_THE_LONGEST, 1e-6)
    assert data.structure.layouts["d"].longest_episode == 10
    alone = add_return_to_go({"reward": np.array([1.0, 3]), "observation": {}})
    assert alone["observation"]["return_to_go"].tolist() == [2, 3]
    with pytest.raises(TrackwayError, match="Set `feed` to indexed or device"):
        pipelines.open_data(config_for(folder, "stream"))


def test_selections_and_validation_share_the_training_splits_longest_episode(folder):
    data = IndexedData(config_for(folder, exclude=[0]))
    np.testing.assert_allclose(np.unique(in_order(data.batch(0))), [1 / 9, 2 / 10], 1e-6)
    data = IndexedData(config_for(folder, split="train[:1]", val_split="train[1:]"))
    held_out = np.unique(in_order(next(data.validation("d"))))
    np.testing.assert_allclose(held_out, [1 / 9, 2 / 10], 1e-6)


def test_an_earlier_pin_and_its_cache_keep_each_episodes_own_steps(folder, cache):
    config, plain = config_for(folder, cache_key="k"), IndexedData(config_for(folder))
    for _ in range(2):
        for pin in (without_longest(plain.pin), Pin(selections={"d": "from before pins"})):
            earlier = IndexedData(config, pin=pin)
            assert (in_order(earlier.batch(0)) == 1).all()
            assert earlier.structure.layouts["d"].longest_episode is None
        data = IndexedData(config)
        np.testing.assert_allclose(in_order(data.batch(0)), OVER_THE_LONGEST, 1e-6)
        assert data.structure.layouts["d"].longest_episode == 10


@pytest.mark.long
def test_evaluation_holds_the_target_over_the_longest_episode(folder, tmp_path):
    env = {"env": "Pendulum-v1", "env_options": {"max_episode_steps": 3}, "target_return": -50}
    datasets = {"d": {"path": folder, "transform": add_return_to_go}}
    train(tmp_path / "run", datasets, steps=1, eval=env | {"episodes": 1, "videos": 0})
    assert trackway.load_policy(tmp_path / "run").longest_episode == 10
    seed = ["--seed", "1000000", "--episodes", "1"]
    record.main([str(tmp_path / "a.hdf5"), "--policy", str(tmp_path / "run"), *seed])
    with h5py.File(tmp_path / "a.hdf5") as file:
        assert file["data/demo_0/obs/return_to_go"][:].tolist() == [-5] * 3
        earned = file["data/demo_0/rewards"][:].sum()
    assert json.loads((tmp_path / "run/eval.json").read_text())["return"] == pytest.approx(earned)


def test_each_published_planner_preset_sees_the_references_fields(tmp_path):
    states = np.random.default_rng(0).normal(5, 1, (8, 60))
    states[3, 22], states[3, 17:19] = -0.7, (-0.69, -0.05)  # the microwave and the light switch
    arrays = {"observations": states, "actions": states[:, :2], "rewards": np.ones(8)}
    arrays |= {"infos/goal": states[:, 2:4], "timeouts": np.arange(8) % 4 == 3}
    goal = {"observation": ["observations", "infos/goal"], "rename": {"infos/goal": "goal"}}
    convert(write_hdf5(tmp_path / "d.hdf5", arrays), tmp_path / "d", **goal)
    for preset, fields in (
        ("paper", {"goal": 2, "state": 60}),
        ("adroit", {"return_to_go": 1, "state": 60}),
        ("kitchen", {"state": 30, "subtasks": 4}),
    ):
        flags = ["--config", f"configs/tseq/{preset}.py", "--data", str(tmp_path / "d")]
        config, _ = parse_command("tseq", tseq.TSeqConfig, flags)
        data = trackway.load(dataclasses.replace(config.data, normalize="none"))
        assert data.structure.state == data.structure.delta == fields
    seen = [data.sample(data.names[0], n, 0)["observation"]["state"].ravel()[30:] for n in (0, 1)]
    assert np.array(seen).tolist() == [[1, 0, 0, 1], [0, 0, 0, 0]]
