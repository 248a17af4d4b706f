"""Tells a failure of the machine or the network from a fault in the data."""

import errno
import inspect
import re
import signal
import sqlite3
import subprocess
import traceback
from collections.abc import Iterator

from trackway.errors import MachineFailure
from trackway.text import one_line

# What damaged data can cause: a name that leads nowhere, or a seek to a place that cannot be.
_DATA_ERRNOS = {
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG),
    *(errno.EINVAL, errno.EOVERFLOW, errno.ESPIPE),
}
_LACKS = {errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE}
_SELF_EXPLAINING = (MachineFailure, ConnectionError, TimeoutError, MemoryError, PermissionError)
# For a reader that goes to a store by itself.
_CLIENTS = (
    *("aiobotocore.", "aiohttp.", "azure.", "botocore.", "fsspec.", "gcsfs.", "google.api_core."),
    *("google.auth.", "http.client.", "httpx.", "obstore.", "requests.", "s3fs.", "socket."),
    *("ssl.", "urllib.", "urllib3."),
)
_SQLITE_CODES = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_NOMEM", "SQLITE_BUSY")
# How HDF5, Arrow and others quote a failed system call in errors of any kind.
_QUOTED_ERRNO = re.compile(r"\b(?:errno = |\[errno |os error )(\d+)", re.IGNORECASE)
_HDF5_CALL = re.compile(r"errno = \d+, error message")
_UNPICKLING = re.compile(r"pickle|(np|numpy|torch|joblib)\.load")
_QUOTED_LACK = re.compile(
    "No space left on device|Disk quota exceeded|Cannot allocate memory|Insufficient memory"
    "|Too many open files|can't start new thread|std::bad_alloc"
)


def raise_if_the_machines(error: Exception, path: object) -> None:
    """Call it with what went wrong while `path` was read. It returns if the data may be to blame."""
    cause = machine_cause(error)
    if isinstance(cause, _SELF_EXPLAINING) and not isinstance(cause, MemoryError):
        raise cause
    if cause:
        raise MachineFailure(
            f"Reading {path} failed, which says nothing about its contents "
            f"({one_line(cause)}). Mend that, and repeat the command."
        ) from error


def machine_cause(error: BaseException) -> BaseException | None:
    """The failure of the machine behind an error, however a reader or a library has wrapped it."""
    callers = {frame for frame, _ in traceback.walk_stack(inspect.currentframe())}
    for link in _chain(error):
        if link is not error and link.__traceback__ and link.__traceback__.tb_frame in callers:
            return None  # A caller was handling this one before the reader began.
        if isinstance(link, FileNotFoundError):
            return None  # A store's 404 is an answer, though a client's error lies behind it.
        if _is_the_machines(link):
            return link
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        if isinstance(error, BaseExceptionGroup):
            yield from (link for member in error.exceptions for link in _chain(member))
        error = error.__cause__ or error.__context__


def _is_the_machines(error: BaseException) -> bool:
    modules = [f"{kind.__module__}." for kind in type(error).__mro__]
    if any(module.startswith("av.") for module in modules):
        # FFmpeg gives EIO and EPERM for damaged video too.
        return getattr(error, "errno", None) in _LACKS
    if isinstance(error, _SELF_EXPLAINING):
        return True
    if isinstance(error, ImportError):  # This worker lacks a package, unless a pickle named it.
        lines = (frame.line or "" for frame in traceback.extract_tb(error.__traceback__))
        return not any(map(_UNPICKLING.search, lines))
    if any(module.startswith(_CLIENTS) for module in modules):
        return True
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorname", "").startswith(_SQLITE_CODES)
    text = str(error)
    if isinstance(error, ValueError | LookupError) and not _HDF5_CALL.search(text):
        return False  # These quote the data, which may be a log of such failures.
    if isinstance(error, subprocess.CalledProcessError):
        if error.returncode == -signal.SIGKILL:  # as the kernel does when memory runs out
            return True
        text = str(error.stderr)
    number = error.errno if isinstance(error, OSError) else None
    if number is None and (quoted := _QUOTED_ERRNO.search(text)):
        number = int(quoted[1])
    return (number in errno.errorcode and number not in _DATA_ERRNOS) or bool(
        _QUOTED_LACK.search(text)
    )
