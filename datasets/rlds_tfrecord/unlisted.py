"""Shards that dataset_info.json does not list. envlogger lists a shard only once it is closed."""

import contextlib
import re

from pipelines.sources import natural_order
from trackway.data.storage import records, schema
from trackway.errors import TrackwayError
from trackway.files import AnyPath, read_json
from trackway.text import counted


def with_unlisted(
    folder: AnyPath, is_converted: bool, warnings: list[str]
) -> dict[str, list[schema.Shard]]:
    """Each split's shards, with those that a crash left at its end. Any others are reported."""
    splits = schema.read_splits(folder)
    listed = {shard.name for shards in splits.values() for shard in shards}
    pattern = re.escape(read_json(folder / schema.INFO_FILE)["name"]) + r"-(\w+)\.tfrecord-(\d+)"
    strays = []
    for name in sorted({path.name for path in folder.iterdir()} - listed, key=natural_order):
        match = re.fullmatch(pattern, name)
        # Our own unlisted shards belong to an append that has not finished.
        if match and not is_converted and int(match[2]) == len(splits.get(match[1], [])):
            count, is_whole = _count_records(folder / name)
            splits.setdefault(match[1], []).append(schema.Shard(name, count))
            warnings.append(
                f"{schema.INFO_FILE} does not list {name}, as happens when a logger crashes. "
                f"It adds {counted(count, 'episode')}."
                + " What follows is cut short or damaged, and is not stored."
                * (not is_whole)
            )
        elif ".tfrecord" in name and not name.startswith("."):
            strays.append(name)
    if strays:
        warnings.append(
            f"{schema.INFO_FILE} does not list {counted(len(strays), 'shard')}, such as "
            f"{strays[0]}. What it does not list is not stored."
        )
    return splits


def _count_records(path: AnyPath) -> tuple[int, bool]:
    records.refuse_lfs_pointer(path)
    count = 0
    with contextlib.suppress(TrackwayError), path.open("rb") as file:
        for _ in records.find_records(file, path):
            count += 1
        return count, True
    return count, False
