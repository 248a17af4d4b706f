"""A mixture read in order: episodes, then samples, a shuffle buffer, mixing, images and batches."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipelines.stream.arrays import tf, xp
from pipelines.stream.images import decode_images, encoded_frames
from pipelines.stream.records import RecordReader, original_error
from pipelines.stream.rows import EpisodeSource, columns_by_key
from pipelines.stream.trajectories import Trajectories
from trackway.cache import cached
from trackway.data.config import DataConfig
from trackway.data.fields.rates import find_stride
from trackway.data.fields.resolve import resolve
from trackway.data.images import frames
from trackway.data.loader import ReadsInOrder
from trackway.data.pins import Pin
from trackway.data.processor import SavesProcessor
from trackway.data.sampling import mixing, mixture, samples
from trackway.data.sampling.episodes import warn_of_lost_terminals
from trackway.data.sampling.features import Batch
from trackway.data.sampling.layouts import arrange, check_layout, for_layout
from trackway.data.sampling.measure import find_statistics
from trackway.data.sampling.rows import SampleRows
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.description import Description
from trackway.data.storage.manifest import Manifest
from trackway.errors import TrackwayError
from trackway.machine import usable_cores
from trackway.trees import flatten, map_leaves

_SHARDS_PER_PROCESS = 4  # With fewer, processes would get unequal parts, so samples are dealt.
_TENSOR_OVERHEAD = 200  # bytes that each small tensor costs in a shuffle buffer
_CHOICES_AT_ONCE = 4096


class StreamData(ReadsInOrder, SavesProcessor):
    """The `Loader` of the `stream` feed."""

    reason = "the `stream` feed reads in order"

    def __init__(
        self,
        config: DataConfig,
        statistics: dict[str, Statistics] | None = None,
        pin: Pin | None = None,
    ) -> None:
        self.config = config = for_layout(config)
        self._sources = sources = {
            n: Trajectories(n, d, pin) for n, d in config.active_datasets().items()
        }
        self.pin = Pin(streams={name: source.pin for name, source in sources.items()})
        self.edits = {name: source.edits for name, source in sources.items()}
        schemas = {name: source.schema for name, source in sources.items()}
        descriptions = {n: Description.of(Manifest(source.folder)) for n, source in sources.items()}
        self._strides = {name: find_stride(config, name, descriptions[name]) for name in sources}
        structure = resolve(config, schemas, (), statistics, descriptions)
        check_layout(config, structure)
        with _read_errors():
            sizes = {name: self._count_samples(name) for name in sources}
            for name, size in sizes.items():
                mixture.refuse_empty(name, size)
            statistics = statistics or {
                name: find_statistics(
                    config,
                    structure,
                    name,
                    source.cache_key,
                    self._stored_statistics(name) if self._is_as_converted(name) else {},
                    functools.partial(self._every_step, name),
                )
                for name, source in sources.items()
            }
            fingerprints = {name: source.identity(sizes[name]) for name, source in sources.items()}
        super().__init__(
            config, structure, statistics, sizes, fingerprints, schemas, self._total_steps
        )

    def batches(
        self, start_step: int = 0, process_index: int = 0, process_count: int = 1
    ) -> Iterator[Batch]:
        """`dataset`, as NumPy arrays."""
        reader = RecordReader()
        dataset = self._batches(start_step, process_index, process_count, None, reader)
        iterator = dataset.as_numpy_iterator()  # Named, so that it closes after the reader.
        try:
            with _read_errors():
                yield from iterator
        finally:
            reader.abandon()

    def episodes(self, dataset: str, validation: bool = False) -> Any:
        """Whole episodes in dlimp's layout and in stored order, with images still encoded."""
        pairs = self._sources[dataset].dataset("val" if validation else "train")
        return pairs.map(lambda trajectory, _: trajectory)

    def samples(self, dataset: str, validation: bool = False) -> Any:
        """Each sample once, in stored order, with centre crops."""
        pairs = self._sources[dataset].dataset("val" if validation else "train")
        single = self._windows(dataset, pairs, seed=0).unbatch()
        single = single.map(lambda sample: decode_images(self.config, self.structure, sample))
        return self._arranged(single.batch(1)).unbatch() if self.config.layout else single

    def dataset(
        self,
        start_step: int = 0,
        process_index: int = 0,
        process_count: int = 1,
        service: str | None = None,
    ) -> Any:
        """Endless batches. A different `start_step` gives a different order, not a later place."""
        reader = RecordReader(is_exported=bool(service))
        return self._batches(start_step, process_index, process_count, service, reader)

    def _batches(
        self,
        start_step: int,
        process_index: int,
        process_count: int,
        service: str | None,
        reader: RecordReader,
    ) -> Any:
        rows = self.process_rows(process_index, process_count)
        # Every service worker runs this same graph, so there each must seed itself.
        seed = (
            None if service else int(mixing.make_key(self.config.seed, start_step, process_index))
        )
        part = (0, 1) if service else (process_index, process_count)
        streams = [self._shuffled_samples(name, seed, part, reader) for name in self.names]
        mixed = (
            streams[0]
            if len(streams) == 1
            else tf.data.Dataset.choose_from_datasets(streams, self._choices())
        )
        if self.config.images:
            mixed = tf.data.Dataset.zip(mixed, tf.data.Dataset.random(seed)).map(
                lambda sample, key: decode_images(self.config, self.structure, sample, key),
                num_parallel_calls=usable_cores(),
            )
        batches = self._arranged(mixed.batch(rows.stop - rows.start, drop_remainder=True))
        if service:
            batches = batches.apply(
                tf.data.experimental.service.distribute("parallel_epochs", service)
            )
        options = tf.data.Options()
        options.autotune.enabled = False  # It would grow buffers past the budget.
        return batches.prefetch(2).with_options(options)

    def validation(
        self, dataset: str, process_index: int = 0, process_count: int = 1
    ) -> Iterator[Batch]:
        """As `IndexedData.validation`, but in stored order."""
        rows, size = self.process_rows(process_index, process_count), self.config.batch_size
        self.check_name(dataset)
        if "val" not in self._sources[dataset].splits:
            return
        with _read_errors():
            for batch in self.samples(dataset, validation=True).batch(size).as_numpy_iterator():
                places, count = np.arange(size)[rows], len(batch["step_id"])
                filled = map_leaves(
                    functools.partial(np.take, indices=places % count, axis=0), batch
                )
                yield samples.mark_valid(filled, places < count)

    def example(self, dataset: str) -> tuple[dict[str, np.ndarray], Batch]:
        """As `IndexedData.example`."""
        with _read_errors():
            batch = next(self.samples(dataset).batch(1).as_numpy_iterator())
            pairs = self._sources[dataset].dataset("train").as_numpy_iterator()
            flat = next(
                columns_by_key(t)
                for t, episode_info in pairs
                if episode_info["id"] == batch["episode_id"][0]
            )
        layout = self.structure.layouts[dataset]
        raw = {key: flat[key][0] for spec in layout.state.values() for key in spec.inputs}
        for camera in layout.cameras.values():
            stored = flat[camera.key][0]
            stored = np.frombuffer(stored, np.uint8) if camera.stored.is_image else stored
            raw[camera.key] = frames.as_observed(stored, camera)
        return raw, batch

    def _arranged(self, batches: Any) -> Any:
        if not self.config.layout:
            return batches
        as_it_is = tf.autograph.experimental.do_not_convert
        return batches.map(as_it_is(lambda batch: arrange(self.config, batch, xp)))

    def _shuffled_samples(
        self, name: str, seed: int | None, part: tuple[int, int], reader: RecordReader
    ) -> Any:
        source = self._sources[name]
        by_file = source.files_to_deal >= _SHARDS_PER_PROCESS * part[1]
        files = part if by_file else (0, 1)
        pairs = source.dataset("train", seed, files, shuffled=True, reader=reader).repeat()
        windows = self._windows(name, pairs, seed, (0, 1) if by_file else part, is_training=True)
        budget = self.config.shuffle_bytes * self.shares[name]
        capacity = min(budget / self._sample_bytes(name), math.ceil(self.sizes[name] / part[1]))
        return windows.unbatch().shuffle(max(1, int(capacity)), seed)

    def _sample_bytes(self, name: str) -> float:
        windows = self._windows(name, self._sources[name].dataset("train"), seed=0)
        with _read_errors():
            first = next(w for w in windows.as_numpy_iterator() if len(w["step_id"]))
        leaves = flatten(first).values()
        total = sum(
            sum(map(len, leaf.flat)) if leaf.dtype == object else leaf.nbytes for leaf in leaves
        )
        return total / len(first["step_id"]) + _TENSOR_OVERHEAD * len(leaves)

    def _choices(self) -> Any:
        """The dataset of each position, dealt as `Mixer.counts` deals them."""

        def block(first: Any) -> Any:
            totals = tf.cast(first + tf.range(_CHOICES_AT_ONCE + 1, dtype=tf.int64), tf.float64)
            datasets = tf.zeros(_CHOICES_AT_ONCE, tf.float64)
            for numerator, denominator in self.mixer.parts[:-1]:
                totals -= tf.floor(totals * (numerator / denominator) + 0.5)
                datasets += totals[1:] - totals[:-1]  # 1 while the position is still unclaimed
            return tf.cast(datasets, tf.int64)

        return tf.data.Dataset.range(0, 1 << 52, _CHOICES_AT_ONCE).map(block).unbatch()

    def _windows(
        self,
        name: str,
        pairs: Any,
        seed: int | None,
        part: tuple[int, int] = (0, 1),
        is_training: bool = False,
    ) -> Any:
        """All of each episode's samples as one batch, with images still encoded."""
        config, layout = self.config, self.structure.layouts[name]

        @tf.autograph.experimental.do_not_convert  # It would bury a feature's own error.
        def build(pair: Any, key: Any) -> Batch:
            source = EpisodeSource(pair[0], pair[1], config.dataset_id(name), layout.stride)
            step = tf.range(self._episode_samples(name, *pair))
            step = tf.boolean_mask(step, (step + pair[1]["id"]) % part[1] == part[0])
            rows = source.own_rows(step, key)
            batch, frame_steps = samples.build(config, self.codecs[name], rows, xp, is_training)
            for camera in config.images:
                for place, steps in frame_steps.items():
                    encoded = encoded_frames(
                        source, layout.cameras.get(camera), rows.episode, steps
                    )
                    batch[place].setdefault("image", {})[camera] = encoded
            return batch

        return tf.data.Dataset.zip(pairs, tf.data.Dataset.random(seed)).map(
            build, num_parallel_calls=2
        )

    def _episode_samples(self, name: str, _: Any, episode_info: Any) -> Any:
        values = (episode_info["length"], episode_info["has_filler"], episode_info["terminal"])
        length, has_filler, terminal = (tf.cast(value, tf.int64) for value in values)
        schema, stride = self._sources[name].schema, self._strides[name]
        return samples.sample_counts(self.config, schema, length, has_filler, terminal, stride)

    def _is_as_converted(self, name: str) -> bool:
        """Whether the manifest and the stored statistics describe the selected episodes."""
        source = self._sources[name]
        return (
            source.is_whole_train_split
            and "counts" in Manifest(source.folder)
            and bool(self._stored_statistics(name))
        )

    def _stored_statistics(self, name: str) -> Statistics:
        source = self._sources[name]
        content = source.indexed_content()
        return mixture.stored_statistics(source.folder, content) if content else {}

    def _total_steps(self, name: str) -> int:
        with _read_errors():
            return self._sources[name].total_steps()

    def _count_converted(self, name: str) -> int:
        source, config = self._sources[name], self.config
        manifest = Manifest(source.folder)
        if "train_lengths" in manifest:
            lengths = manifest.train_lengths()
        elif config.transitions or config.sequences:
            lengths = cached("sizes", [source.cache_key, "lengths"], manifest.train_lengths)
        elif actions := self._stored_statistics(name).get("action"):
            return actions["count"]  # The statistics count every action but the fillers.
        else:
            return manifest["splits"]["train"]["steps"]
        return sum(
            count
            * samples.sample_counts(
                config, source.schema, steps, has_filler, terminal, self._strides[name]
            )
            for steps, has_filler, terminal, count in lengths
        )

    def _count_samples(self, name: str) -> int:
        source = self._sources[name]
        if self._is_as_converted(name):
            return self._count_converted(name)

        def counts(trajectory: Any, episode_info: Any) -> Any:
            lost = tf.cast(episode_info["lost_terminal"], tf.int64)
            return tf.stack([self._episode_samples(name, trajectory, episode_info), lost])

        def totals() -> list[int]:
            every = source.dataset("train").map(counts)
            return every.reduce(np.zeros(2, np.int64), tf.add).numpy().tolist()

        span = self._strides[name].offset(self.config.n_action)
        windows = self.config.transitions, self.config.sequences and span
        size, lost = cached("sizes", source.cache_key and [source.cache_key, windows], totals)
        if self.config.transitions:
            warn_of_lost_terminals(name, lost)
        return size

    def _every_step(self, name: str) -> Iterator[tuple[SampleRows, np.ndarray]]:
        for trajectory, episode_info in self._sources[name].dataset("train").as_numpy_iterator():
            flat, step = columns_by_key(trajectory), np.arange(episode_info["length"])

            def read(key: str, steps: np.ndarray, flat: dict[str, Any] = flat) -> np.ndarray:
                return flat[key][steps].reshape(*steps.shape, -1).astype(np.float64)

            last = np.full_like(step, len(step) - 1)
            rows = SampleRows(read, step, last, last - episode_info["has_filler"], None, None)
            yield rows._replace(stride=self._strides[name]), np.full_like(step, episode_info["id"])


@contextlib.contextmanager
def _read_errors() -> Iterator[None]:
    failure = tf.errors.OpError  # An abandoned iterator is closed at exit, when `tf` is gone.
    try:
        yield
    except failure as error:
        if original := original_error(error.message):
            raise original from None
        raise TrackwayError(f"The `stream` feed cannot read its data: {error.message}") from error
