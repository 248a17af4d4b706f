"""Opens a file as a `Part`: from a bucket, through zstd, or from what is left of it."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import zstandard

from pipelines.sources import BadSource
from trackway.data.storage.records import refuse_lfs_pointer
from trackway.files import AnyPath

from . import mcap_file, ros1_file, sqlite_file
from .part import SECOND, Part, Unfinished

_CONTAINERS = {
    ".bag": (ros1_file, ros1_file.Ros1Part, "a ROS 1 bag of version 2.0"),
    ".mcap": (mcap_file, mcap_file.McapPart, "an MCAP file"),
    ".db3": (sqlite_file, sqlite_file.SqlitePart, "an SQLite database"),
}
SUFFIXES = (*_CONTAINERS, ".bag.active", ".db3.zstd", ".mcap.zstd")


def container_of(name: str) -> str:
    return Path(name.lower().removesuffix(".zstd").removesuffix(".active")).suffix


def open_part(
    path: AnyPath, resources: contextlib.ExitStack, salvage: bool, only_summary: bool = False
) -> tuple[Part, list[str]]:
    """The part and any warnings. With `only_summary`, a remote file is not copied if that can be."""
    module, part_class, description = _CONTAINERS[container_of(path.name)]
    is_sqlite, is_packed = module is sqlite_file, path.name.lower().endswith(".zstd")
    log = path.with_name(f"{path.name}-wal")
    has_log = is_sqlite and log.exists() and log.stat().st_size > 0

    def scratch() -> Path:
        folder = resources.enter_context(tempfile.TemporaryDirectory(prefix="trackway-bag-"))
        return Path(folder, "part")

    readable: AnyPath = path
    if is_packed or has_log or not (isinstance(path, Path) or (only_summary and not is_sqlite)):
        readable = copy = _copy(path, scratch(), is_packed)
        if has_log:
            _copy(log, copy.with_name(f"{copy.name}-wal"))
            sqlite_file.merge_log(copy)
    with readable.open("rb") as file:
        magic = file.read(len(module.MAGIC))
    if not module.MAGIC.startswith(magic):
        refuse_lfs_pointer(path)
        raise BadSource(f"{path.name} is not {description}. Copy it again, or remove it")
    try:
        if magic != module.MAGIC:
            raise Unfinished
        return part_class(readable, resources), []
    except mcap_file.Unindexed:
        mcap_file.write_indexed(mcap_file.all_messages(readable), indexed := scratch())
        return mcap_file.McapPart(indexed, resources), []
    except Unfinished:
        if not salvage:
            raise BadSource(
                f"{path.name} is truncated, or its recorder was killed before it wrote the index. "
                "Copy it again, or read what survives with --config.options.salvage=true"
            ) from None
    if is_sqlite and readable is path:
        readable = _copy(path, scratch())
    mcap_file.write_indexed(module.surviving_messages(readable), indexed := scratch())
    part = mcap_file.McapPart(indexed, resources)
    if not (count := sum(part.counts.values())):
        return part, [f"{path.name} is truncated, and no message of it survives."]
    seconds = (part.end - part.start) / SECOND
    return part, [
        f"{path.name} is truncated. Salvaged its first {count:,} messages ({seconds:.1f} s)."
    ]


def _copy(path: AnyPath, target: Path, is_packed: bool = False) -> Path:
    with path.open("rb") as source, target.open("wb") as copy:
        if not is_packed:
            shutil.copyfileobj(source, copy, 1 << 22)
            return target
        try:
            zstandard.ZstdDecompressor().copy_stream(source, copy)
        except zstandard.ZstdError as error:
            refuse_lfs_pointer(path)
            raise BadSource(f"{path.name} cannot be unpacked ({error}). Copy it again") from None
    return target
