"""Reads a Parquet log. A column that is no array is an error only for an episode that stores it."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipelines.sources import BadSource
from pipelines.sources.arrow import to_array
from trackway.files import AnyPath

from .cells import Cells, column_name, refuse_equal_names


def read_parquet(path: AnyPath) -> dict[str, Cells]:
    with path.open("rb") as file:
        table = pq.ParquetFile(file).read().flatten()
    if not table.num_rows:
        raise BadSource("It has no rows. Remove it")
    names = [column_name(name, number) for number, name in enumerate(table.column_names)]
    refuse_equal_names(names, "It")
    return {name: _cells(column, name) for name, column in zip(names, table.columns, strict=True)}


def _cells(column: Any, name: str) -> Cells:
    # A flag may be missing beside a final observation, and NumPy's booleans cannot be.
    if pa.types.is_decimal(column.type) or (pa.types.is_boolean(column.type) and column.null_count):
        column = column.cast(pa.float64())
    try:
        if not (column.null_count and pa.types.is_nested(column.type)):
            return Cells(to_array(column, name))
        present = to_array(column.drop_null(), name)
    except BadSource as error:
        return Cells(np.zeros(len(column)), fault=f"{error}, or exclude it")
    kind = np.result_type(present.dtype, np.float32)
    values = np.full((len(column), *present.shape[1:]), np.nan, kind)
    values[column.is_valid().to_numpy()] = present
    return Cells(values)
