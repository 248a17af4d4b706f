"""Small results that are kept between runs. Losing or damaging one costs only time."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from trackway.errors import TrackwayError
from trackway.files import cache_folder, fingerprint, read_json, write_json

T = TypeVar("T")

_VERSION = 1


def cached(kind: str, key: Any | None, compute: Callable[[], T]) -> T:
    """`compute()`, which is JSON data. `key` holds all that it depends on, or is None if nothing can."""
    if key is None:
        return compute()
    path = entry_path(kind, key).with_suffix(".json")
    with contextlib.suppress(TrackwayError, KeyError, OSError):
        entry = read_json(path, _VERSION)
        if entry["checksum"] == fingerprint(entry["value"]):
            return entry["value"]
    value = compute()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"value": value, "checksum": fingerprint(value)}, _VERSION)
    return value


def entry_path(kind: str, key: Any) -> Path:
    return cache_folder() / kind / fingerprint(key)
