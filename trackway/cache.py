"""Results that are kept between runs, up to a limit in bytes. Losing one costs only time.

An entry is a file or a folder at `entry_path(kind, key)`. `cached` does all the work for JSON data.
For anything else, take a `Hold` on the path before reading or writing it, and `trim` after writing.
"""

import collections
import contextlib
import fcntl
import logging
import os
import re
import secrets
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import pydantic

from trackway.errors import TrackwayError
from trackway.files import cache_folder, fingerprint, read_json, write_json

log = logging.getLogger(__name__)

T = TypeVar("T")

# `$TRACKWAY_CACHE` may hold the user's files too, so only these folders and names are ever removed.
Kind = Literal[
    "catalogues",
    "checksums",
    "compiled",
    "contents",
    "current",
    "filters",
    "indexes",
    "sizes",
    "statistics",
    "transforms",
]
_ENTRY_NAME = re.compile(
    r"""(?P<stem> [0-9a-f]{16}              # a key's fingerprint
                | .+-[0-9a-f]{64}-cache     # a program that JAX compiled
                | \.[0-9a-f]{32}\.partial   # a JSON file that was never finished
        )(\.json | \.lock | \.\w+\.partial)?""",
    re.VERBOSE,
)

_VERSION = 1
_DEFAULT_LIMIT = "20GB"
_MOST_ENTRIES = 10_000  # Every write lists them all.
_SECONDS_SPARED_WITHOUT_LOCKS = 7 * 24 * 3600


def cached(kind: Kind, key: Any | None, compute: Callable[[], T]) -> T:
    """`compute()`, which is JSON data. `key` holds all that it depends on, or is None if nothing can."""
    if key is None:
        return compute()
    path = entry_path(kind, key).with_suffix(".json")
    with contextlib.suppress(TrackwayError, KeyError, OSError):
        entry = read_json(path, _VERSION)
        if entry["checksum"] == fingerprint(entry["value"]):
            _mark_used(path)
            return entry["value"]
    value = compute()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"value": value, "checksum": fingerprint(value)}, _VERSION)
        _mark_used(path)
    trim()
    return value


def entry_path(kind: Kind, key: Any) -> Path:
    """Where the entry for `key`, which is JSON data, belongs. It may not exist."""
    return cache_folder() / kind / fingerprint(key)


class Hold:
    """Marks an entry as used, and keeps every process from evicting it while this object lives.

    Args:
        path: From `entry_path`. Work in progress at `{path}.{word}.partial` is held with it.
    """

    def __init__(self, path: Path) -> None:
        lock = _lock_path(path)
        # The cache may be read-only, or its file system may have no locks.
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            weakref.finalize(self, os.close, _lock(lock, fcntl.LOCK_SH))
        _mark_used(lock)


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """An empty folder among one kind's entries. If its process is killed, it is evicted in its turn."""
    folder = parent / secrets.token_hex(8)
    _hold = Hold(folder)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        _lock_path(folder).unlink(missing_ok=True)


def limit() -> int:
    """The bytes that the cache may take: `$TRACKWAY_CACHE_BYTES`, or 20 GB."""
    text = os.environ.get("TRACKWAY_CACHE_BYTES") or _DEFAULT_LIMIT
    with contextlib.suppress(pydantic.ValidationError):
        if re.fullmatch(r"[\d.]+ ?[a-zA-Z]*", text):  # pydantic ignores whatever follows a size.
            return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text))
    raise TrackwayError(f"TRACKWAY_CACHE_BYTES is '{text}'. Give a size such as 500MB or 20GB.")


def trim() -> None:
    """Evict the least recently used entries, other than held ones, until the rest fit `limit()`."""
    most_bytes = limit()
    entries = sorted(entry for kind in get_args(Kind) for entry in _entries(cache_folder() / kind))
    size, count = sum(entry.size for entry in entries), len(entries)
    for entry in entries:
        if (size > most_bytes or count > _MOST_ENTRIES) and _evict(entry):
            size, count = size - entry.size, count - 1
    if size > most_bytes:
        log.info(
            "What is in use takes %s bytes of %s, over its limit. Raise TRACKWAY_CACHE_BYTES to keep it.",
            *(f"{size:,}", cache_folder()),
        )


class _Entry(NamedTuple):
    last_used: float
    size: int
    path: str
    parts: list[os.DirEntry[str]]  # the result, its lock, and whatever a killed writer left


def _entries(folder: Path) -> Iterator[_Entry]:
    parts_by_stem = collections.defaultdict(list)
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for part in listing:
            if (name := _ENTRY_NAME.fullmatch(part.name)) and not part.is_symlink():
                parts_by_stem[name["stem"]].append(part)
    for stem, parts in parts_by_stem.items():
        with contextlib.suppress(OSError):  # Another process is moving or evicting it.
            last_used, size = max(map(_last_used, parts)), sum(map(_size, parts))
            yield _Entry(last_used, size, f"{folder}/{stem}", parts)


def _last_used(part: os.DirEntry[str]) -> float:
    # JAX leaves no mark on what it reads, other than the time of access.
    return max(part.stat().st_mtime, part.stat().st_atime if part.name.endswith("-cache") else 0)


def _size(part: os.DirEntry[str]) -> int:
    if not part.is_dir(follow_symlinks=False):
        return part.stat(follow_symlinks=False).st_size
    with os.scandir(part) as listing:
        return sum(map(_size, listing))


def _evict(entry: _Entry) -> bool:
    """Whether it was removed."""
    lock = _lock_path(Path(entry.path))
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        try:
            stack.callback(os.close, _lock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except (BlockingIOError, PermissionError):  # It is held, or it is another user's.
            return False
        except OSError:
            if time.time() - entry.last_used < _SECONDS_SPARED_WITHOUT_LOCKS:
                return False
        for part in entry.parts:
            if part.is_dir():
                shutil.rmtree(part)
            elif part.name != lock.name:
                Path(part).unlink(missing_ok=True)
        lock.unlink(missing_ok=True)  # Last, because a new hold would not wait for the rest.
        return True
    return False


def _lock_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


def _lock(path: Path, operation: int) -> int:
    """A descriptor that has the lock until it is closed, or its process dies."""
    # NFS wants a file open for writing to lock it exclusively, and another user may only read it.
    access = os.O_RDWR if operation & fcntl.LOCK_EX else os.O_RDONLY
    while True:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(path, access | os.O_CREAT, 0o666))
            fcntl.flock(descriptor, operation)
            with contextlib.suppress(FileNotFoundError):  # An eviction removed it meanwhile.
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    stack.pop_all()
                    return descriptor


def _mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)  # The file system's own clock is too coarse.
