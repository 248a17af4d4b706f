"""What this process may use of the machine."""

import functools
import os
from multiprocessing.pool import ThreadPool


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def daemon_pool(purpose: str, threads: int) -> ThreadPool:
    """Threads that do not hold up an exit, however long a request is retried. A fork gets its own."""
    return _daemon_pool(purpose, threads, os.getpid())


@functools.cache
def _daemon_pool(purpose: str, threads: int, process: int) -> ThreadPool:
    return ThreadPool(threads)


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
