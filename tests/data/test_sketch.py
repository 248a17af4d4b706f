import numpy as np
import pytest

from trackway.data.stats.sketch import sort_rows
from trackway.data.stats.statistics import QUANTILES, Accumulator


@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_merged_statistics_match_numpy_with_rank_error_under_a_thousandth(order):
    rng = np.random.default_rng(0)
    values = np.stack([rng.normal(size=2_000_000) + 1e6, rng.pareto(1.5, 2_000_000)], axis=1)
    values = np.sort(values, axis=0) if order == "sorted" else values
    total = Accumulator()
    for shard in np.split(values, np.sort(rng.integers(0, len(values), 400))):
        worker = Accumulator()
        for episode in np.array_split(shard, 3):
            worker.add("x", episode)
        total.merge(worker.export())
    found = total.result()["x"]
    assert found["count"] == len(values)
    for key, expected in {
        "mean": values.mean(0),
        "std": values.std(0),
        "min": values.min(0),
        "max": values.max(0),
    }.items():
        np.testing.assert_allclose(found[key], expected, rtol=1e-9)
    for fraction in QUANTILES:
        ranks = (values <= found["quantiles"][str(fraction)]).mean(axis=0)
        assert np.abs(ranks - fraction).max() < 1e-3
    assert total.export()["sketch/x"].shape == (2, 4096)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_radix_sort_equals_numpys(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    values = (rng.normal(size=(3, 5000)) * 10.0 ** rng.integers(-30, 30, (3, 5000))).astype(dtype)
    values[1], values[2, :6] = 7, (0, -0.0, limits.max, limits.min, limits.smallest_subnormal, -1)
    expected = np.sort(values, axis=1)
    sort_rows(values)
    np.testing.assert_array_equal(values, expected)
