"""What the benchmarks share: measuring in a process of its own, and printing the results."""

import gc
import multiprocessing
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trackway.machine import usable_cores

TRACKWAY_COMMAND = (sys.executable, "-m", "pipelines.cli")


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
                peak = max(peak, sum(map(private_bytes, family)))
        return Measured(future.result(), peak)


def private_bytes(process: Any) -> int:
    """A `psutil.Process`'s resident memory, without the page cache."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def drop_from_page_cache(folder: Path) -> None:
    gc.collect()  # The kernel keeps pages that are still mapped.
    os.sync()
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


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


def median_and_range(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def mean_and_each(shares: Sequence[float]) -> tuple[str, str]:
    return f"{statistics.fmean(shares):.0%}", ", ".join(f"{share:.0%}" for share in shares)


def megabytes(measured: Measured) -> str:
    return f"{measured.peak_bytes / 1e6:,.0f} MB"
