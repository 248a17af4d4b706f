"""The error that users can act on, and how commands show it."""

import importlib
import logging
import sys
from collections.abc import Callable
from types import ModuleType


class TrackwayError(ValueError):
    """Bad input. The message names the cause and the remedy."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise TrackwayError(
            f'{error.name} is not installed. In the Trackway checkout, run: pip install ".[{extra}]"'
        ) from error


def run_command(command: Callable[[], None]) -> None:
    """Run a command line entry point, showing bad input as one line rather than a traceback."""
    log = logging.getLogger("trackway")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        command()
    except (TrackwayError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt:
        print("Interrupted. Repeat the command to resume.", file=sys.stderr)
        sys.exit(130)
