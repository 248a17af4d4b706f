"""Datasets on S3 and GCS, read through obstore, which does its I/O and its retries in Rust."""

import contextlib
import datetime
import functools
import io
import os
import random
import re
import time
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import numpy as np

from trackway.data.storage.shard_file import ShardFile
from trackway.errors import TrackwayError
from trackway.threads import shared_pool

_ADDRESS = re.compile(r"(s3a?|gc?s)://([^/]+)/?(.*)", re.DOTALL)
_IN_FLIGHT = 256  # 5,000 requests a second at 50 ms each
_BUFFER_BYTES = 256 << 10
# A 408, a 429, a 5xx and a dropped connection are tried again, after waits with jitter.
_RETRIES: Any = {
    "max_retries": 15,
    "retry_timeout": datetime.timedelta(minutes=3),
    "backoff": {
        "init_backoff": datetime.timedelta(seconds=0.1),
        "max_backoff": datetime.timedelta(seconds=15),
        "base": 2,
    },
}


class BucketError(TrackwayError, OSError):
    """A request that failed for good. It says nothing about the data."""


class NoSuchObject(BucketError, FileNotFoundError):
    """A 404."""


class NoCredentials(BucketError):
    """Nothing gave a token with which to ask."""


class AccessDenied(BucketError, PermissionError):
    """A 401 or a 403."""


class _Listing(NamedTuple):
    files: dict[str, Any]  # name -> its `size`, `e_tag` and `last_modified`
    folders: set[str]


def is_bucket(path: object) -> bool:
    return bool(_ADDRESS.fullmatch(str(path)))


@functools.cache
def _first_process() -> int:
    return os.getpid()


def refuse_fork() -> None:
    """obstore's threads do not survive a fork, and a request would wait for them for ever."""
    if _first_process() != os.getpid():
        raise TrackwayError(
            "A forked process cannot read a bucket once its parent has. Give a `DataLoader` "
            "`num_workers=0`, since the loader reads ahead on its own threads. "
            'Start workers with "spawn" if you need them.'
        )


class _Bucket:
    """One client, and each folder as it was first listed."""

    def __init__(self, scheme: str, name: str) -> None:
        from obstore.store import GCSStore, S3Store

        self.url, self.listings = f"{scheme}://{name}", dict[str, _Listing]()
        # Plain HTTP is used only where the user names such an endpoint.
        options: Any = {"allow_http": True, "timeout": "10m", "read_timeout": "30s"}
        is_s3, config = scheme.startswith("s3"), dict[str, Any]()
        if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3" if is_s3 else "STORAGE_EMULATOR_HOST"):
            url = endpoint if "://" in endpoint else f"http://{endpoint}"
            config = {"endpoint": url} if is_s3 else {"base_url": url, "skip_signature": True}
        self._variables = "AWS_" if is_s3 else "GOOGLE_"
        with self._naming(""):
            kind: Any = S3Store if is_s3 else GCSStore
            self._client = kind(name, client_options=options, retry_config=_RETRIES, **config)

    def listing(self, folder: str) -> _Listing:
        if folder not in self.listings:
            with self._naming(folder):
                listed = self._list(folder)
            self.listings[folder] = _Listing(
                {_name(o["path"]): o for o in listed["objects"] if o["path"] != folder},
                set(map(_name, listed["common_prefixes"])),
            )
        return self.listings[folder]

    def get(self, key: str, span: tuple[int, int] | None = None, tag: str | None = None) -> Any:
        """The bytes of an object, which must still have the ETag `tag`."""
        options = ({"range": span} if span else {}) | ({"if_match": tag} if tag else {})
        with self._naming(key):
            result = self._client.get(key, options=options)
            # Not every server heeds the condition.
            if tag and (result.meta["e_tag"] or tag).strip('"') != tag.strip('"'):
                raise self._replaced(key)
            return result.bytes()

    def _list(self, folder: str) -> Any:
        """obstore resumes an object whose body was cut off, but not a listing."""
        from obstore.exceptions import GenericError

        waits = _RETRIES["backoff"]
        for attempt in range(_RETRIES["max_retries"]):
            try:
                return self._client.list_with_delimiter(folder or None)
            except GenericError as error:
                if "list response body" not in str(error):
                    raise
            longest = min(waits["init_backoff"] * waits["base"] ** attempt, waits["max_backoff"])
            time.sleep(random.SystemRandom().uniform(0, longest.total_seconds()))
        return self._client.list_with_delimiter(folder or None)

    @contextlib.contextmanager
    def _naming(self, key: str) -> Iterator[None]:
        from obstore import exceptions

        refuse_fork()
        url = f"{self.url}/{key}"
        try:
            yield
        except FileNotFoundError:
            raise NoSuchObject(f"{url} does not exist (404). Restore it.") from None
        except exceptions.PreconditionError:
            raise self._replaced(key) from None
        except exceptions.BaseError as error:
            # A listing's failures all come as one kind of error.
            cause = str(error).split("\n\nDebug source")[0]
            status = re.search(r"status code: (\d+)", cause)
            code = status and status[1]
            if "token request" in cause:
                raise NoCredentials(
                    f"{url} cannot be asked for: {cause}. Set the {self._variables}* variables to "
                    f"credentials, or {self._variables}SKIP_SIGNATURE=true for a public bucket."
                ) from None
            if code == "404":
                raise NoSuchObject(f"{url} does not exist (404). Check its name.") from None
            if code == "416":  # It has shrunk.
                raise self._replaced(key) from None
            if code in ("401", "403"):
                raise AccessDenied(
                    f"{url} may not be read ({code}). Set the {self._variables}* variables to "
                    "credentials that can list and get it."
                ) from None
            raise BucketError(
                f"{url} cannot be read: {cause}. Check the network and the {self._variables}* "
                f"variables; a public bucket needs {self._variables}SKIP_SIGNATURE=true."
            ) from None

    def _replaced(self, key: str) -> BucketError:
        return BucketError(
            f"{self.url}/{key} was replaced after it was opened (412). Load the dataset again."
        )


def _name(key: str) -> str:
    return key.rstrip("/").rpartition("/")[2]


class BucketPath:
    """The part of `pathlib.Path` that reads, for an `s3://` or a `gs://` address.

    Paths derived from one another share their listings, so a thousand shards cost one request.
    """

    def __init__(self, url: object, bucket: _Bucket | None = None) -> None:
        if not (match := _ADDRESS.fullmatch(str(url))):
            raise TrackwayError(f"{url} is no bucket's address. Give s3://NAME/… or gs://NAME/….")
        self._bucket = bucket or _Bucket(match[1], match[2])
        self._key = "/".join(filter(None, match[3].split("/")))
        self.name = _name(self._key)

    def __str__(self) -> str:
        return f"{self._bucket.url}/{self._key}".rstrip("/")

    def __repr__(self) -> str:
        return f"BucketPath({str(self)!r})"

    def __reduce__(self) -> tuple:
        return type(self), (str(self),)

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(f"{self}/{name}", self._bucket)

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(f"{self._bucket.url}/{self._key.rpartition('/')[0]}", self._bucket)

    def is_file(self) -> bool:
        return self._listed() is not None

    def is_dir(self) -> bool:
        return any(self._bucket.listing(self._key))

    def exists(self) -> bool:
        # A folder is tried first if its parent is unknown, which the user may have no right to list.
        if self._key and (listed := self._bucket.listings.get(self._key.rpartition("/")[0])):
            return self.name in listed.files or self.name in listed.folders
        return self.is_dir() or self.is_file()

    def iterdir(self) -> Iterator["BucketPath"]:
        files, folders = self._bucket.listing(self._key)
        return (self / name for name in sorted({*files, *folders}))

    def stat(self) -> SimpleNamespace:
        """Its `st_size`, its `etag`, and the datetime at which it was `modified`."""
        if (entry := self._listed()) is None:
            raise NoSuchObject(f"{self} does not exist (404). Restore it.")
        return SimpleNamespace(
            st_size=entry["size"], etag=entry["e_tag"], modified=entry["last_modified"]
        )

    def read_bytes(self) -> bytes:
        return bytes(self._bucket.get(self._key))

    def read_range(self, start: int, stop: int, is_pinned: bool = True) -> np.ndarray:
        """Cut short at the end. If pinned, it is an error that the object is not the one listed."""
        status = self.stat()
        if start >= (stop := min(stop, status.st_size)):
            return np.empty(0, np.uint8)
        tag = status.etag if is_pinned else None
        return np.frombuffer(self._bucket.get(self._key, (start, stop), tag), np.uint8)

    def open(self, mode: str = "rb") -> IO[bytes]:
        if mode != "rb":
            raise io.UnsupportedOperation(f"{self} can only be read, as bytes.")
        file = ShardFile(BucketStore(self.parent), self.name, self.stat().st_size)
        return io.BufferedReader(file, _BUFFER_BYTES)

    def _listed(self) -> Any:
        return self._bucket.listing(self._key.rpartition("/")[0]).files.get(self.name)


class BucketStore:
    """The `ShardStore` for S3 and GCS, and the default there.

    The ranges of one call are all fetched at once. Credentials come from the `AWS_*` or `GOOGLE_*`
    environment variables.

    Args:
        url: The dataset's folder, such as `s3://lab/demos`.
        is_pinned: Whether it is an error to read a file that was replaced since its folder was
            listed.

    Examples:
        >>> import trackway
        >>> store = trackway.BucketStore("s3://lab/demos")
        >>> store.prefetch(["features.json"], [0], [1])
        >>> store.read(["features.json"], [0], [1])[0].tobytes(), store.mapped(["features.json"])
        (b'{', None)
    """

    def __init__(self, url: object, is_pinned: bool = True) -> None:
        self._folder = url if isinstance(url, BucketPath) else BucketPath(url)
        self._is_pinned = is_pinned

    def read(self, shards: Sequence[str], starts: Any, stops: Any) -> list[np.ndarray]:
        """As `ShardStore.read`."""
        refuse_fork()
        paths = {name: self._folder / name for name in set(shards)}

        def fetch(row: int) -> np.ndarray:
            return paths[shards[row]].read_range(int(starts[row]), int(stops[row]), self._is_pinned)

        each: Any = shared_pool("requests", _IN_FLIGHT).map if len(shards) > 1 else map
        return list(each(fetch, range(len(shards))))

    def prefetch(self, shards: Sequence[str], starts: Any, stops: Any) -> None:
        """As `ShardStore.prefetch`. It does nothing, because the loader reads ahead for itself."""

    def mapped(self, shards: Sequence[str]) -> None:
        """As `ShardStore.mapped`. It always gives None."""
