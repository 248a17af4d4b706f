"""The progress bar that every command shows."""

import sys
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
