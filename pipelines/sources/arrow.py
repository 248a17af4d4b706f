"""Arrow and Parquet columns as the arrays that readers give."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.sources.reader import BadSource


def to_array(column: Any, name: str) -> np.ndarray:
    """Lists become further axes, and text or bytes become objects."""
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    shape = [len(values)]
    while True:
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        elif isinstance(values, pa.DictionaryArray):
            values = values.dictionary_decode()
        elif isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            widths = _widths(values)
            if len(widths) != 1 or widths[0] is None:
                raise BadSource(
                    f"Its rows hold {widths} values. Give each row the same number", name
                )
            shape.append(widths[0])
            values = values.flatten()
        else:
            return values.to_numpy(zero_copy_only=False).reshape(shape)


def _widths(lists: Any) -> list[int | None]:
    """The different lengths of the rows. Arrow's own functions cost more than a short episode."""
    if not lists.null_count and len(lists):
        if isinstance(lists, pa.FixedSizeListArray):
            return [lists.type.list_size]
        ends = lists.offsets.to_numpy()
        if (ends[1:] - ends[:-1] == ends[1] - ends[0]).all():
            return [int(ends[1] - ends[0])]
    return pc.unique(pc.list_value_length(lists)).to_pylist()
