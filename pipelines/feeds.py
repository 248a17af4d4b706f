"""Batches as a `tf.data.Dataset`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from pipelines.abandoning import Abandonable
from pipelines.tensorflow_setup import import_tensorflow
from trackway.errors import TrackwayError
from trackway.extras import is_installed
from trackway.trees import flatten, map_leaves

if TYPE_CHECKING:
    from pipelines.stream.data import StreamData
    from trackway.data.config import DataConfig
    from trackway.data.indexed import IndexedData
    from trackway.data.loader import Loader
    from trackway.data.pins import Pin
    from trackway.data.sampling.features import Batch
    from trackway.data.stats.statistics import Statistics

# Each call into Python contends with the training loop for the GIL, so one makes many small batches.
_BYTES_PER_CALL = 16 << 20
_MOST_BATCHES_PER_CALL = 128


def open_data(
    config: DataConfig | Mapping[str, Any],
    statistics: dict[str, Statistics] | None = None,
    pin: Pin | None = None,
) -> Loader:
    """Open a mixture as `trackway.load` does, with what an earlier loader measured.

    Unlike `trackway.load`, it opens a `stream` mixture at once, and not on first use.

    Args:
        config: A `DataConfig`, or a dict of its keys.
        statistics: The `statistics` of an earlier loader, to normalise as that one did.
        pin: The `pin` of an earlier loader. It keeps to that loader's episodes and order, even if
            the datasets have grown.

    Returns:
        A `Loader`, whose batches are as `trackway.load` describes them.

    Examples:
        >>> import pipelines
        >>> data = pipelines.open_data({"datasets": {"demos": {"path": "data/demos"}}})
        >>> held_out = {"datasets": {"demos": {"path": "data/demos", "split": "val"}}}
        >>> pipelines.open_data(held_out, data.statistics).statistics == data.statistics
        True
    """
    from trackway.config import parse
    from trackway.data.config import DataConfig
    from trackway.data.loader import open_mixture

    return _opened(open_mixture(parse(DataConfig, config), statistics, pin=pin))


def feed(
    data: Loader,
    start_step: int = 0,
    process_index: int = 0,
    process_count: int = 1,
    service: str | None = None,
) -> Any:
    """Give a loader's batches as a `tf.data.Dataset`.

    Batches without images are made in blocks of up to 16 MiB. The dataset's own
    `as_numpy_iterator()` gives views of those blocks, and is the quickest way to iterate. Copy any
    array that you keep for long.

    Args:
        data: What `trackway.load` returned, for any feed.
        start_step: The step of the first batch.
        process_index: This process's number, from 0.
        process_count: How many processes share each batch.
        service: The address of a tf.data service. Only the `stream` feed can use one.

    Returns:
        An endless dataset of `data.batch(start_step)`, `data.batch(start_step + 1)` and so on, with
        the same keys, shapes and units. The `stream` feed gives batches of the same form, in an
        order of its own.

    Examples:
        >>> import pipelines, trackway
        >>> data = trackway.load({"datasets": {"demos": {"path": "data/demos"}}})
        >>> pipelines.feed(data).element_spec["action"].shape
        TensorShape([256, 1, 2])
    """
    from trackway.data.indexed import IndexedData

    opened = _opened(data)
    if service and isinstance(opened, IndexedData) and _is_on_gcs(opened.config):
        streamed = dataclasses.replace(opened.config, feed="stream", order=None)
        opened = _opened(open_data(streamed, opened.statistics, opened.pin))
    if not isinstance(opened, IndexedData):
        return opened.dataset(start_step, process_index, process_count, service)
    if service:
        raise TrackwayError('The tf.data service cannot run Python. Set "feed": "stream".')
    return _indexed_feed(opened, start_step, process_index, process_count)[0]


def batches(
    data: Loader,
    start_step: int = 0,
    process_index: int = 0,
    process_count: int = 1,
) -> Iterator[Batch]:
    """Iterate over a loader's batches as NumPy arrays, made through tf.data.

    Without TensorFlow it uses plain threads. The loader's errors are raised as they are, and not
    wrapped in tf.data's.

    Args:
        data: What `trackway.load` returned, for any feed.
        start_step: The step of the first batch.
        process_index: This process's number, from 0.
        process_count: How many processes share each batch.

    Yields:
        The batches of `pipelines.feed`, without end. Their arrays may be views of a large block, so
        copy any that you keep for long.

    Examples:
        >>> import pipelines, trackway
        >>> data = trackway.load({"datasets": {"demos": {"path": "data/demos"}}})
        >>> for step, batch in zip(range(100, 102), pipelines.batches(data, start_step=100)):
        ...     print(step, batch["action"].shape)
        100 (256, 1, 2)
        101 (256, 1, 2)
    """
    from trackway.data.indexed import IndexedData

    data = _opened(data)
    if not (isinstance(data, IndexedData) and is_installed("tensorflow")):
        yield from data.batches(start_step, process_index, process_count)
        return
    tf = import_tensorflow()
    dataset, count, calls = _indexed_feed(data, start_step, process_index, process_count)
    iterator = dataset.as_numpy_iterator()
    try:
        for step in itertools.count(start_step):
            try:
                batch = next(iterator)
            except tf.errors.OpError as error:
                # Raise the original, which tf.data has wrapped.
                data.consecutive(step, count, process_index, process_count)
                raise TrackwayError(f"tf.data failed at step {step}: {error.message}") from error
            yield batch
    finally:
        if calls:
            calls.abandon()


def _batches_per_call(data: IndexedData, batch: Batch) -> int:
    size = sum(leaf.nbytes for leaf in flatten(batch).values())
    return 1 if data.config.images else max(1, min(_MOST_BATCHES_PER_CALL, _BYTES_PER_CALL // size))


def _is_on_gcs(config: DataConfig) -> bool:
    return any(dataset.path.startswith("gs://") for dataset in config.active_datasets().values())


def _opened(data: Loader) -> IndexedData | StreamData:
    from trackway.data.loader import StreamOnly

    return cast("IndexedData | StreamData", data.stream if isinstance(data, StreamOnly) else data)


def _indexed_feed(
    data: IndexedData, start_step: int, process_index: int, process_count: int
) -> tuple[Any, int, Abandonable | None]:
    """A dataset of batches, how many each call to the loader makes, and any calls to a network."""
    tf = import_tensorflow()
    data.expect(start_step, process_index, process_count)
    first = data.batch(start_step, process_index, process_count)
    # By `tf.nest`, because a camera's or an extra field's own name may hold a slash.
    leaves = tf.nest.flatten(first)
    dtypes = [tf.string if leaf.dtype == object else leaf.dtype for leaf in leaves]
    count, layout = _batches_per_call(data, first), map_leaves(lambda _: 0, first)
    shapes = [(count, *leaf.shape) if count > 1 else leaf.shape for leaf in leaves]

    def make(step: Any) -> list[Any]:
        made = tf.nest.flatten(data.consecutive(int(step), count, process_index, process_count))
        return [leaf.reshape(shape) for leaf, shape in zip(made, shapes, strict=True)]

    calls = None if data.is_mapped else Abandonable(make)

    def make_tensors(step: Any) -> dict[str, Any]:
        tensors = tf.numpy_function(calls or make, [step], dtypes, stateful=False)
        return tf.nest.pack_sequence_as(layout, list(map(tf.ensure_shape, tensors, shapes)))

    def blocks_from(step: int) -> Any:
        # Two calls in flight are enough: an image batch already decodes on every core.
        dataset = tf.data.Dataset.range(step, tf.int64.max - count, count)
        dataset = dataset.map(make_tensors, num_parallel_calls=2, deterministic=True)
        options = tf.data.Options()
        options.autotune.enabled = False  # It would grow buffers until they fill half the RAM.
        return dataset.with_options(options)

    if count == 1:
        return blocks_from(start_step), count, calls
    from pipelines.blocks import Unbatched

    return Unbatched(blocks_from, start_step, count), count, calls
