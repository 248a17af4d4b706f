"""How a run was started: its command, its devices, and the revision of the code."""

import datetime
import subprocess
import sys
from pathlib import Path

import trackway
from trackway.files import read_log, write_json
from train.distributed.devices import list_devices

STARTS_FILE = "starts.json"


def record_start(folder: Path, step: int) -> None:
    path = folder / STARTS_FILE
    start = {
        "step": step,
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": sys.orig_argv,
        "git_revision": _revision(Path.cwd()),
        "trackway_git_revision": _revision(Path(trackway.__file__).parent),
        "trackway_version": trackway.__version__,
        "devices": list_devices(),
    }
    write_json(path, {"starts": [*read_log(path).get("starts", ()), start]})


def _revision(folder: Path) -> str | None:
    """None outside a repository. It ends in `-dirty` if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() or None
