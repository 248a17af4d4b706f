"""Supervises Beam's local worker processes. Left alone, Beam waits for ever on one that has died."""

import contextlib
import logging
import os
import queue
import shlex
import sys
import threading
from collections.abc import Callable
from typing import Any

import psutil

from trackway.errors import TrackwayError

_WORKER_MODULE = "apache_beam.runners.worker.sdk_worker_main"
_WORKER_THREAD = "run_worker"  # Beam's thread that waits for one process, and raises if it fails


def worker_command() -> str:
    """Beam's own command for a worker, but quoted for the shell, and with a root handler in place.

    Without its GCP packages, importing Beam logs a warning. That would give the root logger a
    handler, which then prints every line that the worker logs.
    """
    code = (
        "import logging, runpy; logging.root.addHandler(logging.NullHandler()); "
        f"runpy.run_module('{_WORKER_MODULE}', run_name='__main__', alter_sys=True)"
    )
    return shlex.join([sys.executable, "-c", code])


def run_with_worker_processes(run: Callable[[], Any]) -> None:
    outcomes: queue.Queue[BaseException | None] = queue.Queue()
    usual_hook = threading.excepthook

    def on_thread_error(failure: Any) -> None:
        if failure.thread is runner:
            outcomes.put(failure.exc_value)
        elif failure.thread.name == _WORKER_THREAD:
            outcomes.put(
                TrackwayError(
                    f"A worker process died ({failure.exc_value}), perhaps for lack of memory. "
                    "Repeat the command to resume, with fewer --workers if it happens again."
                )
            )
        elif "grpc" not in failure.thread.name:
            usual_hook(failure)

    def run_and_report() -> None:
        run().wait_until_finish()
        outcomes.put(None)

    # Beam's threads inherit `daemon`, so they cannot keep the command alive after a failure.
    runner = threading.Thread(target=run_and_report, daemon=True)
    worker_log = logging.getLogger("apache_beam.runners.portability.local_job_service")
    worker_log.addFilter(_is_worth_showing)
    earlier = psutil.Process().children(recursive=True)
    threading.excepthook = on_thread_error
    # Workers start with `python -c`, so a `pipelines.py` in the working folder would shadow ours.
    had_safe_path = "PYTHONSAFEPATH" in os.environ
    os.environ.setdefault("PYTHONSAFEPATH", "1")
    try:
        runner.start()
        if (error := outcomes.get()) is not None:
            raise error
    except BaseException:
        _end_workers(earlier)  # The hook stays, because Beam's threads fail one by one after this.
        raise
    finally:
        if not had_safe_path:
            del os.environ["PYTHONSAFEPATH"]
    threading.excepthook = usual_hook


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return "No semi_persistent_directory" not in record.getMessage()


def _end_workers(others: list[psutil.Process]) -> None:
    logging.getLogger("apache_beam").setLevel(logging.CRITICAL)  # It reports every broken channel.
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child not in others and _WORKER_MODULE in " ".join(child.cmdline()):
                child.kill()
