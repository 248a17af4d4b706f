"""The `runs` order: exact shares, whole epochs, consecutive samples, and the same rows anywhere."""

import collections
from fractions import Fraction

import numpy as np
import pytest

import trackway
from tests.support import assert_same, demo, make_dataset
from trackway.data.sampling.mixing import Mixer
from trackway.data.sampling.orders import RunShape, RunsOrder
from trackway.trees import map_leaves
from train.common.device_feed import DeviceFeed


def make_order(sizes, weights, batch_size, lanes, lengths, seed=0):
    names = "abcdefg"[: len(sizes)]
    mixer = Mixer(
        dict(zip(names, sizes, strict=False)), dict(zip(names, weights, strict=False)), seed
    )
    return RunsOrder(mixer, batch_size, RunShape(lanes, dict(zip(names, lengths, strict=False))))


@pytest.mark.parametrize("seed", range(12))
def test_shares_are_exact_after_any_number_of_steps(seed):
    rng = np.random.default_rng(seed)
    count, size = rng.integers(1, 7), int(rng.choice([1, 3, 16, 50]))
    weights = (10 ** rng.uniform(-2, 1, count)).tolist()
    order = make_order([1000] * count, weights, size, 3, [8] * count)
    datasets = order.draw(range(400), slice(0, size)).datasets.reshape(400, size)
    for number, weight in enumerate(weights):
        share = float(Fraction(weight) / sum(map(Fraction, weights)))
        drawn = (datasets == number).sum(axis=1).cumsum()
        assert np.abs(drawn - share * size * np.arange(1, 401)).max() <= count / 2


@pytest.mark.parametrize(
    ("weights", "batch_size", "lanes"), [([1], 8, 4), ([1, 2.3, 0.4], 7, 3), ([1, 1], 1, 2)]
)
def test_every_run_is_played_once_in_an_epoch_and_every_sample_is_reached(
    weights, batch_size, lanes
):
    size, length = 8000, 16
    order = make_order([size] * len(weights), weights, batch_size, lanes, [length] * len(weights))
    steps = int(2.3 * size * sum(weights) / min(weights) / batch_size)
    draws = order.draw(range(steps), slice(0, batch_size))
    for dataset in range(len(weights)):
        numbers, firsts = (column[draws.datasets == dataset] for column in draws[1:3])
        assert ((numbers - firsts) % size < length).all()
        early = numbers[: size // 2]  # A narrow track takes its runs early, so epochs overlap.
        assert len(set(early)) == len(early)
        seen = np.bincount(numbers[: int(2.2 * size)], minlength=size)
        assert (seen.min(), seen.max()) == (1, 3)


def test_a_lane_plays_its_whole_run_in_a_shuffled_order_and_lanes_refill_apart():
    draws = make_order([10**6], [1], 16, 4, [32]).draw(range(640), slice(0, 16))
    firsts, numbers, left = (
        c.reshape(640, 16) for c in (draws.firsts, draws.numbers, draws.steps_left)
    )
    refills = (firsts[4:] != firsts[:-4]).sum(axis=1)
    assert refills.sum() == pytest.approx(636 * 16 / 32, abs=8) and refills.max() <= 2
    lane = firsts[1::4, 5]
    whole = [run for run, count in collections.Counter(lane).items() if count == 32]
    for run in whole:
        offsets = numbers[1::4, 5][lane == run] - run
        assert sorted(offsets) == list(range(32)) != list(offsets)
        assert left[1::4, 5][lane == run].tolist() == list(range(124, -1, -4))
    assert len(whole) == 4


def test_a_step_far_away_needs_no_earlier_one_and_seeds_differ():
    orders = [make_order([10**9, 77], [3, 0.1], 12, 4, [32, 1], seed) for seed in (0, 1)]
    both = orders[0].draw(range(10**15, 10**15 + 2), slice(0, 12))
    later = [order.draw(range(10**15 + 1, 10**15 + 2), slice(0, 12)) for order in orders]
    assert (both.numbers[12:] == later[0].numbers).all() and (both.numbers >= 0).all()
    assert (later[0].numbers != later[1].numbers).sum() >= 11


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    paths = [make_dataset(root / n, [demo(40 + i, i) for i in range(60)]) for n in "ab"]
    datasets = {"a": {"path": paths[0], "exclude": [3]}, "b": {"path": paths[1], "weight": 0.3}}
    return {"datasets": datasets, "order": "runs", "batch_size": 12, "shuffle_bytes": 30_000}


@pytest.mark.parametrize("more", [{"n_action": 3}, {"n_obs": 2, "goal": {}, "scales": [2]}])
def test_batches_are_the_same_for_any_number_of_processes_and_on_the_device(config, more):
    data = trackway.load(config | more)
    assert min(data.pin.runs.run_lengths.values()) > 1
    for step in (0, 1, 2, 700):
        whole = data.batch(step)
        for count in (2, 12):
            parts = [data.batch(step, index, count) for index in range(count)]
            assert_same(map_leaves(lambda *leaves: np.concatenate(leaves), *parts), whole)
    assert_same(DeviceFeed(data).batch(700), whole, 1e-5)
    row = data.sample("ab"[whole["dataset_id"][0]], whole["episode_id"][0], whole["step_id"][0])
    assert (row["observation"]["state"][0] == whole["observation"]["state"][0]).all()


def test_a_dataset_that_fits_in_memory_is_shuffled_fully(config):
    data = trackway.load(
        config | {"datasets": {"b": config["datasets"]["b"]}, "shuffle_bytes": 1 << 20}
    )
    batch = data.consecutive(0, data.sizes["b"] // 12)
    assert data.pin.runs.run_lengths == {"b": 1}
    assert len(set(zip(batch["episode_id"], batch["step_id"], strict=False))) == len(
        batch["step_id"]
    )


def test_the_order_is_global_for_local_data(config):
    assert trackway.load({"datasets": config["datasets"]}).config.order == "global"
