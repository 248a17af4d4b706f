"""Computes derived fields for the steps that were drawn, so that opening reads no data."""

import threading
from collections.abc import Callable

import numpy as np

from trackway.data.fields.derivation import Derivation
from trackway.data.fields.operations import Bounds
from trackway.data.storage.ranges import counting

# (stored key, episodes [B], steps [B, K]) -> values [B, K, D]
ReadStored = Callable[[str, np.ndarray, np.ndarray], np.ndarray]

_STEPS_IN_A_ROW = 32


class DerivedColumn:
    """One that looks along time is computed an episode at a time, and then kept."""

    def __init__(self, derivation: Derivation, lengths: np.ndarray, has_filler: np.ndarray) -> None:
        self.derivation, self._lengths, self._has_filler = derivation, lengths, has_filler
        if derivation.looks_along_time:
            # Episodes are kept in the order of their first use, so that unused room stays unmapped.
            self._kept = np.empty((lengths.sum(), derivation.width), derivation.field.dtype)
            self._starts, self._used = np.full(len(lengths), -1), 0
            self._lock = threading.Lock()

    def values(self, read: ReadStored, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """[B, K, D] at `steps` [B, K] of `episodes` [B]."""
        derivation = self.derivation
        if not derivation.looks_along_time:
            values = derivation.evaluate(
                lambda key: read(key, episodes, steps).reshape(steps.size, -1), steps.ravel()
            )
            return values.astype(derivation.field.dtype).reshape(*steps.shape, -1)
        if len(new := np.unique(episodes[~self.is_kept(episodes)])):
            self._keep(new, self._of_episodes(read, new))
        return self._kept.take(self._starts[episodes, None] + steps, axis=0)

    def is_kept(self, episodes: np.ndarray) -> np.ndarray:
        return self._starts[episodes] >= 0

    def _of_episodes(self, read: ReadStored, episodes: np.ndarray) -> np.ndarray:
        lengths = self._lengths[episodes].astype(np.int64)
        # Rows of consecutive steps are read far more quickly than single ones.
        counts = -(-lengths // _STEPS_IN_A_ROW)
        steps = counting(0 * counts, counts)[:, None] * _STEPS_IN_A_ROW + np.arange(_STEPS_IN_A_ROW)
        last = (lengths - 1).repeat(counts)[:, None]
        columns = {
            key: read(key, episodes.repeat(counts), np.minimum(steps, last))[steps <= last]
            for key in self.derivation.inputs
        }
        ends = lengths.cumsum()
        bounds = Bounds((ends - lengths).repeat(lengths), (ends - 1).repeat(lengths))
        last_action = bounds.last - self._has_filler[episodes].repeat(lengths)
        return self.derivation.of_episodes(columns.__getitem__, bounds, last_action)

    def _keep(self, episodes: np.ndarray, values: np.ndarray) -> None:
        with self._lock:
            is_new, lengths = ~self.is_kept(episodes), self._lengths[episodes].astype(np.int64)
            values, lengths = values[is_new.repeat(lengths)], lengths[is_new]
            self._kept[self._used : self._used + len(values)] = values
            self._starts[episodes[is_new]] = self._used + lengths.cumsum() - lengths
            self._used += len(values)
