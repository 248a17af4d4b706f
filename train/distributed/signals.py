"""Lets SIGTERM and Ctrl-C wait until the run has been saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class _Abandoned(BaseException):
    pass


class StopSignals:
    """While entered, a signal only sets `received`. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._can_abandon = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            self._previous = {
                n: signal.signal(n, self._handle) for n in (signal.SIGTERM, signal.SIGINT)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def abandonable(self) -> Iterator[None]:
        """For long work that changes no state, which a signal ends early."""
        with contextlib.suppress(_Abandoned):
            self._can_abandon = True
            try:
                yield
            finally:
                self._can_abandon = False

    def _handle(self, number: int, _: Any) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        if self._can_abandon:
            raise _Abandoned
