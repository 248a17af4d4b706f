"""What an order will cost and how well it shuffles, worked out before any sample is read."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trackway.data.sampling.footprint import Footprint
from trackway.data.sampling.orders import SampleOrder

WINDOW_STEPS = 100  # about as far back as an optimiser's momentum reaches

_RUNS_TRIED = 256


class Shuffle(NamedTuple):
    """Different episodes, on average."""

    in_a_batch: float
    in_a_window: float  # of `WINDOW_STEPS` consecutive batches


def shuffle_quality(
    order: SampleOrder, footprints: Mapping[str, Footprint], batch_size: int
) -> Shuffle:
    draws = order.draw(range(4 * WINDOW_STEPS), slice(0, batch_size))
    episodes = np.empty_like(draws.numbers)
    for number, footprint in enumerate(footprints.values()):
        rows = draws.datasets == number
        episodes[rows] = footprint.index.locate(draws.numbers[rows])[0] * len(footprints) + number
    batches, windows = (episodes.reshape(-1, steps * batch_size) for steps in (1, WINDOW_STEPS))
    return Shuffle(
        *(float(np.mean([len(np.unique(e)) for e in each])) for each in (batches, windows))
    )


def requests_per_sample(footprint: Footprint, run_length: int) -> float:
    """By planning the reads of some runs one at a time, and with no disk cache."""
    source, size = footprint.index.source, footprint.index.size
    firsts = np.random.default_rng(0).integers(size, size=_RUNS_TRIED)
    source.stored.prefetch_index(source.as_stored(footprint.of_runs(firsts, run_length)))
    runs = (source.as_stored(footprint.of_runs(first, run_length)) for first in firsts[:, None])
    requests = sum(map(source.stored.count_requests, runs))
    return requests / (_RUNS_TRIED * run_length) + footprint.goal_requests
