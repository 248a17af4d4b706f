"""Batches as a `tf.data.Dataset`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pipelines.tensorflow_setup import import_tensorflow
from trackway.errors import TrackwayError
from trackway.extras import is_installed
from trackway.trees import flatten, map_leaves, nest

if TYPE_CHECKING:
    from pipelines.stream.data import StreamData
    from trackway.data.config import DataConfig
    from trackway.data.indexed import IndexedData
    from trackway.data.loader import StreamOnly
    from trackway.data.samples import Batch
    from trackway.data.statistics import Statistics

# Each call into Python contends with the training loop for the GIL, so one makes many small batches.
_BYTES_PER_CALL = 32 << 20
_MOST_BATCHES_PER_CALL = 128


def open_data(
    config: DataConfig | Mapping[str, Any], statistics: dict[str, Statistics] | None = None
) -> IndexedData | StreamData:
    """As `trackway.load`, but a mixture that needs the `stream` feed comes ready to use."""
    from trackway.config import parse
    from trackway.data.config import DataConfig
    from trackway.data.loader import open_mixture

    return _opened(open_mixture(parse(DataConfig, config), statistics), statistics)


def feed(
    data: IndexedData | StreamOnly | StreamData,
    start_step: int = 0,
    process_index: int = 0,
    process_count: int = 1,
    service: str | None = None,
) -> Any:
    """An endless `tf.data.Dataset` of `data.batch(start_step)`, `data.batch(start_step + 1)`, ...

    The `stream` feed gives batches of the same form, and can run on a tf.data `service`.
    """
    from trackway.data.indexed import IndexedData

    opened = _opened(data)
    if not isinstance(opened, IndexedData):
        return opened.dataset(start_step, process_index, process_count, service)
    if service:
        raise TrackwayError('The tf.data service cannot run Python. Set "feed": "stream".')
    dataset, count = _indexed_feed(opened, start_step, process_index, process_count)
    return dataset.unbatch() if count > 1 else dataset


def batches(
    data: IndexedData | StreamOnly | StreamData,
    start_step: int = 0,
    process_index: int = 0,
    process_count: int = 1,
) -> Iterator[Batch]:
    """NumPy batches through tf.data, or through plain threads where TensorFlow is absent."""
    from trackway.data.indexed import IndexedData

    data = _opened(data)
    if isinstance(data, IndexedData) and not is_installed("tensorflow"):
        yield from data.batches(start_step, process_index, process_count)
        return
    tf = import_tensorflow()
    if isinstance(data, IndexedData):
        dataset, count = _indexed_feed(data, start_step, process_index, process_count)
    else:
        dataset, count = data.dataset(start_step, process_index, process_count), 1
    iterator = dataset.as_numpy_iterator()
    for step in itertools.count(start_step, count):
        try:
            made = next(iterator)
        except tf.errors.OpError as error:
            if isinstance(data, IndexedData):  # Raise the original, which tf.data has wrapped.
                data.consecutive(step, count, process_index, process_count)
            raise TrackwayError(f"tf.data failed at step {step}: {error.message}") from error
        # Split here: tf.data takes longer to hand over a small batch than the loader to make it.
        for at in range(count):
            yield map_leaves(operator.itemgetter(at), made) if count > 1 else made


def _batches_per_call(data: IndexedData, batch: Batch) -> int:
    size = sum(leaf.nbytes for leaf in flatten(batch).values())
    return 1 if data.config.images else max(1, min(_MOST_BATCHES_PER_CALL, _BYTES_PER_CALL // size))


def _opened(
    data: IndexedData | StreamOnly | StreamData, statistics: dict[str, Statistics] | None = None
) -> IndexedData | StreamData:
    from trackway.data.loader import StreamOnly

    if not isinstance(data, StreamOnly):
        return data
    from pipelines.stream.data import StreamData

    return StreamData(data.config, statistics)


def _indexed_feed(
    data: IndexedData, start_step: int, process_index: int, process_count: int
) -> tuple[Any, int]:
    """A dataset, and how many batches each element has along a first axis. One has no such axis."""
    tf = import_tensorflow()
    first = flatten(data.batch(start_step, process_index, process_count))
    shapes = {key: leaf.shape for key, leaf in first.items()}
    dtypes = [tf.string if leaf.dtype == object else leaf.dtype for leaf in first.values()]
    count = _batches_per_call(data, first)
    lead = (count,) if count > 1 else ()

    def make(step: Any) -> list[Any]:
        made = flatten(data.consecutive(int(step), count, process_index, process_count))
        return [made[key].reshape(lead + shape) for key, shape in shapes.items()]

    def make_tensors(step: Any) -> dict[str, Any]:
        leaves = zip(
            shapes.items(), tf.numpy_function(make, [step], dtypes, stateful=False), strict=True
        )
        return nest({key: tf.ensure_shape(leaf, lead + shape) for (key, shape), leaf in leaves})

    # Two calls in flight are enough: an image batch already decodes on every core.
    dataset = tf.data.Dataset.range(start_step, tf.int64.max - count, count)
    dataset = dataset.map(make_tensors, num_parallel_calls=2, deterministic=True)
    options = tf.data.Options()
    options.autotune.enabled = False  # It would grow buffers until they fill half the RAM.
    return dataset.with_options(options), count
