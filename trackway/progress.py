"""The progress bar that every command shows."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm


def progress_bar(
    label: str,
    total: int,
    done: int = 0,
    unit: str = "step",
    hidden: bool = False,
    delay: float = 0,
) -> Any:
    """Redraws often on a terminal, and seldom where it goes to a log file. It waits `delay` seconds."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        disable=hidden,
        delay=delay,
        mininterval=interval,
        maxinterval=60,
        dynamic_ncols=True,
    )


@contextlib.contextmanager
def watched_progress(
    label: str, total: int, done: Callable[[], int], unit: str, interval: float
) -> Iterator[None]:
    """A bar for work that happens elsewhere. It asks `done` every `interval` seconds."""
    over = threading.Event()
    with progress_bar(label, total, done(), unit) as bar:

        def look() -> None:
            with contextlib.suppress(OSError):  # A failed listing is no reason to stop the work.
                bar.update(done() - bar.n)

        def watch() -> None:
            while not over.wait(interval):
                look()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()
            look()
