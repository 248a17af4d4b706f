"""The two orders in which samples are drawn. In both, (step, row) gives a sample by arithmetic.

`global` permutes each dataset's samples. `runs` permutes runs of consecutive samples, which can be
read together; docs/buckets.md explains its lanes.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol

import numba
import numpy as np

from trackway.data.sampling import mixing
from trackway.data.sampling.mixing import Mixer, feistel, fold

_RATE_BITS = 20
_GOLDEN_RATIO = 0x9E3779B9  # of 2^32


class Draws(NamedTuple):
    """Each is [steps * rows], step by step."""

    datasets: np.ndarray
    numbers: np.ndarray  # of the samples
    firsts: np.ndarray  # the number of the first sample in each one's run
    steps_left: np.ndarray  # until that run is played out, at most


@dataclasses.dataclass(frozen=True)
class RunShape:
    """All that the `runs` order depends on, besides the sizes, the weights and the seed."""

    lanes: int
    run_lengths: dict[str, int]


class SampleOrder(Protocol):
    def draw(self, steps: range, rows: slice) -> Draws: ...


class GlobalOrder:
    """Each sample is a run of its own."""

    def __init__(self, mixer: Mixer, batch_size: int) -> None:
        self._mixer, self._batch_size = mixer, batch_size

    def draw(self, steps: range, rows: slice) -> Draws:
        draws = [self._mixer.draw(step, self._batch_size)[:, rows] for step in steps]
        datasets, numbers = draws[0] if len(draws) == 1 else np.concatenate(draws, axis=1)
        return Draws(datasets, numbers, numbers, np.zeros(len(numbers), np.int64))


class RunsOrder:
    """The datasets lie side by side across the rows, each as wide as its share.

    A track is one dataset's part of one row. Most fill their row, and those on a border take turns
    in it. Each track plays its own lanes, so no run passes from one process to another.
    """

    def __init__(self, mixer: Mixer, batch_size: int, shape: RunShape) -> None:
        tracks: list[tuple[int, ...]] = []
        datasets, sharers = [], [dict[int, Fraction]() for _ in range(batch_size)]
        for number, (name, widths) in enumerate(
            zip(mixer.shares, track_widths(mixer.exact_shares, batch_size), strict=True)
        ):
            rates = [math.ceil(width * (1 << _RATE_BITS)) for width in widths.values()]
            for track, (place, width) in enumerate(widths.items()):
                sharers[place][len(tracks)] = width
                tracks.append((number, track, rates[track]))
            size, length = mixer.sizes[number], shape.run_lengths[name]
            lanes, runs = shape.lanes if length > 1 else 1, -(-size // length)
            bits = mixing.half_bits(runs), mixing.half_bits(length)
            datasets.append(
                (size, length, lanes, len(rates), rates[0], rates[-1], mixer.keys[number], *bits)
            )
        self._tracks, self._datasets = np.array(tracks, np.int64), np.array(datasets, np.int64)
        # Scattered, so that any block of rows has a fair part of each dataset.
        places = (np.arange(batch_size) * _GOLDEN_RATIO % (1 << 32)).argsort().argsort()
        self._track_of_row = np.array([min(sharers[place]) for place in places])
        self._borders = {
            row: mixing.parts_of_the_rest(list(sharers[place].values()))
            for row, place in enumerate(places)
            if len(sharers[place]) > 1
        }

    def draw(self, steps: range, rows: slice) -> Draws:
        first_tracks = self._track_of_row[rows]
        tracks, counts = np.empty((2, len(steps), len(first_tracks)), np.int64)
        tracks[:], counts.T[:] = first_tracks, steps
        for row, parts in self._borders.items():
            if rows.start <= row < rows.stop:
                dealt = [mixing.deal(parts, step) for step in range(steps.start, steps.stop + 1)]
                for at, (before, after) in enumerate(itertools.pairwise(dealt)):
                    turn = next(n for n, count in enumerate(before) if after[n] > count)
                    tracks[at, row - rows.start] += turn
                    counts[at, row - rows.start] = before[turn]
        return Draws(*_play(self._tracks, self._datasets, tracks.ravel(), counts.ravel()))


def track_widths(shares: Sequence[Fraction], batch_size: int) -> list[dict[int, Fraction]]:
    """For each dataset, the places across the batch that it has a part of, and that part."""
    edges = [Fraction(0), *itertools.accumulate(share * batch_size for share in shares)]
    return [
        {
            place: min(high, Fraction(place + 1)) - max(low, Fraction(place))
            for place in range(math.floor(low), math.ceil(high))
        }
        for low, high in itertools.pairwise(edges)
    ]


@numba.njit(cache=True, nogil=True)
def _play(
    tracks: np.ndarray, datasets: np.ndarray, numbers: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """[4, N]: the `Draws` of the tracks with these `numbers`, each after `counts` samples."""
    out = np.empty((4, len(numbers)), np.int64)
    for row in range(len(numbers)):
        dataset, track, rate = tracks[numbers[row]]
        size, length, lanes, total, first_rate, last_rate, key, half, run_half = datasets[dataset]
        visits, lane = divmod(counts[row], lanes)
        stagger = (track * lanes + lane) * length // (total * lanes)
        refills, position = divmod(visits + stagger, length)
        turn = _turn(refills * lanes + lane, lanes, track, rate, total, first_rate, last_rate)
        runs = (size + length - 1) // length
        epoch, place = divmod(turn, runs)
        epoch_key = np.uint32(fold(np.uint32(key), np.uint32(epoch & 0xFFFFFFFF)))
        run = _permute(place, runs, half, epoch_key)
        # The cuts move each epoch. The last run wraps around, so that no sample is left out.
        first = (run * length + np.int64(fold(epoch_key, np.uint32(0xFFFFFFFF)))) % size
        run_key = np.uint32(fold(np.uint32(~epoch_key), np.uint32(run)))
        number = (first + _permute(position, length, run_half, run_key)) % size
        steps_left = ((length - 1 - position) * lanes << _RATE_BITS) // rate
        out[0, row], out[1, row], out[2, row], out[3, row] = dataset, number, first, steps_left
    return out


@numba.njit(cache=True, nogil=True)
def _turn(
    taken: int, lanes: int, track: int, rate: int, total: int, first_rate: int, last_rate: int
) -> int:
    """The place in the dataset's sequence of runs of the one that a track takes after `taken`.

    Runs are dealt in rounds, track by track. Only the first and the last track can be narrow.
    """
    if total == 1:
        return taken
    whole, rest = divmod(taken, lanes * rate)
    dealt = lanes * ((whole << _RATE_BITS) + (rest << _RATE_BITS) // (lanes * rate))
    if track == 0:
        return taken + (total - 2) * dealt + _scaled(dealt, last_rate)
    earlier = _scaled(dealt + lanes, first_rate) + (track - 1) * (dealt + lanes)
    later = 0 if track == total - 1 else (total - 2 - track) * dealt + _scaled(dealt, last_rate)
    return earlier + taken + later


@numba.njit(cache=True, nogil=True)
def _scaled(count: int, rate: int) -> int:
    """Times a rate and rounded up, in two parts so that it cannot overflow."""
    whole, rest = divmod(count, 1 << _RATE_BITS)
    return whole * rate + ((rest * rate + (1 << _RATE_BITS) - 1) >> _RATE_BITS)


@numba.njit(cache=True, nogil=True)
def _permute(value: int, size: int, half: int, key: np.uint32) -> int:
    while size > 1:
        value = np.int64(feistel(np.uint32(value), np.uint32(half), key))  # type: ignore[assignment]
        if value < size:
            break
    return value
