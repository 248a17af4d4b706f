"""One dataset's episodes as a `tf.data.Dataset` in dlimp's layout."""

import contextlib
import itertools
import os
from collections.abc import Callable
from typing import Any

from pipelines.stream.arrays import tf
from pipelines.stream.gfile import GfilePath
from trackway.data import examples
from trackway.data.behaviour import behaviour_fingerprint
from trackway.data.config import DatasetConfig
from trackway.data.episodes import FRAME_INDEX, METADATA, excluded_ids
from trackway.data.index import indexed_lists
from trackway.data.mixture import choose_splits
from trackway.data.scan import missing_shard
from trackway.data.schema import (
    EPISODE_ID,
    HAS_FILLER,
    TEXT,
    Field,
    Schema,
    find_dataset,
    first_episode_ids,
    read_schema,
    read_splits,
)
from trackway.errors import TrackwayError
from trackway.files import fingerprint
from trackway.trees import flatten, nest

_FILES_AT_ONCE = 4
_LIST_DTYPES = {
    examples.BYTES_LIST: tf.string,
    examples.FLOAT_LIST: tf.float32,
    examples.INT64_LIST: tf.int64,
}


class Trajectories:
    def __init__(self, name: str, config: DatasetConfig) -> None:
        self._name, self._config = name, config
        self.folder = find_dataset(GfilePath(os.path.expanduser(config.path)))
        self._stored = read_schema(self.folder)
        self.shards = read_splits(self.folder)
        self.splits = choose_splits(name, config, self.shards)
        self._excluded = excluded_ids(config)
        self.is_whole = not (self._excluded or config.filter or config.transform)
        self.is_whole &= config.min_length == 1 and config.last_action == "recorded"
        self.is_whole &= config.fraction == 1

        functions = [behaviour_fingerprint(f) for f in (config.filter, config.transform)]
        stamps = [self._stamp(shard.name) for shard in self.shards[config.split]]
        choices = [self._excluded, config.min_length, config.last_action, config.fraction]
        self.fingerprint = fingerprint([stamps, functions, choices])
        self.schema = self._transformed_schema()

    def dataset(
        self,
        role: str,
        seed: int | None = None,
        part: tuple[int, int] = (0, 1),
        shuffled: bool = False,
    ) -> Any:
        """Pairs of a trajectory and its facts, from every `part[1]`th shard of "train" or "val"."""
        split = self.splits[role]
        shards = self.shards[split]
        firsts = itertools.accumulate(
            [s.episodes for s in shards], initial=first_episode_ids(self.shards)[split]
        )
        files = [
            (str(self.folder / s.name), i)
            for s, i in zip(shards, firsts, strict=False)
            if s.episodes
        ]
        paths, first_ids = zip(*files[part[0] :: part[1]], strict=True)
        listed = tf.data.Dataset.from_tensor_slices((list(paths), tf.constant(first_ids, tf.int64)))
        records = (listed.shuffle(len(paths), seed) if shuffled else listed).interleave(
            lambda path, first: tf.data.TFRecordDataset(path).enumerate(first),
            cycle_length=_FILES_AT_ONCE if shuffled else 1,
        )
        config = self._config
        dataset = records.map(self._parse, num_parallel_calls=2).filter(self._is_selected)
        with self._explained("filter"):
            if keep := config.filter:
                dataset = dataset.filter(lambda trajectory, _: tf.cast(keep(trajectory), tf.bool))
        with self._explained("transform"):
            if config.transform:
                dataset = dataset.map(self._transformer(config.transform), num_parallel_calls=2)
        return dataset

    def _parse(self, ordinal: Any, record: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        lists = indexed_lists(self._stored)
        spec = {
            name: tf.io.FixedLenSequenceFeature(
                [], _LIST_DTYPES[examples.list_kind(field)], allow_missing=True
            )
            for name, field in lists.items()
        }
        columns = {
            k: _decode(v, lists[k]) for k, v in tf.io.parse_single_example(record, spec).items()
        }
        flat = {k.removeprefix("steps/"): v for k, v in columns.items() if k.startswith("steps/")}
        length = tf.shape(next(iter(flat.values())))[0]
        is_ours = HAS_FILLER in columns
        episode_id = columns[EPISODE_ID][0] if is_ours else ordinal
        has_filler = _last_flag(columns.get(HAS_FILLER, flat.get("is_last", [False])))
        if self._config.last_action != "recorded":
            has_filler = tf.constant(self._config.last_action == "filler")
        flat |= {
            f"{METADATA}/{key}": tf.repeat(columns[key], length, axis=0)
            for key in self._stored.episode.keys() & columns.keys()
        }
        flat |= {"_len": tf.repeat(length, length), "_traj_index": tf.repeat(episode_id, length)}
        flat[FRAME_INDEX] = tf.range(length)
        endings = {
            "has_filler": has_filler,
            "terminal": _last_flag(flat.get("is_terminal", [False])),
        }
        return nest(flat), {"id": episode_id, "length": length, **endings}

    def _is_selected(self, _: Any, facts: dict[str, Any]) -> Any:
        is_excluded = tf.reduce_any(facts["id"] == tf.constant(self._excluded, tf.int64))
        is_excluded |= ~self._config.is_in_fraction(tf.cast(facts["id"], tf.int64))
        return (facts["length"] >= self._config.min_length) & ~is_excluded

    @staticmethod
    def _transformer(transform: Callable) -> Callable:
        def apply(trajectory: dict[str, Any], facts: dict[str, Any]) -> Any:
            changed = dict(transform(dict(trajectory)))
            rows = tf.shape(tf.nest.flatten(changed["observation"])[0])[0]
            frames = changed.get(FRAME_INDEX, tf.range(facts["length"]))
            remedy = f"The transform dropped steps, but not from '{FRAME_INDEX}'. Slice every entry alike."
            with tf.control_dependencies(
                [tf.debugging.assert_equal(tf.shape(frames)[0], rows, remedy)]
            ):
                kept_last = tf.reduce_any(frames[-1:] == facts["length"] - 1)
            endings = {key: facts[key] & kept_last for key in ("has_filler", "terminal")}
            if "is_terminal" in changed:
                endings["terminal"] = _last_flag(changed["is_terminal"])
            return changed | {FRAME_INDEX: frames}, facts | endings | {"length": rows}

        return apply

    def _transformed_schema(self) -> Schema:
        if not self._config.transform:
            return self._stored
        steps = {}
        for key, spec in flatten(self.dataset("train").element_spec[0]).items():
            stored = self._stored.steps.get(key)
            if spec.dtype == tf.string:  # A renamed camera is known by dlimp's convention.
                guess = Field((-1, -1, 3), "uint8", "jpeg") if "image" in key else TEXT
                steps[key] = stored if stored and stored.varies_in_size else guess
            elif spec.shape.rank and spec.shape[1:].is_fully_defined():
                steps[key] = Field(tuple(spec.shape[1:]), spec.dtype.name)
        return Schema(
            {k: f for k, f in steps.items() if not k.startswith(METADATA)}, self._stored.episode
        )

    def _stamp(self, name: str) -> list[Any]:
        try:
            status = tf.io.gfile.stat(str(self.folder / name))
        except tf.errors.NotFoundError:
            raise missing_shard(self.folder / name) from None
        return [name, status.length, status.mtime_nsec]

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
