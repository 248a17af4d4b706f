"""One dataset's episodes as a `tf.data.Dataset` in dlimp's layout."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from pipelines.stream import declared, edited, paths
from pipelines.stream.arrays import tf
from pipelines.stream.records import RecordReader
from trackway.cache import cached
from trackway.data.config import DatasetConfig
from trackway.data.opening import steps_left
from trackway.data.pins import Pin, ShardPin
from trackway.data.sampling.edited import Curation
from trackway.data.sampling.episodes import excluded_ids
from trackway.data.sampling.function_hash import function_hash
from trackway.data.sampling.functions import FRAME_INDEX, METADATA
from trackway.data.sampling.labelled import required_instruction
from trackway.data.splits import Selection, ShardPart
from trackway.data.storage import examples
from trackway.data.storage.edits import read_edits
from trackway.data.storage.indexer import cut_off_keys, indexed_lists
from trackway.data.storage.scan import (
    find_index,
    indexed_content,
    indexed_digests,
    missing_shard,
    stamp_shards,
)
from trackway.data.storage.schema import (
    EPISODE_ID,
    FEATURES_FILE,
    HAS_FILLER,
    SEQUENCE_VALUES,
    TEXT,
    Field,
    Schema,
    Shard,
    find_splits,
    first_episode_ids,
    read_schema,
)
from trackway.data.storage.sequences import as_indexed
from trackway.data.storage.stores import default_store
from trackway.errors import TrackwayError
from trackway.files import fingerprint
from trackway.trees import flatten, map_leaves, nest

_FILES_AT_ONCE, _EPISODES_PROBED = 4, 8
_LIST_DTYPES = {
    examples.BYTES_LIST: tf.string,
    examples.FLOAT_LIST: tf.float32,
    examples.INT64_LIST: tf.int64,
}


class Trajectories:
    def __init__(self, name: str, config: DatasetConfig, pin: Pin | None = None) -> None:
        self._name, self._config = name, config
        self.folder, listed = find_splits(paths.stream_path(config.path))
        self._stored = as_indexed(read_schema(self.folder), self.folder, listed)
        pin = pin or Pin()
        before = pin.streams.get(name) or pin.datasets.get(name)
        # If this is other data, whoever compares the fingerprints then says so.
        selection = before and before.selection(name, config, listed)
        selection = selection or Selection.of(name, config, listed)
        self._excluded = excluded_ids(config)
        self.edits = read_edits(config.edits, self.folder)
        self._curation = curation = Curation.of(self.edits, config.labels, config.exclude_labels)
        self._edited_schema, self._reworded_key = curation.rewording(config, self._stored)
        self.is_whole = not (self._excluded or config.filter or config.transform)
        self.is_whole &= not curation.changes_anything
        self.is_whole &= config.min_length == 1 and config.last_action == "recorded"
        self.is_whole &= config.fraction == 1
        self.is_whole &= not (config.operations or config.require_language)

        functions = [function_hash(f) for f in (config.filter, config.transform)]
        choices = [self._excluded, config.min_length, config.last_action, config.fraction]
        if config.operations or config.require_language:
            choices.append([config.operations, config.require_language and str(config.language)])
        if curation.changes_anything:
            choices.append(dataclasses.asdict(curation))
        if is_sliced := selection.is_sliced("train"):
            parts = selection.shard_parts("train")
            choices.append([[part.shard.name, part.start, part.stop] for part in parts])
        shards = [part.shard for part in parts] if is_sliced else selection.listed[config.split]
        stamps = [self._stamp(shard.name) for shard in shards]
        if not is_sliced and (forms := pin.selections.get(name, "").split()):
            counts = range(len(stamps), 0, -1)
            began = (n for n in counts if fingerprint([stamps[:n], functions, choices]) in forms)
            count = next(began, None)
            stamps, shards = stamps[:count], shards[:count]
            earlier = {**selection.listed, config.split: shards}
            selection = Selection(name, selection.splits, earlier)
        self._selection, self.splits, self.shards = selection, selection.splits, selection.listed
        self.pin = ShardPin.of(selection)
        self._stamps, self._choices = stamps, [functions, choices]
        self.fingerprint = fingerprint([stamps, functions, choices])  # as 0.1.0 saved it
        self._version = self._version_of(shards)
        self.cache_key: str | None = None  # of the selected episodes, where they can have one
        if config.cache_key or not (config.filter or config.transform):
            applied = [config.cache_key, bool(config.filter), bool(config.transform)]
            first_ids = first_episode_ids(self.shards)
            ids = [part.first_id for part in parts] if is_sliced else first_ids[config.split]
            self.cache_key = fingerprint([self._version, ids, applied, choices])
        self.schema = self._transformed_schema()
        selection.warn_of_validation()

    @property
    def is_whole_train_split(self) -> bool:
        return self.is_whole and self.splits["train"] == "train"

    @property
    def files_to_deal(self) -> int:
        """The training shards that processes can share out. None, if a filter might empty some."""
        return self.is_whole * len(self._selection.shard_parts("train"))

    def total_steps(self) -> int:
        """As `OpenedDataset.total_steps`."""
        return sum(map(self._steps_in, self.shards))

    def identity(self, size: int) -> str:
        """What a resumed run compares, in each form that a run may have saved. `size` counts samples.

        It can miss a change, so no cache is keyed on it.
        """
        config, outcome = self._config, None
        functions = [function for function in (config.filter, config.transform) if function]
        if functions and not any(map(self._is_stateful, functions)):
            digest = hashlib.sha256()
            for trajectory, _ in self.dataset("train").take(_EPISODES_PROBED).as_numpy_iterator():
                for leaf in map(np.asarray, tf.nest.flatten(trajectory)):
                    digest.update(
                        b"".join(leaf.flat) if leaf.dtype.kind in "OS" else leaf.tobytes()
                    )
            outcome = [size, digest.hexdigest()]
        shards = filter(None, (self.indexed_content(), self._stamps))
        forms = [fingerprint([content, self._choices, outcome]) for content in shards]
        return " ".join([*forms, self.fingerprint])

    def indexed_content(self) -> str | None:
        """The fingerprint in the dataset's own index, if the training shards still hold those records.

        A slice has one of its own, from the index's entries for the shards that it touches.
        """
        if self._selection.is_sliced("train"):
            return cached("contents", [self._version, "slice"], self._sliced_content)
        split = self.splits["train"]
        shards = self.folder, split, self._stored, self.shards[split]
        return cached("contents", self._version, lambda: indexed_content(*shards))

    def dataset(
        self,
        role: str,
        seed: int | None = None,
        part: tuple[int, int] = (0, 1),
        shuffled: bool = False,
        reader: RecordReader | None = None,
    ) -> Any:
        """Pairs of a trajectory and its episode's info, from every `part[1]`th shard of "train" or "val"."""
        self._selection.refuse_empty(role)
        parts = self._selection.shard_parts(role)[part[0] :: part[1]]
        dataset = self._before_operations(self._records(parts, seed, shuffled, reader))
        late = None if self._reworded_key or not self._curation.instructions else self._curation
        if not (self._config.operations or late):
            return dataset
        dropped = sum(self._config.dropped_steps)
        return dataset.filter(lambda _, episode_info: episode_info["length"] > dropped).map(
            tf.autograph.experimental.do_not_convert(
                functools.partial(declared.with_declared, self._config, self.schema, curation=late)
            ),
            num_parallel_calls=2,
        )

    def _before_operations(self, records: Any) -> Any:
        """The selected episodes, after the edits, the filter and the transform."""
        config = self._config
        dataset = records.map(self._parse, num_parallel_calls=2).filter(self._is_selected)
        if config.require_language:
            instruction = required_instruction(config, self._edited_schema, self.folder)
            dataset = dataset.filter(
                lambda *pair: declared.is_labelled(instruction, self._curation, *pair)
            )
        with self._explained("filter"):
            if keep := config.filter:
                dataset = dataset.filter(lambda trajectory, _: tf.cast(keep(trajectory), tf.bool))
        with self._explained("transform"):
            if config.transform:
                dataset = dataset.map(self._transformer(config.transform), num_parallel_calls=2)
        return dataset

    def _records(
        self,
        parts: list[ShardPart],
        seed: int | None = None,
        shuffled: bool = False,
        reader: RecordReader | None = None,
    ) -> Any:
        """Each with the id that it has if it carries none."""
        records_of = (reader or RecordReader()).opener(self.folder, [p.shard for p in parts])
        spans = [
            (p.first_id, p.start, p.stop - p.start if p.stop < p.shard.episodes else -1)
            for p in parts
        ]
        files = tf.data.Dataset.from_tensor_slices(
            (np.arange(len(parts)), np.array(spans, np.int64).reshape(-1, 3))
        )
        return (files.shuffle(len(parts), seed) if shuffled else files).interleave(
            lambda number, span: records_of(number).enumerate(span[0]).skip(span[1]).take(span[2]),
            cycle_length=_FILES_AT_ONCE if shuffled else 1,
        )

    def _version_of(self, shards: list[Shard]) -> str:
        files = [FEATURES_FILE, *(shard.name for shard in shards)]
        return fingerprint([paths.version(self.folder / name) for name in files])

    def _sliced_content(self) -> str | None:
        parts = self._selection.shard_parts("train")
        digests = [
            indexed_digests(self.folder, s, self._stored, [p.shard for p in parts if p.split == s])
            for s in self._selection.stored_splits("train")
        ]
        return fingerprint(digests) if all(digests) else None

    def _steps_in(self, split: str) -> int:
        """From the split's index, or else from a pass over it."""
        shards, first_id = self.shards[split], first_episode_ids(self.shards)[split]
        if not any(shard.episodes for shard in shards):
            return 0
        stamps, store = stamp_shards(self.folder, shards), default_store(self.folder)

        def count() -> int:
            if index := find_index(self.folder, split, self._stored, store, stamps, first_id):
                return steps_left(index.lengths, self._config)
            parts = Selection(self._name, {"train": split}, self.shards).shard_parts("train")
            pairs = self._records(parts).map(self._parse, num_parallel_calls=2)
            lengths = pairs.map(lambda _, episode_info: episode_info["stored_length"]).batch(1024)
            return sum(steps_left(some, self._config) for some in lengths.as_numpy_iterator())

        key = [self._version_of(shards), "steps", sum(self._config.dropped_steps)]
        return cached("sizes", key, count)

    def _parse(self, ordinal: Any, record: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        lists = indexed_lists(self._stored)
        nested = {f"steps/{key}" for key in self._stored.sequences}
        spec = {
            name + SEQUENCE_VALUES * (name in nested): tf.io.FixedLenSequenceFeature(
                [], _LIST_DTYPES[examples.list_kind(field)], allow_missing=True
            )
            for name, field in lists.items()
        }
        parsed = tf.io.parse_single_example(record, spec)
        parsed = {k.removesuffix(SEQUENCE_VALUES): v for k, v in parsed.items()}
        columns = {k: _decode(v, lists[k]) for k, v in parsed.items()}
        flat = {k.removeprefix("steps/"): v for k, v in columns.items() if k.startswith("steps/")}
        stored_length = tf.shape(next(iter(flat.values())))[0]
        is_ours = self._stored.is_converted
        episode_id = columns[EPISODE_ID][0] if is_ours else ordinal
        has_filler = _last_flag(columns[HAS_FILLER] if is_ours else flat.get("is_last", [False]))
        if keys := cut_off_keys(self._stored):
            has_filler |= tf.reduce_all([tf.math.count_nonzero(flat[k][-1:]) == 0 for k in keys])
        if self._config.last_action != "recorded":
            has_filler = tf.constant(self._config.last_action == "filler")
        metadata = {key: columns[key] for key in self._stored.episode.keys() & columns.keys()}
        curation, first = self._curation, tf.constant(0, tf.int64)
        if curation.trims:
            flat, metadata, first, is_truncated = edited.trimmed(
                curation, flat, metadata, episode_id
            )
            has_filler &= ~is_truncated
        if self._reworded_key:
            place = self._edited_schema, self._reworded_key
            edited.reword(curation, *place, flat, metadata, episode_id)
        length = tf.shape(next(iter(flat.values())))[0]
        flat |= {f"{METADATA}/{k}": tf.repeat(v, length, axis=0) for k, v in metadata.items()}
        flat |= {"_len": tf.repeat(length, length), "_traj_index": tf.repeat(episode_id, length)}
        flat[FRAME_INDEX] = tf.range(length)
        endings = {
            "has_filler": has_filler,
            "terminal": _last_flag(flat.get("is_terminal", [False])),
            "lost_terminal": tf.constant(False),
        }
        extent = {"first": first, "length": length, "stored_length": stored_length}
        return nest(flat), {"id": episode_id, **extent, **endings}

    def _is_stateful(self, function: Callable) -> bool:
        """Such as a random augmentation, whose results say nothing of whether it was edited."""
        records = tf.data.Dataset.from_tensors((tf.constant(0, tf.int64), ""))
        trajectory = records.map(self._parse).element_spec[0]
        graph = tf.function(lambda t: function(dict(t))).get_concrete_function(trajectory).graph
        return any(op.op_def.is_stateful and op.type != "Assert" for op in graph.get_operations())

    def _is_selected(self, _: Any, episode_info: dict[str, Any]) -> Any:
        is_excluded = tf.reduce_any(episode_info["id"] == tf.constant(self._excluded, tf.int64))
        is_excluded |= ~self._config.is_in_fraction(tf.cast(episode_info["id"], tf.int64))
        is_excluded |= ~edited.is_selected(self._curation, episode_info["id"])
        return (episode_info["length"] >= self._config.min_length) & ~is_excluded

    @staticmethod
    def _transformer(transform: Callable) -> Callable:
        def apply(trajectory: dict[str, Any], episode_info: dict[str, Any]) -> Any:
            changed = dict(transform(dict(trajectory)))
            rows = tf.shape(tf.nest.flatten(changed["observation"])[0])[0]
            frames = changed.get(FRAME_INDEX, tf.range(episode_info["length"]))
            remedy = f"The transform dropped steps, but not from '{FRAME_INDEX}'. Slice every entry alike."
            with tf.control_dependencies(
                [tf.debugging.assert_equal(tf.shape(frames)[0], rows, remedy)]
            ):
                kept_last = tf.reduce_any(frames[-1:] == episode_info["length"] - 1)
            endings = {key: episode_info[key] & kept_last for key in ("has_filler", "terminal")}
            if "is_terminal" in changed:
                endings["terminal"] = _last_flag(changed["is_terminal"])
            endings["lost_terminal"] = episode_info["terminal"] & ~kept_last & ~endings["terminal"]
            if METADATA in trajectory and METADATA not in changed:  # A field may be mapped to it.
                changed[METADATA] = map_leaves(lambda x: tf.gather(x, frames), trajectory[METADATA])
            return changed | {FRAME_INDEX: frames}, episode_info | endings | {"length": rows}

        return apply

    def _transformed_schema(self) -> Schema:
        if not self._config.transform:
            return self._edited_schema
        steps, records = {}, self._records(self._selection.shard_parts("train"))
        for key, spec in flatten(self._before_operations(records).element_spec[0]).items():
            stored = self._stored.steps.get(key)
            if spec.dtype == tf.string:  # A renamed camera is known by dlimp's convention.
                guess = Field((-1, -1, 3), "uint8", "jpeg") if "image" in key else TEXT
                steps[key] = stored if stored and stored.varies_in_size else guess
            elif spec.shape.rank and spec.shape[1:].is_fully_defined():
                steps[key] = Field.tensor(spec.shape[1:], spec.dtype.name)
        steps = {k: f for k, f in steps.items() if not k.startswith(f"{METADATA}/")}
        schema = Schema(steps, self._stored.episode)
        if self._reworded_key:
            return schema
        return self._curation.after_transform(self._config, schema)

    def _stamp(self, name: str) -> list[Any]:
        try:
            return paths.stamp(self.folder / name)
        except (FileNotFoundError, tf.errors.NotFoundError):
            raise missing_shard(self.folder / name) from None

    @contextlib.contextmanager
    def _explained(self, setting: str) -> Any:
        try:
            yield
        except Exception as error:
            raise TrackwayError(
                f"Dataset '{self._name}': the `stream` feed calls its `{setting}` on TensorFlow tensors, "
                f"and that failed ({str(error).strip().splitlines()[-1].strip()}). Use TensorFlow operations."
            ) from error


def _last_flag(flags: Any) -> Any:
    return tf.reduce_any(tf.cast(flags[-1:], tf.bool))


def _decode(values: Any, field: Field) -> Any:
    if not field.is_numeric:
        return values
    dtype = tf.as_dtype(field.dtype)
    if field.encoding == "zlib":
        values = tf.io.decode_compressed(values, "ZLIB")
    if field.encoding != "none":
        # decode_raw lacks the wide unsigned types; casting from the signed one keeps the bits.
        values = tf.io.decode_raw(
            values, {tf.uint32: tf.int32, tf.uint64: tf.int64}.get(dtype, dtype)
        )
    return tf.reshape(tf.cast(values, dtype), (-1, *field.shape))
