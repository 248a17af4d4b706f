"""Blocks of a bucket's objects, kept in one local file that never passes its limit."""

import contextlib
import hashlib
import os
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from trackway.data.storage.bucket import BucketPath, BucketStore
from trackway.data.storage.ranges import SHARD_BITS, counting, merge_ranges
from trackway.errors import TrackwayError

BLOCK_BYTES = 64 << 10

_WAYS = 16  # A block may lie in any slot of its set, and replaces the one least recently used.
_SLOT = np.dtype([("key", "V16"), ("size", "<u4"), ("checksum", "<u4"), ("used", "<u8")])


class BlockFile:
    """Processes share it without locks: a torn or damaged slot fails its checksum, and is a miss."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        slots = max_bytes // (BLOCK_BYTES + _SLOT.itemsize)
        if not slots:
            raise TrackwayError(
                f"`disk_cache_bytes` of {max_bytes} holds no block. Give a megabyte."
            )
        self._sets = -(-slots // _WAYS)
        self._ways, self._writing = slots // self._sets, threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, self._file).atexit = False
        os.ftruncate(self._file, slots * (BLOCK_BYTES + _SLOT.itemsize))

    def get(self, key: bytes) -> bytes | None:
        first, slots = self._set_of(key)
        for way in np.flatnonzero(slots["key"] == np.void(key)):
            data = os.pread(
                self._file, min(slots["size"][way], BLOCK_BYTES), self._data(first + way)
            )
            if google_crc32c.extend(google_crc32c.value(key), data) == slots["checksum"][way]:
                self._note(first + way, key, len(data), slots["checksum"][way])
                return data
        return None

    def put(self, key: bytes, data: bytes) -> None:
        checksum = google_crc32c.extend(google_crc32c.value(key), data)
        with self._writing, contextlib.suppress(OSError):  # A full disk costs only requests.
            first, slots = self._set_of(key)
            slot = first + (slots["used"] * (slots["key"] != np.void(key))).argmin()
            os.pwrite(self._file, data, self._data(slot))
            self._note(slot, key, len(data), checksum)

    def _set_of(self, key: bytes) -> tuple[int, np.ndarray]:
        first, size = int.from_bytes(key) % self._sets * self._ways, self._ways * _SLOT.itemsize
        slots = os.pread(self._file, size, first * _SLOT.itemsize).ljust(size, b"\0")
        return first, np.frombuffer(slots, _SLOT)

    def _note(self, slot: Any, key: bytes, size: int, checksum: Any) -> None:
        entry = np.array((key, size, checksum, time.time_ns()), _SLOT)
        with contextlib.suppress(OSError):
            os.pwrite(self._file, entry.tobytes(), slot * _SLOT.itemsize)

    def _data(self, slot: Any) -> int:
        return self._sets * self._ways * _SLOT.itemsize + slot * BLOCK_BYTES


class DiskCachedStore(BucketStore):
    """A block is known by its object's address and ETag, so a replaced object never finds it."""

    def __init__(self, folder: BucketPath, blocks: BlockFile) -> None:
        super().__init__(folder)
        self._blocks = blocks

    def read(self, shards: Sequence[str], starts: Any, stops: Any) -> list[np.ndarray]:
        names, numbers = np.unique(shards, return_inverse=True)
        objects = [f"{path} {path.stat()}" for path in (self._folder / name for name in names)]
        starts, stops = np.asarray(starts), np.asarray(stops)
        firsts = (numbers << SHARD_BITS) + starts // BLOCK_BYTES
        counts = -(-stops // BLOCK_BYTES) - starts // BLOCK_BYTES

        def key(block: int) -> bytes:
            number, place = divmod(block, 1 << SHARD_BITS)
            return hashlib.blake2s(f"{objects[number]} {place}".encode(), digest_size=16).digest()

        blocks: dict[int, Any] = {
            n: self._blocks.get(key(n)) for n in counting(firsts, counts).tolist()
        }
        missing = np.array([block for block, data in blocks.items() if data is None], np.int64)
        begins, ends, _ = merge_ranges(missing, missing + 1, 0)
        which, places = np.divmod(begins, 1 << SHARD_BITS)
        bounds = places * BLOCK_BYTES, (places + ends - begins) * BLOCK_BYTES
        pieces = super().read(names[which].tolist(), *bounds)
        for begin, end, piece in zip(begins.tolist(), ends.tolist(), pieces, strict=True):
            for block in range(begin, end):
                blocks[block] = piece[(block - begin) * BLOCK_BYTES :][:BLOCK_BYTES].tobytes()
                self._blocks.put(key(block), blocks[block])
        joined = (
            b"".join(blocks[first + n] for n in range(count))
            for first, count in zip(firsts.tolist(), counts, strict=True)
        )
        return [
            np.frombuffer(data, np.uint8)[start % BLOCK_BYTES :][: stop - start]
            for data, start, stop in zip(joined, starts, stops, strict=True)
        ]
