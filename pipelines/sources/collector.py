"""Keeps garbage collection off fsspec's I/O thread while a reader runs.

h5py holds a global lock while it waits for a remote read. If the I/O thread then collects an h5py
object, it waits for that lock, and neither thread goes on. So the readers' threads do the collecting.
"""

import asyncio
import contextlib
import gc
import threading
from collections.abc import Iterator
from typing import Any

from fsspec.asyn import sync

_YOUNG_COLLECTIONS_TO_A_FULL_ONE = 500


class _Pause:
    lock = threading.Lock()
    readers = 0
    was_enabled = False


@contextlib.contextmanager
def collecting_by_hand(fs: Any) -> Iterator[None]:
    """Turn automatic collection off, if `fs` does its I/O on another thread."""
    if not getattr(fs, "async_impl", False):
        yield
        return
    with _Pause.lock:
        if not _Pause.readers:
            _Pause.was_enabled = gc.isenabled()
            gc.disable()
        _Pause.readers += 1
    try:
        sync(fs.loop, asyncio.sleep, 0)  # It outwaits a collection that had begun there.
        yield
    finally:
        with _Pause.lock:
            _Pause.readers -= 1
            if not _Pause.readers and _Pause.was_enabled:
                gc.enable()


def collect() -> None:
    """Call it with each request, whose garbage would otherwise pile up."""
    if _Pause.readers and _Pause.was_enabled:
        gc.collect(2 if gc.get_count()[2] > _YOUNG_COLLECTIONS_TO_A_FULL_ONE else 1)
