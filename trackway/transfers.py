"""Requests to a store that fsspec reaches: tried again when they fail, and as few as can be."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

from trackway.errors import MachineFailure, TrackwayError
from trackway.text import one_line

T = TypeVar("T")

# Their folders are only prefixes, and an upload appears whole or not at all.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss"}
_ANSWERS = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_LARGEST_S3_PUT = 5 << 30
# On top of the client's own retries. Each wait is drawn from zero up to a limit that doubles.
_ATTEMPTS, _FIRST_WAIT, _RETRY_SECONDS = 10, 0.25, 45.0


class StoreFailure(MachineFailure):
    """A request that failed, and was tried again for as long as that made sense."""


class StoreRefusal(StoreFailure, PermissionError):
    """A request for which the credentials are absent, or not enough."""


def is_object_store(fs: Any) -> bool:
    """Whether an fsspec file system is S3, GCS or Azure's blob storage."""
    protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
    return not _OBJECT_STORES.isdisjoint(protocols)


def retried(request: Callable[[], T], url: object) -> T:
    """Make a request about `url`, with exponential backoff and jitter.

    Clients share no kind of error, so whatever `request` raises is taken for the store's.

    Raises:
        FileNotFoundError: The store says that there is no such file.
        StoreFailure: It went on failing, or failed in a way that waiting cannot mend.
    """
    import tenacity

    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_random_exponential(_FIRST_WAIT, max=15),
        stop=tenacity.stop_after_attempt(_ATTEMPTS) | tenacity.stop_after_delay(_RETRY_SECONDS),
        reraise=True,
    )
    try:
        return attempts(_with_true_absence, request)
    except (*_ANSWERS, TrackwayError):
        raise
    except Exception as error:
        cause = one_line(error)
        if _is_refusal(error):
            raise StoreRefusal(
                f"The store refused access to {url} ({cause}). Check the credentials."
            ) from error
        raise StoreFailure(
            f"A request for {url} failed ({cause}). That says nothing about the data. "
            "Repeat the command once the store answers."
        ) from error


def get(path: Any) -> bytes:
    """The whole of a remote file, in one request."""

    def request() -> bytes:
        try:  # Without a range, s3fs first asks for the size.
            return path.fs.cat_file(path.path, start=0 if is_object_store(path.fs) else None)
        except Exception as error:
            if "not satisfiable" in str(error).lower():  # An empty object has no byte 0.
                return b""
            raise

    return retried(request, path)


def put(local: str, path: Any) -> None:
    """Upload a local file to an object store, without reading it into memory."""

    def request() -> None:
        if hasattr(path.fs, "call_s3") and os.path.getsize(local) < _LARGEST_S3_PUT:
            _stream_to_s3(local, path)
        else:
            path.fs.put_file(local, path.path)

    try:
        retried(request, path)
    except FileNotFoundError:
        raise StoreFailure(
            f"{path} cannot be written, because its bucket does not exist. Check its name."
        ) from None


def _stream_to_s3(local: str, path: Any) -> None:
    """s3fs's own uploads hold up to ten parts of 50 MiB, and make a request for each."""
    bucket, key, _ = path.fs.split_path(path.path)
    with open(local, "rb") as file:
        _without_retries(path.fs).call_s3(
            "put_object", Bucket=bucket, Key=key, Body=file, ContentLength=os.path.getsize(local)
        )
    path.fs.invalidate_cache(path.path)


@functools.cache
def _without_retries(fs: Any) -> Any:
    """s3fs would send a file again without rewinding it."""
    single = type(fs)(*fs.storage_args, **fs.storage_options, skip_instance_cache=True)
    single.retries = 1
    return single


def _with_true_absence(request: Callable[[], T]) -> T:
    """fsspec's HTTP client reports every failure as a missing file."""
    try:
        return request()
    except FileNotFoundError as error:
        cause = error.__cause__
        is_http = isinstance(cause, TimeoutError) or type(cause).__module__.startswith("aiohttp")
        if cause and is_http and getattr(cause, "status", None) not in (404, 410):
            raise cause from None
        raise


def _is_refusal(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError)
        or getattr(error, "status" if hasattr(error, "status") else "code", None) in (401, 403)
        or str(error).startswith("Forbidden")  # gcsfs's 403
        or "Credentials" in type(error).__name__
    )


def _may_pass(error: BaseException) -> bool:
    is_lasting = isinstance(error, (*_ANSWERS, ValueError, TypeError, AttributeError, ImportError))
    is_replaced = type(error).__name__ == "FileExpired"  # s3fs's 412
    return isinstance(error, Exception) and not (is_lasting or is_replaced or _is_refusal(error))
