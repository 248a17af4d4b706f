"""Which samples make up a batch: a pure function of the seed and the step, with no state.

The hash and the permutation use 32-bit arithmetic and plain operators, so numba and JAX run the
same code. Unlike NumPy's generators, they cannot change between releases.
"""

import hashlib
import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from trackway.errors import TrackwayError

_WORD = np.uint32(0xFFFFFFFF)
_FEISTEL_ROUNDS = 6


@register_jitable
def scramble(value: Any) -> Any:
    """MurmurHash3's 32-bit finaliser, on uint32 scalars or arrays."""
    value = ((value ^ (value >> np.uint32(16))) * np.uint32(0x85EBCA6B)) & _WORD
    value = ((value ^ (value >> np.uint32(13))) * np.uint32(0xC2B2AE35)) & _WORD
    return value ^ (value >> np.uint32(16))


@register_jitable
def fold(key: Any, value: Any) -> Any:
    """A new key for each `value`."""
    return scramble(key ^ scramble((value + np.uint32(0x9E3779B9)) & _WORD))


@register_jitable
def feistel(value: Any, half: Any, key: Any) -> Any:
    """Permute range(4**half). Repeating until a value falls below n permutes range(n)."""
    mask = (np.uint32(1) << half) - np.uint32(1)
    left, right = value >> half, value & mask
    for turn in range(_FEISTEL_ROUNDS):
        left, right = right, left ^ (scramble(fold(key, np.uint32(turn)) ^ right) & mask)
    return (left << half) | right


def half_bits(size: int) -> np.uint32:
    if size > 1 << 32:
        raise TrackwayError(
            f"A dataset has {size:,} samples, past the limit of 2^32. Split it in two."
        )
    return np.uint32(max(2, ((size - 1).bit_length() + 1) // 2))


def make_key(*parts: object) -> np.uint32:
    digest = hashlib.blake2s(repr(parts).encode(), digest_size=4).digest()
    return np.uint32(int.from_bytes(digest, "little"))


def permuted(first: int, count: int, size: int, key: np.uint32) -> np.ndarray:
    """Items first ... first + count - 1 of an endless run of permutations of range(size)."""
    epoch, position = divmod(first, size)
    return _permuted(epoch % (1 << 32), position, count, size, half_bits(size), key)


def parts_of_the_rest(weights: Sequence[Fraction]) -> list[tuple[int, int]]:
    """Each takes its part of what the earlier ones leave, so that in `deal` no count ever falls."""
    remaining = list(itertools.accumulate(reversed(weights)))[::-1]
    return [(w / r).as_integer_ratio() for w, r in zip(weights, remaining, strict=True)]


def deal(parts: Sequence[tuple[int, int]], total: int) -> list[int]:
    counts = []
    for numerator, denominator in parts:
        counts.append((2 * total * numerator + denominator) // (2 * denominator))
        total -= counts[-1]
    return counts


class Mixer:
    """Deals out an endless sequence of samples by weight.

    After any number of samples, each dataset's count is within one of its exact share for every
    dataset before it. Each dataset is visited in a fresh permutation per epoch.
    """

    def __init__(self, sizes: Mapping[str, int], weights: Mapping[str, float], seed: int) -> None:
        exact = [Fraction(weights[name]) for name in sizes]
        self.exact_shares = [weight / sum(exact) for weight in exact]
        self.shares = dict(zip(sizes, map(float, self.exact_shares), strict=True))
        self.sizes = list(sizes.values())
        self.keys = [make_key(seed, name) for name in sizes]
        self._seed = seed
        self.parts = parts_of_the_rest(exact)

    def counts(self, total: int) -> list[int]:
        """How many of the first `total` samples each dataset gives."""
        return deal(self.parts, total)

    def step_key(self, step: int) -> np.uint32:
        return make_key(self._seed, step)

    def draw(self, step: int, batch_size: int) -> np.ndarray:
        """Return [2, B]: the dataset and the sample number of each row of a batch."""
        first = step * batch_size
        if len(self.sizes) == 1:
            drawn = np.zeros((2, batch_size), np.int64)
            drawn[1] = permuted(first, batch_size, self.sizes[0], self.keys[0])
            return drawn
        bounds = zip(self.counts(first), self.counts(first + batch_size), strict=True)
        parts = [
            permuted(start, stop - start, size, key)
            for (start, stop), size, key in zip(bounds, self.sizes, self.keys, strict=True)
        ]
        datasets = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        # Shuffled, so that every process and device gets a fair part of each dataset.
        order = permuted(0, batch_size, batch_size, self.step_key(step))
        return np.stack([datasets, np.concatenate(parts)]).take(order, axis=1)


def row_keys(key: Any, count: int, xp: Any = np) -> Any:
    """A key for each row of a global batch, from which its goal and augmentation are drawn."""
    return fold(key, xp.arange(count, dtype=xp.uint32))


def other_keys(keys: Any, xp: Any = np) -> Any:
    """A second key for each row, apart from all of its `uniform` and `below` draws."""
    return fold(keys, xp.asarray([_WORD - 1], dtype=xp.uint32))


def uniform(keys: Any, index: Any, xp: Any = np) -> Any:
    """Draw number `index` of each key, in [0, 1). 24 bits, so that float32 holds it exactly."""
    words = fold(keys, xp.asarray(index, dtype=xp.uint32)) >> np.uint32(8)
    return xp.astype(words, xp.float32) * math.ldexp(1, -24)


def below(keys: Any, size: int, xp: Any = np) -> Any:
    """A whole number in range(size) for each key, apart from all of its `uniform` draws."""
    words = fold(keys, xp.asarray([_WORD], dtype=xp.uint32))
    return words % np.uint32(size) if size <= _WORD else words


@numba.njit(cache=True, nogil=True)
def _permuted(
    epoch: int, position: int, count: int, size: int, half: np.uint32, key: np.uint32
) -> np.ndarray:
    values, keys = np.empty(count, np.uint32), np.empty(count, np.uint32)
    for row in range(count):
        if position == size:
            epoch, position = epoch + 1, 0
        values[row], keys[row] = position, fold(key, np.uint32(epoch))
        position += 1
    # In passes over the rows that have not landed yet, because a loop without branches vectorises.
    out, rows = np.empty(count, np.int64), np.arange(count)
    while count:
        for row in range(count):
            values[row] = feistel(values[row], half, keys[row])
        left = 0
        for row in range(count):
            out[rows[row]] = values[row]
            rows[left], values[left], keys[left] = rows[row], values[row], keys[row]
            left += values[left] >= size
        count = left
    return out
