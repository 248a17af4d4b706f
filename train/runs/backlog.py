"""Work for a bucket, which goes on in the background and is repeated until it succeeds."""

import dataclasses
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Collection

import tenacity

from trackway.files import AnyPath
from trackway.text import one_line
from train.distributed.signals import StopSignals

log = logging.getLogger("trackway.train")

SECONDS_AT_END = 120.0
_WAITS = tenacity.wait_random_exponential(0.5, 15, min=0.1)
_SECONDS_BETWEEN_WARNINGS = 600
_SLOWEST_BYTES_PER_SECOND = 1e6


@dataclasses.dataclass
class _Task:
    work: Callable[[], None]
    is_optional: bool
    is_due: bool = True  # It was asked for after its latest attempt began.
    error: Exception | None = None  # of its latest attempt


class Backlog:
    """Each task has a thread, so that one that fails or hangs holds up neither the run nor another."""

    def __init__(self, place: AnyPath, note: str) -> None:
        """`note` ends each warning."""
        self._place, self._note = place, note
        self._tasks: dict[str, _Task] = {}
        self._changed = threading.Condition()
        self._is_closed = self._owes_all_clear = False
        self._failures, self._warned_at = 0, -math.inf

    def add(self, name: str, work: Callable[[], None], is_optional: bool = False) -> None:
        """A task that is in hand runs once more. Nothing waits for an optional one that is forbidden."""
        with self._changed:
            if task := self._tasks.get(name):
                task.work, task.is_due = work, True
                self._changed.notify_all()
            else:
                task = _Task(work, is_optional)
                threading.Thread(target=self._run, args=(name, task), daemon=True).start()
                self._tasks[name] = task

    def unfinished(self) -> dict[str, Exception]:
        """Why each is."""
        with self._changed:
            return {name: task.error or _no_answer() for name, task in self._tasks.items()}

    def wait_for_attempts(self, names: Collection[str], seconds: float) -> None:
        """Until each has succeeded or failed. One that takes longer is not waited for again."""

        def untried() -> list[str]:
            return [name for name in names if name in self._tasks and not self._tasks[name].error]

        with self._changed:
            self._changed.wait_for(lambda: not untried(), seconds)
            for name in untried():
                self._note_failure(name, self._tasks[name], _no_answer())

    def wait_for_any(self, names: Collection[str], seconds: float) -> Exception | None:
        """Until one has succeeded, or all are refused outright. Returns why none did."""
        refusals = PermissionError, FileNotFoundError

        def errors() -> list[Exception]:
            unfinished = self.unfinished()
            return [unfinished[name] for name in names] if unfinished.keys() >= {*names} else []

        with self._changed:
            self._changed.wait_for(lambda: all(isinstance(e, refusals) for e in errors()), seconds)
            return next(iter(errors()), None)

    def finish(self, size: int) -> None:
        """Wait for a bounded time, and close. Uploads of `size` bytes get longer while none fails."""

        def is_done() -> bool:
            tasks = self._tasks.values()
            return all(t.is_optional and isinstance(t.error, PermissionError) for t in tasks)

        with StopSignals() as stop, self._changed:
            # The end is already near, so a SIGTERM changes nothing and one Ctrl-C is enough.
            stop.received = signal.SIGTERM
            try:
                self.wait_for_attempts(list(self._tasks), min(SECONDS_AT_END, 10))
                if is_done():
                    return
                log.warning(
                    "Waiting about %d s for %s. Ctrl-C gives up. %s",
                    *(SECONDS_AT_END, self._place, self._note),
                )
                self._changed.wait_for(is_done, SECONDS_AT_END)
                failures, seconds = self._failures, size / _SLOWEST_BYTES_PER_SECOND
                self._changed.wait_for(lambda: is_done() or self._failures > failures, seconds)
            finally:
                self.close()

    def close(self) -> None:
        """No further attempt begins."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _run(self, name: str, task: _Task) -> None:
        def pause(seconds: float) -> None:
            with self._changed:
                self._changed.wait_for(lambda: task.is_due or self._is_closed, seconds)

        retrying = tenacity.Retrying(retry=tenacity.retry_if_result(bool), wait=_WAITS, sleep=pause)
        retrying(self._attempt, name, task)

    def _attempt(self, name: str, task: _Task) -> bool:
        """Whether another is needed."""
        while True:
            with self._changed:
                if self._is_closed:
                    return False
                task.is_due = False
            try:
                task.work()
            except Exception as error:  # The clients' errors have no common base.
                with self._changed:
                    self._note_failure(name, task, error)
                return True
            with self._changed:
                task.error = None
                if not task.is_due:
                    self._note_success(name, task)
                    return False

    def _note_failure(self, name: str, task: _Task, error: Exception) -> None:
        task.error, now = error, time.monotonic()
        self._failures += 1
        if now - self._warned_at >= _SECONDS_BETWEEN_WARNINGS and not self._is_closed:
            self._warned_at, self._owes_all_clear = now, True
            log.warning(
                "%s is behind with %s (%s). It will be tried again. %s",
                *(self._place, name, one_line(error), self._note),
            )
        self._changed.notify_all()

    def _note_success(self, name: str, task: _Task) -> None:
        if self._tasks.get(name) is task:
            del self._tasks[name]
        if self._owes_all_clear and not self._tasks:
            self._owes_all_clear = False
            log.info("%s has caught up.", self._place)
        self._changed.notify_all()


def _no_answer() -> Exception:
    return TimeoutError("the store is slow, or does not answer")
