"""Runs each measurement in a process of its own, and watches that process's memory."""

import multiprocessing
import os
import platform
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from typing import Any, NamedTuple

from trackway.machine import usable_cores


class Measured(NamedTuple):
    value: Any
    peak_bytes: int  # of the process and its children, without the page cache


def isolated(function: Callable[..., Any], *arguments: Any) -> Measured:
    import psutil  # Here, so that a host without the `convert` extra can still print tables.

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        future, peak, family, polls = pool.submit(function, *arguments), 0, [process], 0
        while not wait([future], timeout=0.1).done:
            polls += 1
            if polls % 10 == 0:  # Listing processes is slow, and takes from the cores.
                family = [process, *process.children(recursive=True)]
            with suppress(psutil.NoSuchProcess):
                usage = [member.memory_info() for member in family]
                peak = max(peak, sum(memory.rss - getattr(memory, "shared", 0) for memory in usage))
        return Measured(future.result(), peak)


def rate(batches: Iterator[Any], batch_size: int, seconds: float, warm_up: float) -> float:
    """Samples per second, once buffers have filled and tuning has settled."""
    next(batches)
    for duration in (warm_up, seconds):
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < duration or count < 2:
            next(batches)
            count += 1
    return count * batch_size / elapsed


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def print_machine() -> None:
    print(f"{usable_cores()} cores, {platform.machine()}, Python {platform.python_version()}")


def megabytes(measured: Measured) -> str:
    return f"{measured.peak_bytes / 1e6:,.0f} MB"
