"""Files that are written whole or not at all, and that carry their format version."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from trackway.errors import TrackwayError

# A `pathlib.Path`, or a `upath.UPath` where a file may be remote.
AnyPath = Any

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def atomic_path(path: AnyPath) -> Iterator[AnyPath]:
    """Yield a temporary path that becomes `path` if the block succeeds."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
        partial.rename(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def atomic_file(path: AnyPath) -> Iterator[IO[bytes]]:
    with atomic_path(path) as partial, partial.open("wb") as file:
        yield file


def write_json(path: AnyPath, content: Mapping[str, Any], version: int | None = None) -> None:
    stamp = {} if version is None else {"format_version": version}
    pieces = json.JSONEncoder(indent=1, allow_nan=False).iterencode({**stamp, **content})
    with atomic_file(path) as file:
        # Joined all at once, a manifest's pieces would take kilobytes for each episode.
        while text := "".join(itertools.islice(pieces, 10_000)):
            file.write(text.encode())
        file.write(b"\n")


def read_json(path: AnyPath, version: int | None = None) -> dict[str, Any]:
    """Read a JSON object. `version` is the newest format that the caller understands."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise TrackwayError(f"{path} is missing. Restore it from a complete copy.") from None
    except ValueError as error:
        raise TrackwayError(f"{path} is not valid JSON ({error}). Repair or restore it.") from None
    if not isinstance(content, dict):
        raise TrackwayError(f"{path} does not hold a JSON object. Repair or restore it.")
    if version is not None:
        check_version(path, content.pop("format_version", None), version)
    return content


def read_own_json(path: AnyPath, version: int) -> dict[str, Any]:
    """Empty if the file is absent, or is another tool's file of the same name."""
    content = read_json(path) if path.exists() else {}
    if "format_version" not in content:
        return {}
    check_version(path, content["format_version"], version)
    return content


def check_version(path: AnyPath, found: Any, newest: int) -> None:
    if not isinstance(found, int):
        raise TrackwayError(f"{path} has no format version. Restore it from a complete copy.")
    if found > newest:
        raise TrackwayError(
            f"{path} has format version {found}, and this Trackway reads up to {newest}. "
            "Upgrade Trackway."
        )


def fingerprint(content: Any) -> str:
    """A short digest of plain data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold a local folder against other Trackway processes. A killed holder releases it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TrackwayError(
                f"Another process is writing to {folder}. Wait for it, or choose another folder."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(descriptor)


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRACKWAY_CACHE") or home / "trackway")


def shipped_folder(name: str) -> Path:
    """Find `datasets` or `configs`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name
