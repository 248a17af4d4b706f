"""Joins a split's receipts into its index and its statistics."""

import json
import logging
from collections.abc import Iterator
from typing import Any

from pipelines.conversion.output import Snapshot, read_if_present
from pipelines.indexing.dataset import Dataset
from pipelines.indexing.measuring import SplitMeasurer
from pipelines.indexing.work import Arrays, Work
from trackway.buckets import is_remote
from trackway.data.stats.statistics import STATISTICS_FILE, STATISTICS_VERSION, Statistics
from trackway.data.storage.index import index_name, write_index
from trackway.data.storage.indexer import ShardStamp
from trackway.errors import TrackwayError
from trackway.files import AnyPath, check_version, file_checksum, fingerprint, write_json
from trackway.transfers import retried

log = logging.getLogger("trackway.index")

_OUR_FIRST_BYTES = b'{\n "format_version": %d,\n "fingerprint"' % STATISTICS_VERSION


def publish(dataset: Dataset, work: Work, split: str) -> dict[str, Any]:
    """Write a split's files, and return its entry for the record."""
    measurer, totals = SplitMeasurer(), {"episodes": 0, "steps": 0}

    def shards() -> Iterator[tuple[ShardStamp, Arrays]]:
        for stamp, arrays, id_offset in numbered_receipts(dataset, work, split):
            measurer.add(arrays, id_offset)
            totals["episodes"] += stamp.episodes
            totals["steps"] += int(arrays["lengths"].sum())
            yield stamp, arrays

    content = write_index(work.out / index_name(split), dataset.schema, shards())
    if split == dataset.measured_split:
        _write_statistics(work.out / STATISTICS_FILE, content, measurer.result())
    files = published_files(dataset, work, split)
    return {"key": dataset.split_key(split), "files": files, **totals}


def numbered_receipts(
    dataset: Dataset, work: Work, split: str
) -> Iterator[tuple[ShardStamp, Arrays, int]]:
    """Each shard's arrays with the ids that a loader gives, and what was added to get those."""
    tasks, next_id = dataset.tasks[split], dataset.first_ids[split]
    for task, arrays in zip(tasks, work.read_receipts([task.key for task in tasks]), strict=True):
        if arrays is None:
            raise TrackwayError(f"A receipt in {work.folder} is damaged. Repeat the command.")
        id_offset = 0 if dataset.schema.is_converted else next_id
        arrays["episode_ids"] += id_offset
        next_id += task.stamp.episodes
        yield task.stamp, arrays, id_offset


def published_files(dataset: Dataset, work: Work, split: str) -> dict[str, str | None]:
    """The checksum of each of a split's files as it is now, or None if it is missing."""
    names = [index_name(split), *[STATISTICS_FILE] * (split == dataset.measured_split)]
    present = Snapshot(work.out).files
    return {name: _checksum(work.out / name) if name in present else None for name in names}


def _checksum(path: AnyPath) -> str:
    return retried(lambda: file_checksum(path), path) if is_remote(path) else file_checksum(path)


def read_statistics(path: AnyPath) -> dict[str, Any] | None:
    """None if the file is another tool's, and empty if it is missing or is ours but unreadable."""
    data = read_if_present(path) or b""
    try:
        content = json.loads(data)
    except ValueError:
        return {} if _OUR_FIRST_BYTES.startswith(data[: len(_OUR_FIRST_BYTES)]) else None
    if not isinstance(content, dict) or not {"format_version", "fingerprint"} <= content.keys():
        return None
    check_version(path, content["format_version"], STATISTICS_VERSION)
    return content if isinstance(content.get("fields"), dict) else None


def _write_statistics(path: AnyPath, content: str, fields: Statistics) -> None:
    if (old := read_statistics(path)) is None:
        return
    known = old.get("fields", {})
    if old and old.get("checksum") in (None, fingerprint(known)):  # 0.1.0 wrote no checksum.
        if old["fingerprint"] == content and known.keys() >= fields.keys():
            return
        if lost := [key for key in known.keys() - fields.keys() if key.startswith("delta/")]:
            log.warning(
                "%s is left as it is, because its %s could not be measured again. "
                "A loader measures whatever that file does not describe.",
                *(path, min(lost)),
            )
            return
    statistics = {"fingerprint": content, "fields": fields, "checksum": fingerprint(fields)}
    write_json(path, statistics, STATISTICS_VERSION)
