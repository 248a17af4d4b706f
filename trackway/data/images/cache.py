"""Keeps decoded frames, within a limit in bytes."""

import collections
import threading
from collections.abc import Hashable

import numpy as np

_OVERHEAD = 400  # bytes for the key, the dict slot and the array object
_NEWCOMERS_PER_STAY = 16


class FrameCache:
    """Evicts the frame that was used least recently, but most newcomers are next in line.

    An epoch visits every frame once, so if each newcomer stayed, it would push out frames just
    before their turn: half the data in memory would serve 15% of the reads, and not nearly half.
    """

    def __init__(self, budget: int) -> None:
        self.free = self._budget = budget
        self._frames: collections.OrderedDict[Hashable, np.ndarray] = collections.OrderedDict()
        self._newcomers = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> np.ndarray | None:
        with self._lock:
            frame = self._frames.get(key)
            if frame is not None:
                self._frames.move_to_end(key)
            return frame

    def offer(self, key: Hashable, frame: np.ndarray) -> None:
        cost = frame.nbytes + _OVERHEAD
        with self._lock:
            if cost > self._budget or key in self._frames:
                return
            is_full = cost > self.free
            while cost > self.free:
                self.free += self._frames.popitem(last=False)[1].nbytes + _OVERHEAD
            self._frames[key] = frame
            self.free -= cost
            self._newcomers += is_full
            if is_full and self._newcomers % _NEWCOMERS_PER_STAY:
                self._frames.move_to_end(key, last=False)
