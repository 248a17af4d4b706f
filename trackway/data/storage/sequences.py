"""Datasets with a TFDS `Sequence` of a fixed length, which earlier versions did not index."""

import logging
from collections.abc import Iterable

from trackway.data.storage.index import index_name, open_index_file
from trackway.data.storage.indexer import describe_lists
from trackway.data.storage.scan import cached_index_folder
from trackway.data.storage.schema import Schema
from trackway.files import AnyPath

log = logging.getLogger(__name__)


def as_indexed(
    schema: Schema, folder: AnyPath, splits: Iterable[str], index_folder: AnyPath | None = None
) -> Schema:
    """Without its sequences if its index lacks them, so that a run goes on with the same batches."""
    if not schema.sequences:
        return schema
    names = [index_name(split) for split in splits]
    for place in (index_folder or folder, cached_index_folder(folder)):
        lists = [index.lists for name in names if (index := open_index_file(place / name))]
        if describe_lists(earlier := schema.without_sequences()) in lists:
            log.warning(
                "The index of %s was made without %s, so that is not read. "
                "`trackway index` writes one with it.",
                *(folder, ", ".join(schema.sequences)),
            )
            return earlier
        if lists:
            break
    return schema
