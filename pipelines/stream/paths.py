"""Paths of streamed datasets. TensorFlow reads their shards, and fsspec their metadata."""

import os
import posixpath
from typing import Any

import fsspec
import upath.registry

from pipelines.stream.arrays import tf
from trackway import buckets
from trackway.errors import TrackwayError
from trackway.files import AnyPath


def stream_path(text: str | os.PathLike[str]) -> AnyPath:
    """Also for an address that only TensorFlow opens, such as `gs://` where gcsfs is not installed."""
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
