"""The files of a checkpoint: where they lie, and whether they are whole. Nothing here needs JAX."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trackway import buckets
from trackway.errors import MachineFailure, TrackwayError
from trackway.files import (
    AnyPath,
    NewerFormat,
    P,
    check_version,
    file_checksum,
    fingerprint,
    read_json,
    write_json,
)
from trackway.transfers import retried

log = logging.getLogger(__name__)

CHECKPOINTS_FOLDER = "checkpoints"
CHECKSUMS_FILE = "checksums.json"
CONFIG_FILE = "config.json"
POLICY_FILE = "policy.json"
PROBE_FILE = "probe.npz"
PROCESSOR_FILE = "processor.json"
PROGRESS_FILE = "progress.json"
PARAMS_FOLDER = "params"
STATE_FOLDER = "train_state"
STATISTICS_FILE = "dataset_statistics.json"
TEXT_ENCODER_FOLDER = "text_encoder"
POLICY_VERSION = 1
PROCESSOR_VERSION = 1
CHECKSUMS_VERSION = 1
STATISTICS_VERSION = 1

# A text encoder is checked by whoever reads it.
POLICY_PARTS = (POLICY_FILE, STATISTICS_FILE, PARAMS_FOLDER, PROBE_FILE)


def write_checksums(checkpoint: Path) -> None:
    """Of every file. All are then flushed, so that a power cut cannot empty a finished checkpoint."""
    names = [name for name in buckets.files_under(checkpoint) if name != CHECKSUMS_FILE]
    checksums = {name: file_checksum(checkpoint / name) for name in names}
    content = {"format_version": CHECKSUMS_VERSION, "files": checksums}
    write_json(checkpoint / CHECKSUMS_FILE, content | {"fingerprint": fingerprint(content)})
    for name in (*names, CHECKSUMS_FILE):
        with (checkpoint / name).open("rb") as file:
            os.fsync(file.fileno())


def verify_checksums(checkpoint: AnyPath, parts: Iterable[str] | None = None) -> bool:
    """Raise if a file of `parts`, by default any, has changed. False if it has no checksums."""
    path = checkpoint / CHECKSUMS_FILE
    if not path.exists():
        if _read_policy_file(checkpoint).get("has_checksums"):
            log.warning("%s is missing, so damage to this checkpoint may go unnoticed.", path)
        return False
    saved = read_json(path)
    # First: its version may be the damage.
    if saved.pop("fingerprint", None) != fingerprint(saved):
        raise _edited(path)
    check_version(path, saved.get("format_version"), CHECKSUMS_VERSION)
    for name, checksum in saved["files"].items():
        if parts is not None and name.split("/")[0] not in parts:
            continue
        file = checkpoint / name
        if not file.is_file():
            raise TrackwayError(f"{file} is missing. Restore it from a complete copy.")
        if file_checksum(file) != checksum:
            raise TrackwayError(
                f"{file} fails its checksum: it was edited or damaged. Restore the original."
            )
    return True


def read_saved_spec(checkpoint: AnyPath) -> dict[str, Any]:
    """What rebuilds the policy, as JSON data."""
    saved = _read_policy_file(checkpoint)
    if fingerprint(saved.get("spec")) != saved.get("spec_fingerprint"):
        raise _edited(checkpoint / POLICY_FILE)
    return saved["spec"]


def read_statistics(checkpoint: AnyPath) -> dict[str, Any]:
    """A checkpoint's statistics, provided that they are the ones it was trained with."""
    path = checkpoint / STATISTICS_FILE
    statistics = read_json(path, STATISTICS_VERSION).get("datasets", {})
    if fingerprint(statistics) != _read_policy_file(checkpoint).get("statistics_fingerprint"):
        raise TrackwayError(
            f"{path} does not hold the statistics that this checkpoint was trained with: it was "
            "edited, damaged or taken from another run. Restore the original."
        )
    return statistics


def write_statistics(folder: Path, statistics: Any) -> None:
    write_json(folder / STATISTICS_FILE, {"datasets": statistics}, STATISTICS_VERSION)


def read_processor(path: AnyPath) -> dict[str, Any]:
    """The `spec` and the `statistics` of a processor's file, as JSON data."""
    content = read_json(path, PROCESSOR_VERSION)
    if content.pop("fingerprint", None) != fingerprint(content):
        raise TrackwayError(
            f"{path} is not as `data.save_processor` wrote it: it was edited or damaged. "
            "Restore the original."
        )
    return content


def read_config(checkpoint: AnyPath) -> dict[str, Any]:
    """The settings that a checkpoint was trained with."""
    verify_checksums(checkpoint, [CONFIG_FILE])
    return read_json(checkpoint / CONFIG_FILE)


def list_checkpoints(run: P) -> list[P]:
    """Finished ones, oldest first.

    On a disk, one that is being written has another name. In a bucket, it lacks its policy file.
    """
    if buckets.is_remote(run):
        return retried(lambda: list(filter(is_uploaded, remote_checkpoints(run)))[::-1], run)
    folder: Any = run / CHECKPOINTS_FOLDER
    children = list(folder.iterdir()) if folder.is_dir() else []
    checkpoints = [path for path in children if path.name.isdecimal() and path.is_dir()]
    return sorted(checkpoints, key=lambda path: int(path.name))


def remote_checkpoints(run: Any) -> list[Any]:
    """The checkpoint folders of a run in a bucket, newest first, whether or not they are whole."""
    names = filter(str.isdecimal, buckets.list_folder(run / CHECKPOINTS_FOLDER).folders)
    return [run / CHECKPOINTS_FOLDER / name for name in sorted(names, key=int, reverse=True)]


def is_uploaded(checkpoint: AnyPath) -> bool:
    """Whether a checkpoint in a bucket is whole."""
    return POLICY_FILE in buckets.list_folder(checkpoint).files


def find_checkpoint(path: str | os.PathLike[str] | AnyPath) -> AnyPath:
    """The checkpoint at `path`, or the latest of the run there."""
    folder = buckets.as_path(path)
    if not (names := _names_in(folder)) and not (isinstance(folder, Path) and folder.exists()):
        raise TrackwayError(f"{folder} does not exist. Give a run or a checkpoint folder.")
    # First, because a user may keep a `params` or a `policy.json` of their own in a run.
    if checkpoints := list_checkpoints(folder):
        return checkpoints[-1]
    if names & {POLICY_FILE, PARAMS_FOLDER}:
        return folder
    raise TrackwayError(
        f"{folder} holds no checkpoint. Give a run that has saved one, or a checkpoint folder."
    )


@contextlib.contextmanager
def open_checkpoint(path: str | os.PathLike[str] | AnyPath) -> Iterator[Path]:
    """A checkpoint on the local disk. One in a bucket is fetched, without its training state."""
    folder = find_checkpoint(path)
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        buckets.download(folder, Path(scratch) / folder.name, skip=STATE_FOLDER)
        yield Path(scratch) / folder.name


@contextlib.contextmanager
def naming_earlier(path: str | os.PathLike[str] | AnyPath) -> Iterator[None]:
    """A robot is never given an older policy unasked, but a failure to load says that there is one."""
    try:
        yield
    except MachineFailure:
        raise
    except TrackwayError as error:
        earlier = list_checkpoints(buckets.as_path(path))[-2:-1]
        if isinstance(error, NewerFormat) or not earlier:
            raise
        raise TrackwayError(f"{error} The checkpoint before it is {earlier[0]}.") from None


def _names_in(folder: AnyPath) -> set[str]:
    if isinstance(folder, Path):
        return set(os.listdir(folder)) if folder.is_dir() else set()
    files, folders = retried(lambda: buckets.list_folder(folder), folder)
    return {*files, *folders}


def _read_policy_file(checkpoint: AnyPath) -> dict[str, Any]:
    return read_json(checkpoint / POLICY_FILE, POLICY_VERSION)


def _edited(path: AnyPath) -> TrackwayError:
    return TrackwayError(f"{path} was edited or damaged. Restore the original.")
