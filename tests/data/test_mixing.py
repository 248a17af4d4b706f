import collections
from pathlib import Path

import numpy as np
import pytest

import trackway
from tests.support import assert_same, demo, make_dataset, run
from trackway import TrackwayError
from trackway.data.sampling import mixing
from trackway.data.storage.schema import read_manifest
from trackway.trees import map_leaves


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixing")
    return {
        "small": make_dataset(root / "small", [demo(10, seed) for seed in range(10)]),
        "large": make_dataset(root / "large", [demo(500, seed) for seed in range(20)]),
        "held": make_dataset(root / "held", [demo(n + 3, n) for n in range(20)], val_fraction=0.5),
    }


def load(folders, settings=None, **config):
    settings = settings or {"small": {}, "large": {}}
    datasets = {name: {"path": folders[name], **own} for name, own in settings.items()}
    return trackway.load({"datasets": datasets, **config})


def rows(batch):
    return list(
        zip(*(batch[key].tolist() for key in ("dataset_id", "episode_id", "step_id")), strict=True)
    )


def is_even(trajectory):
    return trajectory["_traj_index"][0] % 2 == 0


@pytest.mark.parametrize("size", [1, 2, 3, 17, 64, 1000, 4097])
def test_each_epoch_is_a_fresh_permutation(size):
    epochs = mixing.permuted(0, 3 * size, size, np.uint32(7)).reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 17 or len({tuple(epoch) for epoch in epochs}) == 3


def test_the_order_is_well_mixed_and_never_changes_between_releases():
    order = mixing.permuted(0, 100_000, 100_000, np.uint32(1))
    for other in (
        np.arange(100_000),
        np.roll(order, 1),
        mixing.permuted(100_000, 100_000, 100_000, np.uint32(1)),
    ):
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.015
    firsts = np.bincount(mixing.permuted(0, 5 * 10_000, 5, np.uint32(1))[::5])
    assert np.abs(firsts - 2000).max() < 200
    # A run resumed after an upgrade relies on these.
    assert mixing.Mixer({"a": 100, "b": 50}, {"a": 1, "b": 2}, 0).draw(3, 4).tolist() == [
        [0, 1, 1, 1],
        [37, 47, 36, 3],
    ]


def test_counts_follow_any_weights_at_every_length():
    rng = np.random.default_rng(0)
    for _ in range(50):
        weights = dict(enumerate(rng.random(rng.integers(1, 9)) ** 4))
        mixer = mixing.Mixer(dict.fromkeys(weights, 10), weights, 0)
        first = int(rng.integers(10**12))
        counts = np.array([mixer.counts(total) for total in range(first, first + 200)])
        assert (np.diff(counts, axis=0) >= 0).all() and (
            counts.sum(axis=1) == np.arange(first, first + 200)
        ).all()
        exact = np.outer(counts.sum(axis=1), list(weights.values())) / sum(weights.values())
        assert np.abs(counts - exact).max() <= len(weights) / 2


@pytest.mark.parametrize("large", [{}, {"filter": is_even}, {"exclude": list(range(1, 20, 2))}])
def test_shares_are_of_samples_whatever_the_sizes(folders, large):
    data = load(folders, {"small": {}, "large": large}, batch_size=25)
    assert data.sizes == {"large": 5000 if large else 10_000, "small": 100}
    seen = collections.Counter(row for step in range(40) for row in rows(data.batch(step)))
    assert [sum(n for row, n in seen.items() if row[0] == d) for d in (0, 1)] == [500, 500]
    assert {n for row, n in seen.items() if row[0] == 1} == {5}
    assert not large or all(episode % 2 == 0 for dataset, episode, _ in seen if dataset == 0)


def test_an_empty_source_is_an_error_unless_its_weight_is_zero(folders):
    with pytest.raises(TrackwayError, match="'small' has no training samples"):
        load(folders, {"small": {"min_length": 11}, "large": {}})
    data = load(folders, {"large": {"weight": 0, "path": "absent"}, "small": {}})
    assert set(data.batch(0)["dataset_id"]) == {1}


def test_weighting_by_size_is_a_named_option(folders):
    data = load(folders, {"small": {"weight": 25}, "large": {}}, weight_by_size=True, batch_size=10)
    assert np.bincount(data.batch(10**9)["dataset_id"]).tolist() == [8, 2]


def test_the_seed_changes_the_order_and_a_far_step_is_as_good_as_a_near_one(folders):
    first, second = (load(folders, {"small": {}}, batch_size=100, seed=seed) for seed in (0, 1))
    assert rows(first.batch(0)) != rows(second.batch(0))
    assert sorted(rows(first.batch(10**15))) == sorted(rows(first.batch(0)))
    with pytest.raises(TrackwayError, match="count from 0"):
        first.batch(-1)


def test_a_filtered_mixture_is_the_same_on_any_number_of_processes(folders):
    settings = {"small": {"weight": 3}, "large": {"filter": is_even}}
    for step in (0, 7, 10**9):
        whole = load(folders, settings, batch_size=12, goal={"horizon": 5}).batch(step)
        for count in (2, 4):
            parts = [
                load(folders, settings, batch_size=12, goal={"horizon": 5}).batch(step, n, count)
                for n in range(count)
            ]
            assert_same(map_leaves(lambda *leaves: np.concatenate(leaves), *parts), whole)
    with pytest.raises(TrackwayError, match="12 does not divide across 5"):
        load(folders, batch_size=12).batch(0, 0, 5)


def test_processes_get_disjoint_samples_and_validation_counts_each_step_once(folders):
    data = load(folders, {"small": {}}, batch_size=9)
    seen = [[row for step in range(11) for row in rows(data.batch(step, n, 3))] for n in range(3)]
    assert [len(own) for own in seen] == [33] * 3 and len(set().union(*seen)) == 99
    assert list(data.validation("small")) == []

    data = load(folders, {"held": {}}, batch_size=9)
    held = [e for e in read_manifest(Path(folders["held"]))["episodes"] if e["split"] == "val"]
    batches = [list(data.validation("held", n, 3)) for n in range(3)]
    assert len({len(own) for own in batches}) == 1
    real = [
        row
        for own in batches
        for b in own
        for row, valid in zip(rows(b), b["valid"], strict=True)
        if valid
    ]
    assert sorted(real) == [(0, e["episode_id"], t) for e in held for t in range(e["steps"])]
    assert sum(b["action_mask"][:, 0, 0].sum() for own in batches for b in own) == len(real)


def test_trackway_mix_prints_shares_sizes_and_repeats(folders, tmp_path):
    datasets = {"small": {"path": folders["small"]}, "large": {"path": folders["large"]}}
    (tmp_path / "mix.py").write_text(
        f"get_config = lambda: { ({'datasets': datasets, 'batch_size': 20})!r}"
    )
    printed = run(
        "trackway", "mix", tmp_path / "mix.py", "--steps", 100, "--config.datasets.large.weight=3"
    ).stdout
    assert [line.split() for line in printed.splitlines()[1:3]] == [
        ["large", "3", "75.0%", "10,000", "0.15"],
        ["small", "1", "25.0%", "100", "5.00"],
    ]
