"""Takes OUT for one run, unless it holds something else or a job still writes to it."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from pipelines.conversion.output import Snapshot, is_present, remove_if_empty
from pipelines.conversion.work import JOB_FILE, WORK_FOLDER, Receipts
from trackway.errors import TrackwayError
from trackway.files import PARTIAL_SUFFIX, AnyPath, exclusive, make_folder
from trackway.transfers import StoreFailure


def look_at(work: Receipts) -> Snapshot:
    """What OUT holds, which must be nothing, or a job of this kind."""
    seen = work.look()
    if seen.is_file:
        raise TrackwayError(f"{work.out} is a file. Give a folder to {work.command} into.")
    others = [name for name in seen.names_in() if not name.endswith(PARTIAL_SUFFIX)]
    is_in_use = others or seen.folders - {WORK_FOLDER} or work.finished(seen)
    if is_in_use and not work.has_plan(seen):
        raise TrackwayError(
            f"{work.out} holds files, but no {WORK_FOLDER}/{work.plan_name} to resume from. "
            f"{work.command.capitalize()} into a new folder."
        )
    return seen


@contextlib.contextmanager
def claim(work: Receipts, await_job: Callable[[AnyPath], None]) -> Iterator[Snapshot]:
    """Yield what OUT holds. If nothing gets finished, leave nothing behind."""
    out, record, seen = work.out, work.folder / JOB_FILE, look_at(work)
    is_new = isinstance(out, Path) and not out.exists()
    make_folder(out)
    with exclusive(out) if isinstance(out, Path) else contextlib.nullcontext():
        if JOB_FILE in seen.names_in(WORK_FOLDER):
            await_job(record)
            seen = work.look()
        elif isinstance(out, Path):  # Another process may have held the lock until now.
            seen = work.look()
        work.tidy(seen)
        try:
            yield seen
        except StoreFailure:
            raise  # Clearing up would only wait for the store again. The next run does it.
        except (TrackwayError, OSError):
            with contextlib.suppress(OSError):  # It must not hide the cause.
                if not is_present(record):  # Otherwise workers may still be writing.
                    _clear_up(work, is_new)
            raise


def _clear_up(work: Receipts, is_new: bool) -> None:
    work.tidy(seen := work.look())
    if not work.is_worth_keeping(seen):
        work.discard()
        if is_new or not isinstance(work.out, Path):
            remove_if_empty(work.out)
