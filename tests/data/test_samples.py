"""Windows, goals, transitions, language and normalisation, on values worked out by hand."""

import numpy as np
import pytest

import trackway
from tests.support import assert_same, demo, make_dataset
from tests.support.foreign import varied_rlds
from trackway import TrackwayError
from trackway.trees import map_leaves


def counting(first, length, final=False, terminal=False):
    """State t is first + t, its action is ten times that, and its reward is minus that."""
    state = np.float32(first + np.arange(length + 1))[:, None]
    episode = {"obs": {"state": state[:-1]}, "actions": 10 * state[:-1], "rewards": -state[:-1, 0]}
    episode["dones"] = (np.arange(length) == length - 1) & terminal
    return episode | ({"next_obs": {"state": state[1:]}} if final else {})


def load(folder, dataset=None, **config):
    return trackway.load(
        {"datasets": {"d": {"path": folder, **(dataset or {})}}, "normalize": "none", **config}
    )


def epoch(folder, **config):
    """Every sample once, in stored order."""
    size = load(folder, **config).sizes["d"]
    batch = load(folder, batch_size=size, **config).batch(0)
    order = np.lexsort((batch["step_id"], batch["episode_id"]))
    return map_leaves(lambda leaf: leaf[order], batch)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    episodes = [counting(100, 1), counting(200, 3, final=True), counting(300, 10)]
    return make_dataset(tmp_path_factory.mktemp("samples") / "uneven", episodes)


def test_no_window_crosses_an_episode_and_no_filler_is_a_target(uneven):
    batch = epoch(uneven, n_obs=2, n_action=8, scales=[1, 3])
    assert batch["action"].shape == batch["action_mask"].shape == (14, 8, 1)
    assert batch["observation"]["state"][:5, :, 0].tolist() == [
        [100, 100],
        [200, 200],
        [200, 201],
        [201, 202],
        [300, 300],
    ]
    assert batch["action"][0, :, 0].tolist() == [1000] * 8
    assert batch["action"][2, :, 0].tolist() == [2010] + [2020] * 7
    assert batch["action"][8, :, 0].tolist() == [3040, 3050, 3060, 3070, 3080, 3090, 3090, 3090]
    assert batch["action_mask"].sum(axis=(1, 2)).tolist() == [
        1,
        3,
        2,
        1,
        8,
        8,
        8,
        7,
        6,
        5,
        4,
        3,
        2,
        1,
    ]
    assert batch["delta"][:4, :, 0].tolist() == [[0, 0], [1, 3], [1, 2], [1, 1]]
    assert batch["delta_mask"][:4].tolist() == [[0, 0], [1, 1], [1, 0], [1, 0]]


def test_padding_changes_no_statistic(uneven):
    found = load(uneven, n_action=8, scales=[3, 50]).statistics["d"]
    actions = [1000, 2000, 2010, 2020, *range(3000, 3100, 10)]
    assert found["action"]["mean"] == pytest.approx([np.mean(actions)])
    assert (found["delta/3/state"]["count"], found["delta/3/state"]["min"]) == (8, [3])
    assert found["delta/50/state"]["count"] == 0
    relative = load(uneven, n_action=8, action={"action": {"relative_to": "state"}}).statistics["d"]
    assert relative["action"]["count"] == 1 + 6 + 52


def test_goals_come_from_the_future_within_the_horizon(uneven):
    data = load(uneven, goal={"horizon": 4}, n_action=8, scales=[3], batch_size=4200)
    batch = data.batch(0)
    reach = batch["goal"]["step_id"] - batch["step_id"]
    np.testing.assert_array_equal(
        batch["goal"]["state"][:, 0] - batch["observation"]["state"][:, 0, 0], reach
    )
    np.testing.assert_array_equal(batch["action_mask"].sum(axis=(1, 2)), np.maximum(reach, 1))
    np.testing.assert_array_equal(batch["delta"].ravel(), np.minimum(reach, 3))
    early = reach[(batch["episode_id"] == 2) & (batch["step_id"] < 6)]
    assert np.bincount(early)[0] == 0 and np.bincount(early)[1:] == pytest.approx(
        [450] * 4, rel=0.15
    )
    assert set(reach[batch["episode_id"] == 0]) == {0} and batch["goal"]["step_id"].max() == 9


def test_a_recorded_goal_leaves_the_state(tmp_path):
    folder = make_dataset(tmp_path / "d", [counting(0, 3) | {"obs/goal": np.float32([[7, 8]] * 3)}])
    batch = epoch(folder, goal={"source": "recorded"})
    assert batch["observation"]["state"].tolist() == [[[0]], [[1]], [[2]]]
    assert batch["goal"]["state"].tolist() == [[7, 8]] * 3


def test_transitions_tell_termination_from_truncation(tmp_path):
    kinds = [(True, True), (True, False), (False, True), (False, False)]
    folder = make_dataset(
        tmp_path / "d", [counting(10 * n, 2, *kind) for n, kind in enumerate(kinds)]
    )
    batch = epoch(folder, transitions=True)
    # The last step of the last episode has no next observation, and is not terminal: no sample.
    assert batch["observation"]["state"].ravel().tolist() == [0, 1, 10, 11, 20, 21, 30]
    assert batch["next_observation"]["state"].ravel().tolist() == [1, 2, 11, 12, 21, 21, 31]
    assert batch["reward"].tolist() == [0, -1, -10, -11, -20, -21, -30]
    assert batch["terminated"].tolist() == [0, 1, 0, 0, 0, 1, 0]
    assert batch["truncated"].tolist() == [0, 0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    "mode", ["none", "gaussian", "median", "bounds", "bounds_5std", "quantile"]
)
def test_each_normalisation_against_numpy(tmp_path, mode):
    values = np.random.default_rng(0).normal(3, 2, 1000)
    values[0] = 100
    folder = make_dataset(tmp_path / "d", [{"obs": {"state": values}, "actions": values}])
    mean, std = values.mean(), values.std()
    ranges = {"bounds": (values.min(), 100), "bounds_5std": (values.min(), mean + 5 * std)}
    ranges["quantile"] = np.quantile(values, [0.01, 0.99], method="inverted_cdf")
    centres = {"gaussian": mean, "median": np.quantile(values, 0.5, method="inverted_cdf")}
    expected = (values - centres[mode]) / std if mode in centres else {"none": values}.get(mode)
    expected = np.interp(values, ranges[mode], [-1, 1]) if expected is None else expected
    batch = epoch(folder, normalize={"action": mode, "default": "none"})
    np.testing.assert_allclose(batch["action"].ravel(), expected, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(batch["observation"]["state"].ravel(), values, rtol=1e-6)
    np.testing.assert_allclose(
        epoch(folder, normalize=mode)["observation"]["state"].ravel(), expected, 1e-5, 1e-5
    )


@pytest.mark.parametrize("mode", ["quantile", "bounds_q99", "quantile_unclipped", "bounds"])
def test_a_rare_signal_that_percentiles_clip_into_the_noise_is_named(tmp_path, mode, caplog):
    rng, closes = np.random.default_rng(0), np.arange(2000) % 200 == 150
    grippers = [closes + rng.normal(0, 0.001, 2000), 1 - closes + rng.normal(0, 0.03, 2000)]
    values = np.c_[rng.normal(size=2000), grippers[0], rng.laplace(size=2000), grippers[1]]
    values[7, 0] = 20  # A stray value is what percentiles are for.
    episode = {"obs": {"state": values[:, :1]}, "actions": values}
    load(make_dataset(tmp_path / "d", [episode]), normalize=mode)
    assert ("action[1, 3] has rare values" in caplog.text) == (mode in ("quantile", "bounds_q99"))
    assert "state" not in caplog.text


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1e-3, 1e6)])
def test_batches_do_not_depend_on_the_units(tmp_path, scale, offset):
    values = np.random.default_rng(0).normal(size=(50, 2))
    batches = [
        epoch(
            make_dataset(tmp_path / name, [{"obs": {"state": v}, "actions": v}]),
            normalize="gaussian",
            scales=[2],
        )
        for name, v in {"plain": values, "other": values * scale + offset}.items()
    ]
    assert_same(*batches, tolerance=1e-5)


@pytest.mark.parametrize("mode", ["gaussian", "bounds", "quantile"])
def test_degenerate_dimensions_are_reported_bounded_and_kept(tmp_path, mode, caplog):
    rng = np.random.default_rng(0)
    values = np.float32(
        [np.full(1000, 0.3), rng.normal(1.569, 1e-4, 1000), 2.0 * (np.arange(1000) < 5)]
    ).T
    data = load(
        make_dataset(tmp_path / "d", [{"obs": {"state": values}, "actions": values}]),
        normalize=mode,
    )
    for report in (
        "state[0] is constant",
        "state[1] is nearly constant",
        "state[2] is the same on 98%",
    ):
        assert report in caplog.text
    codec, now = data.codecs["d"], np.zeros((1, 1), int)
    nudged = codec.state(lambda *_: values[None, 500:501] + 0.01, now)
    assert np.abs(nudged).max() <= 10
    rare = data.sample("d", 0, 2)
    assert rare["observation"]["state"][0, 0, 2] >= 1
    np.testing.assert_allclose(
        codec.commands(rare["action"], None, now)["action"][0, 0], values[2], atol=1e-6
    )


def test_any_rlds_dataset_loads_in_place(tmp_path, caplog):
    folder, splits = varied_rlds(tmp_path)
    shards = {path: path.read_bytes() for path in folder.iterdir()}
    config = {"images": {"front": [48, 64], "side": [48, 64]}, "language": True}
    batch = epoch(folder.parent, **config)
    assert (folder / "index-train.zip").exists() and shards == {
        path: path.read_bytes() for path in shards
    }
    # `is_last` is set, so each last action is a filler.
    assert np.bincount(batch["episode_id"]).tolist() == [5, 1, 8, 4]
    for row, (number, step) in enumerate(zip(batch["episode_id"], batch["step_id"], strict=True)):
        observation, action = (splits["train"][number][key] for key in ("observation", "action"))
        names = sorted(observation.keys() - {"front", "side", "natural_language_instruction"})
        state = np.concatenate([np.float32(observation[name][step]).ravel() for name in names])
        np.testing.assert_array_equal(batch["observation"]["state"][row, 0], state)
        np.testing.assert_array_equal(
            batch["action"][row, 0], [action["grip"][step], *action["move"][step]]
        )
        np.testing.assert_array_equal(
            batch["observation"]["image"]["side"][row, 0], observation["side"][step]
        )
        assert (
            np.abs(
                batch["observation"]["image"]["front"][row, 0]
                - np.float32(observation["front"][step])
            ).mean()
            < 3
        )
        assert batch["language_instruction"][row] == f"tâche {number}"
    assert load(folder, {"last_action": "real"}).sizes == {"d": 22}
    assert set(next(load(folder).validation("d"))["episode_id"]) == {4}
    recorded = {
        "state": {"plain": "plain", "goal": "episode_metadata/target"},
        "language": "episode_metadata/robot",
    }
    batch = epoch(folder, dataset=recorded, goal={"source": "recorded"}, language=True)
    assert (batch["goal"]["state"][-1].tolist(), batch["language_instruction"][-1]) == (
        [3, -3],
        "arm 1",
    )


def test_a_damaged_index_is_rebuilt_and_a_newer_one_is_refused(tmp_path, monkeypatch):
    folder = make_dataset(tmp_path / "d", [demo(5)])
    before, index = load(folder).batch(0), tmp_path / "d/index-train.zip"
    index.write_bytes(index.read_bytes()[:-30])
    assert_same(load(folder).batch(0), before)
    monkeypatch.setattr("trackway.data.storage.index.INDEX_VERSION", 0)
    with pytest.raises(TrackwayError, match=r"format version 2.*Upgrade Trackway"):
        load(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"n_ob": 2}, "Unknown config key 'n_ob'. Did you mean 'n_obs'"),
        ({"images": {"wrist": [8, 8]}}, "`images` names 'wrist', which no dataset has"),
        ({"normalize": {"acton": "none"}}, "`normalize` names 'acton'"),
        ({"state": ["qpos"]}, "`state` names 'qpos'.*They have: state"),
        ({"scales": [1], "delta_fields": ["qpos"]}, "'qpos' is named for goals or deltas"),
        ({"language": True}, "No dataset has language"),
        ({"dataset": {"split": "test"}}, "no split 'test'"),
        ({"dataset": {"state": {"x": "state[0:4]"}}}, "selects '0:4' of 1 columns"),
        ({"dataset": {"exclude": "absent.json"}}, "JSON list of episode ids"),
        ({"augment": {"scale_range": [1.0, 0.5]}}, "runs backwards"),
    ],
)
def test_mistakes_are_named(uneven, config, message):
    with pytest.raises(TrackwayError, match=message):
        load(uneven, **config)


def test_a_sample_has_one_goal_whatever_type_its_ids_have(tmp_path):
    path = make_dataset(tmp_path / "d", [demo(200)])
    data = trackway.load({"datasets": {"d": {"path": path}}, "goal": "future"})
    for whole in (np.int32, np.int64):
        assert_same(data.sample("d", whole(0), whole(3)), data.sample("d", 0, 3))
