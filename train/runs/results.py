"""Files that a command makes on the disk, and then delivers to a bucket."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trackway.files import AnyPath
from trackway.text import one_line
from trackway.transfers import StoreFailure
from train.runs import remote
from train.runs.backlog import Backlog


@contextlib.contextmanager
def writing_to(folder: AnyPath) -> Iterator[Path]:
    """A local folder, whose files end up in `folder`. Those that a bucket does not take are kept."""
    if isinstance(folder, Path):
        yield folder
        return
    scratch = Path(tempfile.mkdtemp(prefix="trackway-results-"))
    try:
        yield scratch
    except BaseException:
        shutil.rmtree(scratch)
        raise
    backlog, files = Backlog(folder, f"The results are in {scratch}."), list(scratch.iterdir())
    for file in files:
        backlog.add(file.name, functools.partial(remote.put, file, folder / file.name))
    backlog.finish(sum(file.stat().st_size for file in files))
    if errors := backlog.unfinished():
        raise StoreFailure(
            f"{folder} lacks {', '.join(sorted(errors))} ({one_line(errors[min(errors)])}). "
            f"The results are kept in {scratch}. Copy them once the bucket works."
        )
    shutil.rmtree(scratch)
