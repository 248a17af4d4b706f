"""The error that users can act on, and how commands show it."""

import logging
import os
import sys
from collections.abc import Callable


class TrackwayError(ValueError):
    """The error for bad input. Its message names the cause and the remedy.

    It is a `ValueError`. Where the disk, the network or a store has failed, it is an `OSError` as
    well, and says nothing about the data. The commands print it as one line, with no traceback.

    Examples:
        >>> import trackway
        >>> try:
        ...     trackway.load({"datasets": {"demos": {"path": "data/demos"}}, "n_actions": 16})
        ... except trackway.TrackwayError as error:
        ...     print(error)
        Unknown config key 'n_actions'. Did you mean 'n_action'?
    """


class MachineFailure(TrackwayError, OSError):
    """The disk, the memory, the network or a store has failed. It says nothing about the data."""


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # It writes above any progress bar.

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + self.format(record), sys.stderr)


def run_command(command: Callable[[], None]) -> None:
    """Run a command line entry point, showing bad input as one line rather than a traceback."""
    log = logging.getLogger("trackway")
    handlers, level, propagate = log.handlers[:], log.level, log.propagate
    if not log.handlers:
        log.addHandler(_Handler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        command()
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (TrackwayError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt:
        print("Interrupted. Repeat the command to resume.", file=sys.stderr)
        sys.exit(130)
    finally:  # A program may call a command, and go on.
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(level)
