"""Files that are written whole or not at all, and that carry their format version."""

import contextlib
import fcntl
import glob
import hashlib
import itertools
import json
import logging
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

import google_crc32c

from trackway import transfers
from trackway.errors import TrackwayError

if TYPE_CHECKING:
    from upath import UPath

# A file that may be remote. `upath` is optional and slow to import, so it is only named here.
AnyPath: TypeAlias = Union[Path, "UPath"]
P = TypeVar("P", bound=AnyPath)

PARTIAL_SUFFIX = ".partial"


class NewerFormat(TrackwayError):
    """A sound file that a later Trackway wrote. It must be left as it is."""


def remove_file(path: AnyPath) -> None:
    """Remove it if it exists. A `UPath`'s own `unlink` takes brackets for a pattern."""
    if isinstance(path, Path):
        path.unlink(missing_ok=True)
    elif transfers.is_object_store(path.fs):  # `is_file` would take a failed request for "no".
        with contextlib.suppress(FileNotFoundError):
            path.fs.rm_file(path.path)
    elif path.is_file():
        path.fs.rm_file(path.path)


def make_folder(path: AnyPath) -> None:
    """An object store has no folders, and its client would try to create the bucket."""
    if isinstance(path, Path) or not transfers.is_object_store(path.fs):
        path.mkdir(parents=True, exist_ok=True)


def rename_file(path: AnyPath, to: AnyPath) -> None:
    """A `UPath`'s own `rename` takes brackets for a pattern, so such a file is copied instead."""
    if isinstance(path, Path) or isinstance(to, Path) or not glob.has_magic(path.path + to.path):
        path.rename(to)  # type: ignore[arg-type]
    else:
        path.fs.cp_file(path.path, to.path)
        path.fs.rm_file(path.path)


def file_checksum(path: AnyPath) -> str:
    """The CRC32C of its bytes, and their number."""
    checksum, size = google_crc32c.Checksum(), 0
    with path.open("rb") as file:
        while block := file.read(8 << 20):
            checksum.update(block)
            size += len(block)
    return f"crc32c {checksum.hexdigest().decode()}, {size} bytes"


@contextlib.contextmanager
def atomic_path(path: P) -> Iterator[P]:
    """Yield a temporary path that becomes `path` if the block succeeds."""
    partial: Any = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
        rename_file(partial, path)
    except BaseException:
        remove_file(partial)
        raise


@contextlib.contextmanager
def atomic_file(path: AnyPath) -> Iterator[IO[bytes]]:
    """Yield a file that becomes `path` if the block succeeds. A remote one is written locally first."""
    if isinstance(path, Path):
        with atomic_path(path) as partial, partial.open("wb") as file:
            yield file
        return

    def copy_and_rename() -> None:
        with atomic_path(path) as partial:
            path.fs.put_file(local.name, partial.path)

    with tempfile.NamedTemporaryFile(prefix="trackway-upload-") as local:
        yield local.file
        local.flush()
        if transfers.is_object_store(path.fs):
            transfers.put(local.name, path)
        else:
            transfers.retried(copy_and_rename, path)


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
        return parse_json(path.read_bytes(), path, version)
    except FileNotFoundError:
        raise TrackwayError(f"{path} is missing. Restore it from a complete copy.") from None


def parse_json(text: bytes, path: AnyPath, version: int | None = None) -> dict[str, Any]:
    """As `read_json`, for the bytes that were read from `path`."""
    try:
        content = json.loads(text)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        if text.startswith(b"version https://git-lfs"):
            message = f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`."
            raise TrackwayError(message) from None
        raise TrackwayError(f"{path} is not valid JSON ({error}). Repair or restore it.") from None
    if not isinstance(content, dict):
        raise TrackwayError(f"{path} does not hold a JSON object. Repair or restore it.")
    if version is not None:
        check_version(path, content.pop("format_version", None), version)
    return content


def read_log(path: AnyPath) -> dict[str, Any]:
    """A JSON file that only records what happened. No run stops because one is absent or damaged."""
    try:
        return read_json(path) if path.exists() else {}
    except TrackwayError:
        logging.getLogger(__name__).warning("%s is damaged, and will be written afresh.", path)
        return {}


def read_own_json(path: AnyPath, version: int) -> dict[str, Any]:
    """Empty if the file is absent, or is another tool's file of the same name."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except (json.JSONDecodeError, UnicodeDecodeError):
        content = read_json(path)  # It says what is wrong.
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        return {}
    check_version(path, content["format_version"], version)
    return content


def check_version(path: AnyPath, version: Any, newest: int) -> None:
    if not isinstance(version, int):
        raise TrackwayError(f"{path} has no format version. Restore it from a complete copy.")
    if version > newest:
        raise NewerFormat(
            f"{path} has format version {version}, and this Trackway reads up to {newest}. "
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
