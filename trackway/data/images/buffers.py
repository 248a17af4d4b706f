"""Reuses the memory of image batches: the kernel zeroes fresh pages, which costs as much as a crop."""

import collections
import math
import weakref

import numpy as np

_ALIGNMENT = 64  # TensorFlow and JAX take an aligned array without copying it.


class BufferPool:
    """A buffer comes back only when nothing refers to its array, or to any view of it."""

    def __init__(self, spares: int = 2) -> None:
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=spares)

    def empty(self, shape: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape)
        try:
            buffer = self._free.popleft()
        except IndexError:
            buffer = np.empty(0, np.uint8)
        if len(buffer) != size + _ALIGNMENT:
            buffer = np.empty(size + _ALIGNMENT, np.uint8)
        # Through a memoryview, or NumPy would make views refer to `buffer` and not to `array`.
        array = np.frombuffer(buffer.data, np.uint8, size, -buffer.ctypes.data % _ALIGNMENT)
        weakref.finalize(array, self._free.append, buffer).atexit = False
        return array.reshape(shape)
