"""Parquet files, with the types that LeRobot's loader expects."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROW_GROUP_BYTES = 8 << 20


def numbers(values: np.ndarray) -> pa.Array:
    """[N, ...] as nested lists."""
    array = pa.array(values.ravel())
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def texts(values: Sequence[bytes]) -> pa.Array:
    return pa.array([value.decode(errors="replace") for value in values], pa.string())


def images(encoded: Sequence[bytes]) -> pa.Array:
    """As Hugging Face's `datasets` holds them."""
    members = [pa.array(encoded, pa.binary()), pa.nulls(len(encoded), pa.string())]
    return pa.StructArray.from_arrays(members, ["bytes", "path"])


class Table:
    """Gathers rows into groups of a bounded size."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._writer: pq.ParquetWriter | None = None
        self._batches: list[pa.RecordBatch] = []
        self._size = 0

    def add(self, columns: Mapping[str, pa.Array]) -> None:
        self._batches.append(pa.record_batch(dict(columns)))
        # An array takes a few hundred bytes of its own, which is most of a short episode.
        self._size += self._batches[-1].get_total_buffer_size() + 512 * len(columns)
        if self._size >= ROW_GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._batches:
            return
        if self._writer is None:
            schema = self._batches[0].schema
            # `datasets` then decodes images without meta/info.json, as in LeRobot's own files.
            cameras = {f.name: {"_type": "Image"} for f in schema if pa.types.is_struct(f.type)}
            schema = schema.with_metadata(
                {"huggingface": json.dumps({"info": {"features": cameras}})}
            )
            # LeRobot filters by that column. The others' extremes would repeat whole images.
            self._writer = pq.ParquetWriter(
                self._file, schema, use_dictionary=False, write_statistics=["episode_index"]
            )
        self._writer.write_table(pa.Table.from_batches(self._batches))
        self._batches, self._size = [], 0

    def close(self) -> None:
        if self._writer:
            self._writer.close()


@contextlib.contextmanager
def writing_table(file: IO[bytes]) -> Iterator[Table]:
    with contextlib.closing(Table(file)) as table:
        yield table
        table.flush()


def write_tasks(file: IO[bytes], tasks: Sequence[str]) -> None:
    """LeRobot takes a task's text from the index of the pandas frame, by position."""
    columns = [
        {
            "name": name,
            "field_name": name,
            "pandas_type": kind,
            "numpy_type": dtype,
            "metadata": None,
        }
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ]
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    values = {"task_index": np.arange(len(tasks)), "task": pa.array(tasks, pa.string())}
    pq.write_table(pa.table(values, metadata={"pandas": json.dumps(pandas)}), file)
