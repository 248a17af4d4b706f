"""A shard's records as a `tf.data.Dataset`, from a disk or through the loader's own stores."""

import collections
import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipelines.abandoning import Abandonable
from pipelines.stream import paths
from pipelines.stream.arrays import tf
from trackway.data.storage.bucket import BucketError
from trackway.data.storage.records import FOOTER_BYTES, HEADER_BYTES, checksum, damaged
from trackway.data.storage.scan import stamp_shards
from trackway.data.storage.schema import Shard
from trackway.data.storage.stores import default_store
from trackway.errors import TrackwayError
from trackway.files import AnyPath

_BYTES_PER_READ = 4 << 20

# tf.data keeps only the text of an error, so the text carries a mark by which it is found again.
_failures: collections.deque[tuple[str, Exception]] = collections.deque(maxlen=64)
_failure_numbers = itertools.count()


class RecordReader:
    """How one pipeline reads its shards.

    Args:
        is_exported: Whether the graph goes to a tf.data service, which cannot run Python.
    """

    def __init__(self, is_exported: bool = False) -> None:
        self._is_exported = is_exported
        self._calls: Abandonable | None = None

    def opener(self, folder: AnyPath, shards: Sequence[Shard]) -> Callable[[Any], Any]:
        """A function for `interleave`, from a place in `shards` to that shard's checked records."""
        if self._is_exported or paths.is_read_by_tensorflow(folder):
            root = paths.for_tensorflow(folder)
            addresses = tf.constant([f"{root}/{shard.name}" for shard in shards], tf.string)
            return lambda number: tf.data.TFRecordDataset(tf.gather(addresses, number))
        self._calls = calls = self._calls or Abandonable(operator.call)
        files = _Shards(folder, shards)
        sizes = tf.constant(files.sizes, tf.int64)

        def read(*state: Any) -> Any:
            return calls(files.read_or_describe, *state)

        @tf.autograph.experimental.do_not_convert
        def records_of(number: Any) -> Any:
            def advance(state: Any, _: Any) -> Any:
                kinds = [tf.string, tf.int64, tf.string, tf.string]
                records, *after, failure = tf.numpy_function(read, [number, *state], kinds)
                with tf.control_dependencies([tf.debugging.Assert(failure == "", [failure])]):
                    records = tf.identity(tf.ensure_shape(records, [None]))
                has_read = state[0] < tf.gather(sizes, number)
                return tuple(tf.ensure_shape(part, []) for part in after), (records, has_read)

            start = tf.constant(0, tf.int64), tf.constant(b"")
            pieces = tf.data.Dataset.range(tf.int64.max).scan(start, advance)
            pieces = pieces.take_while(lambda _, has_read: has_read)
            return pieces.map(lambda records, _: records).prefetch(1).unbatch()

        return records_of

    def abandon(self) -> None:
        """Stop waiting for the network, so that the pipeline's iterator can close."""
        if self._calls:
            self._calls.abandon()


def original_error(message: str) -> Exception | None:
    """The failure to read a store that lies behind an error of tf.data's, if one does."""
    return next((error for mark, error in list(_failures) if mark in message), None)


class _Shards:
    """It keeps no position. That is in the graph, so an abandoned iterator leaves nothing here."""

    def __init__(self, folder: AnyPath, shards: Sequence[Shard]) -> None:
        self._folder, self._store = folder, default_store(folder)
        self._names = [shard.name for shard in shards]
        self.sizes = [stamp.size for stamp in stamp_shards(folder, shards)]

    def read_or_describe(self, number: Any, position: Any, rest: Any) -> tuple[Any, ...]:
        """As `read`, and then the text of any failure. Raised here, it would print a traceback."""
        try:
            records, end, rest = self.read(int(number), int(position), rest)
        except Exception as error:
            _failures.append((mark := f"(read failure {next(_failure_numbers)})", error))
            return np.empty(0, object), position, b"", f"{error} {mark}"
        return np.array(records, object), np.int64(end), np.array(rest, object), b""

    def read(self, number: int, position: int, rest: bytes) -> tuple[list[bytes], int, bytes]:
        """Read on from `position`, before which lies `rest`, the start of a record.

        Returns the records that are now whole, and the next call's `position` and `rest`.
        """
        path, size = self._folder / self._names[number], self.sizes[number]
        if position >= size:
            return [], position, b""
        first = position - len(rest)
        stop = min(
            size, max(position + _BYTES_PER_READ, first + _framed_size(rest, 0, path, first))
        )
        data, at, records = b"".join([rest, self._fetch(number, position, stop)]), 0, []
        while (end := at + _framed_size(data, at, path, first + at)) <= len(data):
            records.append(data[at + HEADER_BYTES : end - FOOTER_BYTES])
            if struct.pack("<I", checksum(records[-1])) != data[end - FOOTER_BYTES : end]:
                raise damaged(path, f"the record at byte {first + at} fails its checksum")
            at = end
        if stop == size and at < len(data):
            raise damaged(path, f"it is truncated inside the record at byte {first + at}")
        return records, stop, data[at:]

    def _fetch(self, number: int, start: int, stop: int) -> memoryview:
        try:
            (piece,) = self._store.read([self._names[number]], [start], [stop])
            if len(piece) != stop - start:
                raise OSError(f"{len(piece)} of {stop - start} bytes arrived")
        except TrackwayError:
            raise
        except Exception as error:  # fsspec's clients have no common base for theirs.
            raise BucketError(
                f"{self._folder / self._names[number]} cannot be read: {error!r}. Check the network "
                "and the credentials."
            ) from error
        return piece.data


def _framed_size(data: bytes, at: int, path: AnyPath, position: int) -> int:
    """The bytes that the record at `at` takes, or at least takes if its header is not all there."""
    if len(data) - at < HEADER_BYTES:
        return HEADER_BYTES
    length, crc = struct.unpack_from("<QI", data, at)
    if checksum(data[at : at + 8]) != crc:
        raise damaged(path, f"the record header at byte {position} fails its checksum")
    return HEADER_BYTES + length + FOOTER_BYTES
