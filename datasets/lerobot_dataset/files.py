"""Reads a dataset's tables, and names the file in whatever is wrong with one."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipelines.sources import BadSource
from pipelines.sources.listing import is_hidden
from trackway.buckets import files_under
from trackway.data.storage.records import refuse_lfs_pointer
from trackway.files import AnyPath


def check(path: AnyPath) -> AnyPath:
    try:
        refuse_lfs_pointer(path)
    except FileNotFoundError:
        raise BadSource(f"{path} is missing. Copy or download it again") from None
    return path


def visible(folder: AnyPath, suffix: str = "") -> list[str]:
    """Files at any depth, without the hidden ones."""
    names = files_under(folder) if folder.exists() else []
    return [name for name in names if name.endswith(suffix) and not is_hidden(name)]


@contextlib.contextmanager
def parquet(path: AnyPath) -> Iterator[pq.ParquetFile]:
    with check(path).open("rb") as file:
        try:
            yield pq.ParquetFile(file)
        except (pa.ArrowInvalid, OSError) as error:
            # Arrow reports a damaged page as an OSError with no number.
            if isinstance(error, OSError) and error.errno:
                raise
            raise BadSource(
                f"{path} is cut short or damaged ({str(error).strip()}). Copy or download it again. "
                "A recording that was killed before it closed the file also leaves it so"
            ) from None


def table(path: AnyPath) -> pa.Table:
    with parquet(path) as file:
        return file.read()


def json_lines(path: AnyPath) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(check(path).read_bytes().splitlines(), 1):
        try:
            rows += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError):
            raise BadSource(
                f"Line {number} of {path} is no JSON object. Repair it, or copy the file again"
            ) from None
    return rows
