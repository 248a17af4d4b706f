"""Paths of streamed datasets. TensorFlow reads disks and its own file systems, and our stores the rest."""

import datetime
import os
import posixpath
from pathlib import Path
from typing import Any, cast

import fsspec
import numpy as np
import upath.registry

from pipelines.stream.arrays import tf
from trackway import buckets
from trackway.data.storage.bucket import BucketPath, NoCredentials, is_bucket
from trackway.errors import TrackwayError
from trackway.files import AnyPath


def stream_path(text: str | os.PathLike[str]) -> AnyPath:
    """Also for an address that only TensorFlow opens, such as `ram://`."""
    if is_bucket(text):
        folder = BucketPath(text)
        try:
            folder.is_dir()
            return cast(AnyPath, folder)
        except NoCredentials:
            if str(text).startswith("s3"):
                raise
        # TensorFlow has further ways to Google's credentials, and then tries with none.
        text = for_tensorflow(cast(AnyPath, folder))
    scheme = str(text).partition("://")[0]
    try:
        return buckets.as_path(text)
    except TrackwayError:
        if scheme not in tf.io.gfile.get_registered_schemes():
            raise
    system = type("GfileSystem", (_GfileSystem,), {"protocol": scheme})
    fsspec.register_implementation(scheme, system, clobber=True)
    if not upath.registry.get_upath_class(scheme, fallback=False):
        upath.registry.register_implementation(scheme, type("GfileUPath", (upath.UPath,), {}))
        # It remembers that it had none.
        upath.registry.get_upath_class.cache_clear()  # type: ignore[attr-defined]
    return buckets.as_path(text)


def is_read_by_tensorflow(path: AnyPath) -> bool:
    if isinstance(path, BucketPath):
        return False
    scheme = str(path).partition("://")[0]
    return isinstance(path, Path) or scheme in tf.io.gfile.get_registered_schemes()


def for_tensorflow(folder: AnyPath) -> str:
    """Its address for TensorFlow's own client."""
    scheme, _, rest = str(folder).partition("://")
    if scheme in ("gs", "gcs"):
        return f"gs://{rest}"
    if not is_read_by_tensorflow(folder):
        raise TrackwayError(
            f"The workers of a tf.data service cannot read {folder}. Copy it to GCS or to a disk that "
            "they share, or drop `service`."
        )
    return str(folder)


def stamp(shard: AnyPath) -> list[Any]:
    """Its name, its size, and its time or another sign of a change. Runs save these."""
    if isinstance(shard, BucketPath):
        listed = shard.stat()
        return [shard.name, listed.st_size, _nanoseconds(listed.modified)]
    if not is_read_by_tensorflow(shard):
        return [shard.name, shard.stat().st_size, version(shard)[1]]
    status = tf.io.gfile.stat(str(shard))
    return [shard.name, status.length, status.mtime_nsec]


def version(file: AnyPath) -> list[object]:
    """As `buckets.file_version`."""
    if isinstance(file, BucketPath):
        return [str(file), file.stat().etag]
    return buckets.file_version(file)


def _nanoseconds(time: datetime.datetime) -> int:
    """Rounded as by TensorFlow's GCS client, through which earlier runs got the times that they saved."""
    fraction = np.float32(time.second + time.microsecond / 1e6) - np.float32(time.second)
    whole = int(time.replace(microsecond=0).timestamp())
    return whole * 10**9 + int(fraction * np.float32(1e9))


class _GfileSystem(fsspec.AbstractFileSystem):
    """Read-only."""

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        url = self.unstrip_protocol(path)
        if not tf.io.gfile.exists(url):
            raise FileNotFoundError(url)
        if tf.io.gfile.isdir(url):
            return {"name": self._strip_protocol(path), "type": "directory", "size": 0}
        status = tf.io.gfile.stat(url)
        times = {"mtime": status.mtime_nsec / 1e9}
        return {"name": self._strip_protocol(path), "type": "file", "size": status.length, **times}

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        folder = self._strip_protocol(path)
        children = tf.io.gfile.listdir(self.unstrip_protocol(path))
        names = [posixpath.join(folder, name.rstrip("/")) for name in children]
        return list(map(self.info, names)) if detail else names

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        size = self.size(path)
        start, end = start or 0, size if end is None else min(end, size)
        with tf.io.gfile.GFile(self.unstrip_protocol(path), "rb") as file:
            file.seek(start)
            return file.read(end - start) if start < end else b""
