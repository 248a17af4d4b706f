"""Lets go of tf.data's calls into Python. Closing an iterator waits for each of them to return."""

import atexit
import contextlib
import time
import weakref
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from typing import Any

from trackway.threads import DaemonPool

_GRACE_SECONDS = 0.5


class Abandonable:
    """A function that may wait for the network. Its callers stop waiting when told, or at the exit."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._abandoned: Future[None] = Future()
        _living.add(self)

    def __call__(self, *arguments: Any) -> Any:
        if not self._abandoned.done():
            thread = DaemonPool(1)
            outcome = thread.submit(self._function, *arguments)
            thread.shutdown()
            if outcome in wait([outcome, self._abandoned], return_when=FIRST_COMPLETED).done:
                return outcome.result()
        raise StopIteration  # TensorFlow prints a traceback for any other.

    def abandon(self) -> None:
        with contextlib.suppress(InvalidStateError):
            self._abandoned.set_result(None)


_living: weakref.WeakSet[Abandonable] = weakref.WeakSet()


@atexit.register
def _abandon_all() -> None:
    if functions := list(_living):
        for function in functions:
            function.abandon()
        # TensorFlow's threads need the interpreter to finish their calls, and tell nobody when they have.
        time.sleep(_GRACE_SECONDS)
