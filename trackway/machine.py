"""What this process may use of the machine."""

import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

T = TypeVar("T")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class DaemonThread:
    """As `ThreadPoolExecutor(1)`, but neither `shutdown` nor an exit waits for the call in hand."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._cancels = False
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, functools.partial(function, *arguments)))
        return future

    def shutdown(self, cancel_futures: bool = False) -> None:
        self._cancels = cancel_futures
        self._calls.put(None)

    def _work(self) -> None:
        for future, call in iter(self._calls.get, None):
            if self._cancels:
                future.cancel()
                continue
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)


class _LastingPool(ThreadPool):
    def __del__(self) -> None:
        """The base class would print an error at the exit, because it is still running."""


def daemon_pool(purpose: str, threads: int) -> ThreadPool:
    """Threads that do not hold up an exit, however long a request is retried. A fork gets its own."""
    return _daemon_pool(purpose, threads, os.getpid())


@functools.cache
def _daemon_pool(purpose: str, threads: int, process: int) -> ThreadPool:
    return _LastingPool(threads)


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
