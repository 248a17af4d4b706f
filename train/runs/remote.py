"""Writes and removes a run's files in a bucket. Each call is one attempt, which its caller repeats."""

import contextlib
from pathlib import Path
from typing import Any

from trackway import buckets
from trackway.checkpoints import POLICY_FILE
from trackway.files import AnyPath, make_folder, rename_file


def put(file: Path, target: Any) -> None:
    """Unlike a file opened for writing, this leaves no half of an object when it fails."""
    make_folder(target.parent)
    target.fs.put_file(str(file), target.path)


def remove_checkpoint(checkpoint: Any) -> None:
    for name in _marker_first(checkpoint):
        checkpoint.fs.rm_file((checkpoint / name).path)
    _remove_empty(checkpoint)


def move_checkpoint(checkpoint: AnyPath, to: AnyPath) -> None:
    for name in _marker_first(checkpoint):
        make_folder((to / name).parent)
        rename_file(checkpoint / name, to / name)
    _remove_empty(checkpoint)


def _marker_first(checkpoint: AnyPath) -> list[str]:
    """Its files, in the order that leaves no part of it looking whole."""
    return sorted(buckets.sizes_under(checkpoint), key=lambda name: name != POLICY_FILE)


def _remove_empty(folder: AnyPath) -> None:
    with contextlib.suppress(Exception):  # Empty folders do no harm.
        buckets.remove(folder, POLICY_FILE)
