"""Files mapped into memory that hold no descriptor, read nothing ahead, and may shrink.

Python's `mmap` keeps a descriptor for each file, and touching a page that a file has lost kills the
process. Here that turns the whole mapping into zeros, which its reader notices afterwards by the
file's last bytes.
"""

import collections
import ctypes
import functools
import mmap
import os
import signal
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from trackway.data.storage.intrinsics import pointer, symbol_address

MOST_MAPPINGS = 40_000  # Linux allows a process 65,530, of every kind.

_HINT_BYTES = 128 << 10  # Linux heeds only this much of one hint.
_PAGE, _WILLNEED, _SIGBUS = mmap.PAGESIZE, mmap.MADV_WILLNEED, int(signal.SIGBUS)
_MAP_FIXED, _SA_SIGINFO = 0x10, 4
_ZEROS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
_READ = mmap.PROT_READ

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_word, _int = types.intp, types.intc
_mmap = types.ExternalFunction("mmap", _word(_word, _word, _int, _int, _int, _word))
_madvise = types.ExternalFunction("madvise", _int(_word, _word, _int))
_sigaction = types.ExternalFunction("sigaction", _int(_int, _word, _word))
_raise = types.ExternalFunction("raise", _int(_int))


class _Action(ctypes.Structure):
    """Linux's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_char * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


# What the signal handler sees: each mapping's address and size, and the handler before ours.
_SLOTS = 1 << 16
_ranges, _earlier_action = np.zeros((_SLOTS, 2), np.intp), _Action()
binding.add_symbol("trackway_ranges", _ranges.ctypes.data)
binding.add_symbol("trackway_earlier_action", ctypes.addressof(_earlier_action))
_free_slots = collections.deque(range(_SLOTS))
_arming = threading.Lock()

# A child that was forked while another thread loaded a kernel would wait for numba's lock for ever.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1"}
        slot = _free_slots.popleft()
        _ranges[slot] = address, size
        weakref.finalize(self, _unmap, slot).atexit = False  # Daemon threads may still read.


def map_file(path: Path) -> np.ndarray:
    """Its bytes, for as long as the array or a view of it lives."""
    _arm()
    with path.open("rb", buffering=0) as file:
        if not (size := file.seek(0, os.SEEK_END)):
            return np.empty(0, np.uint8)
        address = _libc.mmap(None, size, _READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    _libc.madvise(address, size, mmap.MADV_RANDOM)
    return np.asarray(_Mapping(address, size))


def can_map(count: int) -> bool:
    return _SLOTS - len(_free_slots) + count <= MOST_MAPPINGS


@numba.njit(cache=True, nogil=True)
def read_ahead(addresses: np.ndarray, sizes: np.ndarray) -> None:
    """Have the disk start on all of these ranges at once, and on nothing around them."""
    for row in range(len(addresses)):
        stop = addresses[row] + sizes[row]
        for start in range(addresses[row] - addresses[row] % _PAGE, stop, _HINT_BYTES):
            _madvise(start, min(stop - start, _HINT_BYTES), _WILLNEED)


def _unmap(slot: int) -> None:
    address, size = _ranges[slot].tolist()
    _ranges[slot] = 0
    _libc.munmap(address, size)
    _free_slots.appendleft(slot)


@functools.cache
def arm_once(process: int) -> None:
    """PyTorch's workers set a handler of their own after the fork, and map nothing afterwards."""
    if len(_free_slots) < _SLOTS:
        _arm()


def _arm() -> None:
    """Put our handler first, also where another library has set its own since."""
    if sys.platform != "linux":
        return
    with _arming:
        ours, current = _Action(_handler().address, b"", _SA_SIGINFO), _Action()
        _libc.sigaction(_SIGBUS, None, ctypes.byref(current))
        if current.handler != ours.handler:
            _libc.sigaction(_SIGBUS, ctypes.byref(ours), ctypes.byref(_earlier_action))


@functools.cache
def _handler() -> Any:
    return numba.cfunc(types.void(_int, _word, _word), cache=True)(_on_bus_error)


def _on_bus_error(number: int, info: int, context: int) -> None:
    address = numba.carray(pointer(info), 3, np.intp)[2]  # `si_addr`
    ranges = numba.carray(pointer(symbol_address("trackway_ranges")), (_SLOTS, 2), np.intp)
    for slot in range(_SLOTS):
        start, size = ranges[slot, 0], ranges[slot, 1]
        if start <= address < start + size and _mmap(start, size, _READ, _ZEROS, -1, 0) == start:
            return
    # Someone else's fault. Their handler may pass it back to us, so the default comes after it.
    earlier = symbol_address("trackway_earlier_action")
    _sigaction(number, earlier, 0)
    numba.carray(pointer(earlier), 1, np.intp)[0] = 0
    _raise(number)
