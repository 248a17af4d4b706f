"""`fps`: datasets of different rates give windows that last equally long."""

import logging
import math
from fractions import Fraction

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import pipelines
import trackway
from tests.support import assert_same, make_dataset, solid
from tests.support.open_x import write_open_x
from trackway import TrackwayError
from trackway.data.stride import Stride
from trackway.trees import map_leaves
from train.common.device_feed import DeviceFeed

LENGTHS = 13, 4
MOVES = {"move": {"key": "action[1]", "increment": True}, "target": "action[0]"}
TURNS = np.random.default_rng(0).uniform(-0.6, 0.6, (13, 3))


def episode(length, terminal):
    """The state at step t is t. Action t is (10 t, 2^t), then a turn. Its reward is 2^t."""
    steps = np.arange(length)
    return {
        "obs": {
            "state": np.float32(steps),
            "usable": steps != 4,
            "top": np.vstack([solid([10 * step] * 3, 1, (8, 8)) for step in steps]),
        },
        "actions": np.float32(np.c_[10 * steps, 2.0**steps, TURNS[:length]]),
        "rewards": np.float32(2.0**steps),
        "dones": terminal & (steps == length - 1),
    }


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root, episodes = tmp_path_factory.mktemp("rates"), [episode(13, True), episode(4, False)]
    settings = {"images": {"*": {"encoding": "png"}}, "scales": [1, 3]}
    return {
        fps: make_dataset(root / f"at{fps}", episodes, fps=fps, **settings)
        for fps in (30, 10, None)
    }


def load(paths, dataset=None, **settings):
    dataset = {"path": paths[30], "action": MOVES, "state": {"state": "state"}} | (dataset or {})
    config = {"datasets": {"d": dataset}, "normalize": "none", "batch_size": 17}
    return trackway.load(config | {"field_order": "declared"} | settings)


def row(data, step):
    return map_leaves(lambda leaf: leaf[0], data.sample("d", 0, step))


def in_order(batch):
    order = np.lexsort([batch["step_id"], batch["episode_id"]])
    return map_leaves(lambda leaf: np.asarray(leaf)[order], batch)


def warnings_of(caplog):
    return " ".join(r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING)


def test_a_worked_example_at_a_third_of_the_rate(paths):
    data = load(paths, fps=10, n_obs=3, n_action=4, scales=[1, 3], images={"top": [8, 8]})
    sample = row(data, 5)
    assert sample["observation"]["state"].ravel().tolist() == [0, 2, 5]
    assert sample["observation"]["image"]["top"][:, 0, 0, 0].tolist() == [0, 20, 50]
    assert sample["action"][:3].tolist() == [
        [32 + 64 + 128, 50],
        [256 + 512 + 1024, 80],
        [6144, 110],
    ]
    assert sample["action_mask"][:, 0].tolist() == [True, True, True, False]
    assert (sample["delta"][0, 0], sample["delta_mask"].tolist()) == (3, [True, False])
    assert in_order(data.batch(0))["step_id"].tolist() == [*range(13), *range(4)]


def plain_step(start, count, ratio):
    return start + math.floor(count * ratio + (Fraction(1, 2) if ratio >= 1 else 0))


def plain_move(start, count, ratio, length):
    begin, end = start + count * ratio, start + (count + 1) * ratio
    return sum(2**t * max(0, min(end, t + 1) - max(begin, t)) for t in range(length))


@pytest.mark.parametrize("fps", [30, 15, 20, 12, 7, 45, 60, 100])
def test_any_ratio_takes_stored_steps_and_keeps_the_motion(paths, fps):
    ratio, batch = Fraction(30, fps), load(paths, fps=fps, n_obs=3, n_action=5, scales=[2]).batch(0)
    for number, (start, length) in enumerate(
        zip(batch["step_id"].tolist(), np.take(LENGTHS, batch["episode_id"]), strict=True)
    ):
        history = [max(plain_step(start, count, ratio), 0) for count in (-2, -1, 0)]
        assert batch["observation"]["state"][number].ravel().tolist() == history
        real = [count for count in range(5) if plain_step(start, count, ratio) < length]
        assert batch["action_mask"][number, :, 0].sum() == len(real)
        expected = [
            (float(plain_move(start, count, ratio, length)), 10 * plain_step(start, count, ratio))
            for count in real
        ]
        np.testing.assert_allclose(batch["action"][number, real], expected, 1e-6)
        later = plain_step(start, 2, ratio)
        assert batch["delta_mask"][number, 0] == (start < later < length)
        assert batch["delta"][number, 0, 0] == min(later, length - 1) - start


@pytest.mark.parametrize(
    ("kind", "read"),
    [("euler", lambda v: Rotation.from_euler("xyz", v)), ("axis_angle", Rotation.from_rotvec)],
)
def test_rotations_are_composed_and_not_added(paths, kind, read):
    turn = {"action": {"turn": {"key": "action[2:5]", "kind": kind, "increment": True}}}
    first, second, third = (read(vector) for vector in TURNS[2:5])
    half = Rotation.from_rotvec(second.as_rotvec() / 2)
    for fps, expected in ((10, [third * second * first]), (20, [half * first, third * half])):
        chunk = row(load(paths, turn, fps=fps, n_action=len(expected)), 2)["action"]
        for action, rotation in zip(chunk, expected, strict=True):
            assert (read(action) * rotation.inv()).magnitude() < 1e-5


def test_what_was_reached_adds_up_to_the_change_of_state(paths):
    reached = {"action": {"move": {"key": "state", "ops": ["reached"]}}}
    assert row(load(paths, reached, fps=10, n_action=3), 4)["action"].ravel().tolist() == [3, 3, 2]
    joined = {"action": {"both": [reached["action"]["move"], "action[0]"]}}
    with pytest.raises(TrackwayError, match=r"'both' joins `reached`.*two fields"):
        load(paths, joined, fps=10)


def test_an_increment_is_masked_if_any_of_its_steps_is(paths):
    data = load(paths, {"action_mask": "usable"}, fps=10, n_action=3)
    assert row(data, 0)["action_mask"][:, 0].tolist() == [True, False, True]
    usable = [7 * 2**t for t in (0, 1, 5, 6, 7, 8, 9, 10)] + [6144, 4096, 7, 14, 12, 8]
    assert data.statistics["d"]["action/move"]["mean"] == pytest.approx([np.mean(usable)])


def test_transitions_and_sequences_sum_the_rewards_of_each_step(paths):
    data = load(paths, fps=10, transitions=True, n_step=2, discount=0.5)
    keys = "reward", "discount", "terminated"
    assert [row(data, 1)[key] for key in keys] == [14 + 112 / 2, 0.25, False]
    assert row(data, 1)["next_observation"]["state"].item() == 7
    assert [row(data, 8)[key] for key in keys] == [1792 + 6144 / 2, 0, True]
    cut_off = data.sample("d", 1, 0)
    assert [cut_off[key].item() for key in (*keys, "truncated")] == [7, 0.5, False, True]

    data = load(paths, fps=10, transitions=True, sequences=True, n_action=2)
    assert data.sizes == {"d": 8}
    assert row(data, 1)["state_sequence"].ravel().tolist() == [1, 4, 7]
    assert row(data, 1)["reward_sequence"].tolist() == [14, 112]
    assert [row(data, step)["sequence_terminated"] for step in (6, 7)] == [False, True]


@pytest.mark.parametrize(
    ("source", "from_1", "from_8"),
    [("future", {4, 7}, {11, 12}), ("onward", {1, 4, 7}, {8, 11, 12})],
)
def test_goals_lie_on_the_models_steps_or_at_the_end(paths, source, from_1, from_8):
    goal = {"source": source, "horizon": 2}
    batch = load(paths, fps=10, goal=goal, n_action=3, batch_size=1700).batch(0)
    goals, steps, is_long = batch["goal"]["step_id"], batch["step_id"], batch["episode_id"] == 0
    assert [set(goals[is_long & (steps == step)]) for step in (1, 8)] == [from_1, from_8]
    real = np.maximum(np.ceil((goals - steps) / 3), 1)
    assert (batch["action_mask"][..., 0].sum(axis=1) == real).all()


def test_octos_window_counts_the_models_steps(paths):
    data = load(paths, fps=10, layout="octo", n_obs=3, n_action=2)
    sample = row(data, 4)
    assert sample["observation"]["timestep"].tolist() == [0, 0, 1]
    assert sample["observation"]["timestep_pad_mask"].tolist() == [False, True, True]
    assert sample["action"][1:, :, 0].tolist() == [[14, 112], [112, 896]]
    assert row(data, 10)["action_pad_mask"][-1, :, 0].tolist() == [True, False]


@pytest.mark.parametrize("feed", ["device", "stream"])
@pytest.mark.parametrize(
    "settings",
    [
        {"fps": 12, "transitions": True, "sequences": True, "n_step": 2, "discount": 0.5},
        {"fps": 45, "goal": {"source": "final"}, "scales": [1, 4]},
    ],
)
def test_every_feed_spaces_alike(paths, feed, settings):
    turn = {"turn": {"key": "action[2:5]", "kind": "euler", "increment": True}}
    dataset = {"action": MOVES | turn, "action_mask": "usable"}
    settings = settings | {"n_obs": 2, "n_action": 3, "normalize": "gaussian"}
    size = load(paths, dataset, **settings).sizes["d"]
    indexed, other = (
        load(paths, dataset, feed=f, batch_size=size, **settings) for f in ("indexed", feed)
    )
    if feed == "device":
        batch = jax.device_get(DeviceFeed(other).batch(0))
    else:
        batch = next(
            pipelines.open_data(other.config).samples("d").batch(size + 1).as_numpy_iterator()
        )
    assert other.sizes == indexed.sizes
    assert_same(in_order(batch), in_order(indexed.batch(0)), 1e-4)


def test_statistics_are_those_of_what_batches_hold(paths):
    action = {"move": {}, "target": {"relative_to": "state"}}
    for fps in (None, 10, 15):  # in turn, so that one rate's cache would be found by the next
        data = load(paths, fps=fps, n_action=2, scales=[1], action=action)
        batch, statistics = data.batch(0), data.statistics["d"]
        expected = {
            "action/move": batch["action"][:, 0, 0],
            "action/target": batch["action"][..., 1][batch["action_mask"][..., 1]],
            "delta/1/state": batch["delta"][batch["delta_mask"]],
        }
        for key, values in expected.items():
            measured = statistics[key]["mean"] + statistics[key]["std"]
            assert measured == pytest.approx([values.mean(), values.std()], 1e-5), (fps, key)


def test_statistics_of_another_rate_are_refused_where_it_matters(paths, tmp_path, caplog):
    load(paths, fps=10).save_processor(tmp_path)
    supplied = {"statistics": str(tmp_path)}
    assert (
        load(paths, supplied, fps=10, normalize="gaussian").statistics
        == load(paths, fps=10).statistics
    )
    with pytest.raises(
        TrackwayError, match="action/move is for 10 Hz, and the dataset's is for 15 Hz"
    ):
        load(paths, supplied, fps=15, normalize="gaussian")
    load(paths).save_statistics(tmp_path / "theirs.json", "octo")
    load(paths, {"statistics": str(tmp_path / "theirs.json")}, fps=10, normalize="gaussian")
    assert "does not say which rate" in warnings_of(caplog)


def test_a_mixture_of_rates_is_reported_or_spaced_alike(paths, caplog, tmp_path):
    datasets = {f"at{fps}": {"path": paths[fps], "state": {"state": "state"}} for fps in (30, 10)}
    config = {"datasets": datasets, "scales": [1], "normalize": "none"}
    trackway.load(config).save_processor(tmp_path)
    assert "from 10 Hz in 'at10' to 30 Hz in 'at30'" in warnings_of(caplog)
    assert trackway.load_processor(tmp_path, "at30").fps == 30
    caplog.clear()
    data = trackway.load(config | {"fps": 5})
    assert "Hz" not in warnings_of(caplog)
    batch = data.batch(0)
    moved = [
        set(batch["delta"][batch["delta_mask"] & (batch["dataset_id"] == n)[:, None]].flat)
        for n in (0, 1)
    ]
    assert moved == [{2}, {6}]
    data.save_processor(tmp_path)
    assert trackway.load_processor(tmp_path, "at30").fps == 5


def test_a_processor_at_the_models_rate_gives_the_loaders_input(paths, tmp_path):
    data = load(paths, fps=10, n_obs=3, normalize="gaussian")
    data.save_processor(tmp_path)
    processor = trackway.load_processor(tmp_path)
    seen = [processor.preprocess({"state": np.float32(step)}) for step in (1, 4, 7)]
    assert_same(seen[-1], row(data, 7)["observation"])
    assert processor.postprocess(row(data, 7)["action"][0])["move"] == pytest.approx([896])


@pytest.mark.parametrize(
    ("dataset", "fps", "warning"),
    [
        (
            {},
            20,
            "no whole multiple of the `fps` of 20. The nearest stored steps are taken, up to 17 ms",
        ),
        ({}, 60, "slower than the `fps` of 60"),
        ({"fps": 20}, 10, "records 30 Hz, and its `fps` of 20 is used"),
        ({"transform": lambda trajectory: trajectory}, 10, "`transform` may drop steps"),
        ({"action": {"delta_x": "action[1]"}}, 10, "delta_x is taken for an absolute value"),
        ({"action": {"delta_x": {"key": "action[1]", "increment": False}}}, 10, None),
        ({"fps": 29.97}, 10, None),
    ],
)
def test_whatever_is_inexact_is_said(paths, caplog, dataset, fps, warning):
    load(paths, dataset, fps=fps)
    assert warning in warnings_of(caplog) if warning else not warnings_of(caplog)


def test_what_cannot_be_spaced_is_refused(paths):
    with pytest.raises(TrackwayError, match=r"'d' does not record its rate.*its own `fps`"):
        load(paths, {"path": paths[None]}, fps=10)
    assert row(load(paths, {"path": paths[None], "fps": 20}, fps=10), 0)["action"][0, 0] == 3
    with pytest.raises(TrackwayError, match=r"no new observation. Lower `fps` to 30"):
        load(paths, fps=60, transitions=True)
    with pytest.raises(TrackwayError, match="'move' is an increment"):
        load(paths, action={"move": {"relative_to": "state"}, "target": {}})
    with pytest.raises(TrackwayError, match="`increment` is for actions"):
        load(paths, {"state": {"state": {"key": "state", "increment": True}}})


def test_open_x_adds_up_motion_and_samples_the_gripper(tmp_path):
    write_open_x(tmp_path, ["kuka"])
    config = trackway.open_x("kuka", tmp_path) | {"images": {}, "normalize": "none"}
    stored = trackway.load(config | {"n_action": 2}).sample("kuka", 0, 0)["action"][0]
    halved = trackway.load(config | {"fps": 5}).sample("kuka", 0, 0)["action"][0, 0]
    np.testing.assert_allclose(halved, [*stored[:, :6].sum(axis=0), stored[0, 6]], 1e-5)


@pytest.mark.parametrize(
    ("stored", "model", "ratio"),
    [(59.94, 5, (12, 1)), (99.7, 10, (10, 1)), (47, 10, (47, 10)), (10, 29.97, (1, 3))],
)
def test_a_nearly_whole_ratio_is_whole(stored, model, ratio):
    assert Stride.between(stored, model) == Stride(*ratio)


def test_covering_inverts_offset():
    random, counts = np.random.default_rng(0), np.arange(4000)
    for stored_fps, model_fps in random.uniform(2, 60, (100, 2)):
        stride = Stride.between(stored_fps, model_fps)
        assert stride.stored / stride.model == pytest.approx(stored_fps / model_fps, 0.0101)
        expected = stride.offset(counts).searchsorted(np.arange(100))
        assert (stride.covering(np.arange(100)) == expected).all()
