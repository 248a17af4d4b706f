"""A `tf.data.Dataset` of small batches that are made, and handed to NumPy, many at a time.

TensorFlow's iterator spends longer on each element than the loader takes to make a small batch.
"""

import collections
import operator
import threading
from collections.abc import Callable
from typing import Any

from pipelines.tensorflow_setup import import_tensorflow
from trackway.trees import map_leaves

tf = import_tensorflow()


class Unbatched(tf.data.Dataset):  # type: ignore[name-defined]
    """`blocks_from(step).unbatch()`, whose `as_numpy_iterator` splits the blocks in NumPy.

    Args:
        blocks_from: Gives an endless dataset of blocks, the first of which starts at a given step.
        step: The step of the first batch.
        count: How many batches each block has along its first axis.
    """

    def __init__(self, blocks_from: Callable[[int], Any], step: int, count: int) -> None:
        self._plan = blocks_from, step, count
        self._blocks = blocks_from(step)
        self._batches = self._blocks.unbatch()
        super().__init__(tf.data.experimental.to_variant(self._batches))

    @property
    def element_spec(self) -> Any:
        """The shapes and types of one batch."""
        return self._batches.element_spec

    def as_numpy_iterator(self) -> Any:
        """As TensorFlow's. Each array is a view, which keeps its block in memory."""
        return _Splitter(self._batches, self._blocks.as_numpy_iterator(), *self._plan)

    def _inputs(self) -> list[Any]:
        return [self._batches]


class _Splitter(tf.data.NumpyIterator):  # type: ignore[name-defined]
    """It saves the state of TensorFlow's own iterator, so either can restore the other's."""

    def __init__(
        self, dataset: Any, blocks: Any, blocks_from: Callable[[int], Any], step: int, count: int
    ) -> None:
        self._dataset, self._blocks, self._blocks_from = dataset, blocks, blocks_from
        self._next_block_step, self._count = step, count
        self._ready: collections.deque[Any] = collections.deque()
        self._restored: Any = None
        self._lock = threading.Lock()

    def __next__(self) -> Any:
        if self._restored is not None:
            return super().__next__()
        with self._lock:
            if not self._ready:
                self._next_block_step += self._count  # tf.data also moves on if the block fails.
                block = next(self._blocks)
                self._ready.extend(
                    map_leaves(operator.itemgetter(at), block) for at in range(self._count)
                )
            return self._ready.popleft()

    def restore(self, state: Any) -> Any:
        self._hand_back()
        return super().restore(state)

    def _restore_from_tensors(
        self, restored_tensors: Any
    ) -> Any:  # `tf.train.Checkpoint` calls it.
        self._hand_back()
        return super()._restore_from_tensors(restored_tensors)

    @property
    def _iterator(self) -> Any:
        """What the base class saves and restores: TensorFlow's iterator at this one's place."""
        if self._restored is not None:
            return self._restored
        with self._lock:
            return iter(self._blocks_from(self._next_block_step - len(self._ready)).unbatch())

    def _hand_back(self) -> None:
        """A saved state is opaque, so only TensorFlow's iterator can go on from one."""
        self._restored, self._blocks = iter(self._dataset), None
        self._ready.clear()
