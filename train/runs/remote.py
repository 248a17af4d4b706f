"""A run's files in a bucket. Here a failed request is always an error, and never an absent file.

fsspec's `isdir`, `isfile`, `walk` and `find` answer "no" or "nothing" when a request fails, and its
`mkdir` tries to create a bucket that did not answer. Nothing here relies on any of them.
"""

import contextlib
import posixpath
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import tenacity

from trackway import buckets, checkpoints
from trackway.checkpoints import CHECKPOINTS_FOLDER, PARAMS_FOLDER, POLICY_FILE, STATE_FOLDER
from trackway.data.storage.bucket import BucketError, is_bucket
from trackway.errors import TrackwayError
from trackway.files import AnyPath, rename_file

T = TypeVar("T")

SECONDS_AT_START = 60.0
WAITS = tenacity.wait_random_exponential(0.5, 15, min=0.1)


class Listing(NamedTuple):
    files: dict[str, int]  # name -> size
    folders: set[str]


def cause_of(error: BaseException) -> str:
    """One line, also for the clients' errors that have no text."""
    text = " ".join(str(error).split())[:300].rstrip(".")
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def patiently(place: AnyPath, action: str, request: Callable[[], T]) -> T:
    """Repeat what a run cannot start without. The clients' errors have no common base."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, Exception) and not isinstance(error, PermissionError)
        ),
        stop=tenacity.stop_after_delay(SECONDS_AT_START),
        wait=WAITS,
        reraise=True,
    )
    try:
        return retrying(request)
    except Exception as error:
        raise unreachable(place, action, error) from error


def unreachable(place: AnyPath, action: str, error: BaseException) -> BucketError:
    return BucketError(
        f"{place} cannot be {action} ({cause_of(error)}). Check the address, the network and the "
        "credentials, and repeat the command."
    )


def list_folder(folder: Any) -> Listing:
    """Empty if there is no such folder."""
    folder.fs.invalidate_cache(folder.path)
    try:
        entries = folder.fs.ls(folder.path, detail=True)
    except FileNotFoundError:
        entries = []
    listing = Listing({}, set())
    for entry in entries:
        # Some tools mark a bucket's folder with an empty object of its name.
        if (path := entry["name"].strip("/")) == folder.path.strip("/"):
            continue
        if entry["type"] == "directory":
            listing.folders.add(posixpath.basename(path))
        else:
            listing.files[posixpath.basename(path)] = entry["size"]
    return listing


def files_under(folder: AnyPath, skip: str = "") -> dict[str, int]:
    """The size of each file at any depth, by its relative name. The subfolder `skip` is left out."""
    files, folders = list_folder(folder)
    for name in folders - {skip}:
        files |= {f"{name}/{inner}": size for inner, size in files_under(folder / name).items()}
    return files


def checkpoint_folders(run: AnyPath) -> list[AnyPath]:
    """Newest first, whether or not they are whole."""
    names = filter(str.isdecimal, list_folder(run / CHECKPOINTS_FOLDER).folders)
    return [run / CHECKPOINTS_FOLDER / name for name in sorted(names, key=int, reverse=True)]


def is_whole(checkpoint: AnyPath) -> bool:
    return POLICY_FILE in list_folder(checkpoint).files


def put(file: Path, target: Any) -> None:
    """Unlike a file opened for writing, this leaves no half of an object when it fails."""
    _make_parent(target)
    target.fs.put_file(str(file), target.path)


def fetch(folder: Any, sizes: dict[str, int], to: Path) -> None:
    """Download these files of `folder`. One that is there already, at its size, is not repeated."""
    for name, size in sizes.items():
        local = to / name
        if local.exists() and local.stat().st_size == size:
            continue
        local.parent.mkdir(parents=True, exist_ok=True)
        try:
            folder.fs.get_file((folder / name).path, str(local))
            if (arrived := local.stat().st_size) != size:
                raise OSError(f"{arrived} of the {size} bytes of {name} arrived")
        except BaseException:
            local.unlink(missing_ok=True)  # A download in parts has its full size from the start.
            raise


def fetch_checkpoint(checkpoint: AnyPath, to: Path, skip: str = "") -> Path:
    patiently(checkpoint, "read", lambda: fetch(checkpoint, files_under(checkpoint, skip), to))
    return to


def remove_checkpoint(checkpoint: Any) -> None:
    for name in _marker_first(checkpoint):
        checkpoint.fs.rm_file((checkpoint / name).path)
    _remove_empty(checkpoint)


def move_checkpoint(checkpoint: AnyPath, to: AnyPath) -> None:
    for name in _marker_first(checkpoint):
        _make_parent(to / name)
        rename_file(checkpoint / name, to / name)
    _remove_empty(checkpoint)


@contextlib.contextmanager
def open_checkpoint(path: str | AnyPath) -> Iterator[Path]:
    """As `checkpoints.open_checkpoint`, but a bucket's failures are retried, and named as such."""
    place = buckets.as_path(path)
    if isinstance(place, Path):
        with checkpoints.open_checkpoint(place) as folder:
            yield folder
        return
    if not (checkpoint := patiently(place, "read", lambda: _find_checkpoint(place))):
        raise TrackwayError(
            f"{place} holds no checkpoint. Give a run that has saved one, or a checkpoint folder."
        )
    with tempfile.TemporaryDirectory() as scratch:
        yield fetch_checkpoint(checkpoint, Path(scratch) / checkpoint.name, skip=STATE_FOLDER)


def _find_checkpoint(place: AnyPath) -> AnyPath | None:
    if latest := next(filter(is_whole, checkpoint_folders(place)), None):
        return latest
    files, folders = list_folder(place)
    return place if POLICY_FILE in files or PARAMS_FOLDER in folders else None


def _marker_first(checkpoint: AnyPath) -> list[str]:
    """Its files, in the order that leaves no part of it looking whole."""
    return sorted(files_under(checkpoint), key=lambda name: name != POLICY_FILE)


def _make_parent(path: AnyPath) -> None:
    if not is_bucket(path):
        path.parent.mkdir(parents=True, exist_ok=True)


def _remove_empty(folder: AnyPath) -> None:
    with contextlib.suppress(Exception):  # Empty folders do no harm.
        buckets.remove(folder, POLICY_FILE)
