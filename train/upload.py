"""Uploads what a run had to leave on the disk: `python -m train.upload FOLDER RUN`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from trackway import buckets, checkpoints, flags, transfers
from trackway.errors import TrackwayError, run_command
from trackway.files import AnyPath, exclusive, parse_json, read_json


def main(arguments: Sequence[str]) -> None:
    """Run the command with these words of its command line."""
    parser = flags.Parser(
        prog="python -m train.upload",
        description="Upload the logs and checkpoints that a run could not get into its bucket.",
    )
    parser.add_argument("folder", metavar="FOLDER", help="the local folder that the run named")
    parser.add_argument("run", metavar="RUN", help="the run's address, such as s3://lab/runs/arm")
    parsed = parser.parse_args(arguments)
    folder, run = Path(parsed.folder).expanduser(), buckets.as_path(parsed.run)
    if isinstance(run, Path):
        raise TrackwayError(f"{run} is in no bucket. Give an address such as s3://lab/runs/arm.")
    if not (folder / checkpoints.CONFIG_FILE).is_file():
        raise TrackwayError(f"{folder} holds no run. Give the folder that the run named.")
    with exclusive(folder):
        _upload(folder, run)
    print(f"{run} is up to date. {folder} can be deleted.")


def _upload(folder: Path, run: AnyPath) -> None:
    from train.runs.mirror import Mirror  # JAX is slow to import, and --help does not need it.

    local = checkpoints.list_checkpoints(folder)
    whole = checkpoints.list_checkpoints(run)
    mirror = Mirror(run, folder, resume=False)
    if whole:
        progress = whole[-1] / checkpoints.PROGRESS_FILE
        theirs = parse_json(transfers.get(progress), progress)
        ours = read_json(local[-1] / checkpoints.PROGRESS_FILE) if local else {}
        if theirs["id"] != ours.get("id") or theirs["step"] > ours["step"]:
            raise TrackwayError(
                f"{run} holds another run, or has gone on without {folder}. Give another address."
            )
    elif mirror.holds_other_files:
        raise TrackwayError(f"{run} holds files, but no run. Give another address.")
    keep = read_json(folder / checkpoints.CONFIG_FILE).get("keep_checkpoints")
    missing = [c for c in reversed(local) if c.name not in {other.name for other in whole}]
    for checkpoint in missing:
        checkpoints.verify_checksums(checkpoint)
    mirror.begin()
    for checkpoint in missing:
        mirror.copy_checkpoint(checkpoint, keep)
    mirror.finish()
    if not mirror.has_everything:
        raise TrackwayError(f"{run} still lacks some logs. Repeat the command.")


if __name__ == "__main__":
    run_command(lambda: main(sys.argv[1:]))
