"""The progress bar that every command shows."""

import sys
from typing import Any

from trackway.errors import require


def progress_bar(
    label: str, total: int, done: int = 0, unit: str = "step", hidden: bool = False
) -> Any:
    """Redraws often on a terminal, and seldom where it goes to a log file."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return require("tqdm", "train").tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        disable=hidden,
        mininterval=interval,
        maxinterval=60,
        dynamic_ncols=True,
    )
