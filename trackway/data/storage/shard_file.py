"""One file of a store, behind the interface of an open file."""

import io
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trackway.data.storage.stores import ShardStore


class ShardFile(io.RawIOBase):
    """One shard of a store as a file, for reading it from end to end."""

    def __init__(self, store: "ShardStore", name: str, size: int) -> None:
        self._store, self._name, self._size, self._position = store, name, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if start >= stop:
            return 0
        (piece,) = self._store.read([self._name], [start], [stop])
        if stop < self._size:
            self._store.prefetch([self._name], [stop], [min(stop + len(buffer), self._size)])
        buffer[: len(piece)] = piece.data
        self._position += len(piece)
        return len(piece)
