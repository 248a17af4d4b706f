"""Threads that wait for the network. The standard executor's would hold up an exit while they do."""

import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonPool(Executor):
    """As `ThreadPoolExecutor`, but neither `shutdown` nor an exit waits for the calls in hand."""

    def __init__(self, threads: int) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._idle, self._unstarted = threading.Semaphore(0), threading.Semaphore(threads)
        self._cancels = False

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, functools.partial(function, *arguments, **keywords)))
        if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._work, daemon=True).start()
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        self._cancels = cancel_futures
        self._calls.put(None)

    def _work(self) -> None:
        while self._run_next():
            self._idle.release()
        self._calls.put(None)  # For the next thread.

    def _run_next(self) -> bool:
        """In a frame of its own, so that an idle thread keeps no result alive."""
        if (entry := self._calls.get()) is None:
            return False
        future, call = entry
        if self._cancels:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
        return True


def shared_pool(purpose: str, threads: int) -> DaemonPool:
    """One for the whole process. A fork gets its own."""
    return _shared_pool(purpose, threads, os.getpid())


@functools.cache
def _shared_pool(purpose: str, threads: int, process: int) -> DaemonPool:
    return DaemonPool(threads)
