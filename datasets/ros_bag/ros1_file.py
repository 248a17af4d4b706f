"""ROS 1 `.bag` files."""

import contextlib
import io
import os
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from rosbags.interfaces import Connection
from rosbags.rosbag1 import reader as library

from pipelines.sources import BadSource

from .part import SECOND, Batch, Chunk, ChunkedPart, Message, Topic, Unfinished, unpack_front

MAGIC = b"#ROSBAG V2.0\n"

_Record = library.RecordType
_INDEX_HEAD = 55  # bytes before a record's data
_MESSAGE_HEADER_BYTES = 38
_MESSAGE_HEAD = struct.Struct(f"<I{_MESSAGE_HEADER_BYTES}sI")
_INDEX_ENTRY = np.dtype([("seconds", "<u4"), ("nanoseconds", "<u4"), ("offset", "<u4")])


class _Summary(library.Reader):
    """The library's reader, without the Python object that it would keep for every message."""

    def read_chunk(self) -> Any:
        return None

    def read_index_data(self, pos: int, indexes: Any) -> None:
        pass


class Ros1Part(ChunkedPart):
    """Reads each chunk's index only when it is needed."""

    def __init__(self, path: Any, resources: contextlib.ExitStack) -> None:
        try:
            self._bag = resources.enter_context(_Summary(path))
        except library.ReaderError as error:
            if "not supported" in str(error):  # Encrypted.
                raise BadSource(f"{error} Decrypt it with `rosbag decrypt`") from None
            raise Unfinished from None
        assert self._bag.bio
        self._file = self._bag.bio
        self._headers: dict[int, library.Chunk] = {}
        self._infos = sorted(
            (info for info in self._bag.chunk_infos if info.connection_counts),
            key=lambda info: (info.start_time, info.pos),
        )
        super().__init__(
            [Chunk(i.start_time, i.end_time - 1, i.connection_counts) for i in self._infos]
        )
        self.topics = {connection.id: _topic(connection) for connection in self._bag.connections}
        self.counts = dict.fromkeys(self.topics, 0)
        for info in self._infos:
            for channel, count in info.connection_counts.items():
                self.counts[channel] += count

    def chunk_index(self, number: int, channels: set[int]) -> Iterator[Batch]:
        counts = self._infos[number].connection_counts
        chunk = self._chunk(number)
        self._file.seek(chunk.datapos + chunk.datasize)  # A record for each channel follows it.
        block = self._file.read(
            sum(_INDEX_HEAD + _INDEX_ENTRY.itemsize * n for n in counts.values())
        )
        position = 0
        for _ in counts:
            field = block.index(b"conn=", position, position + _INDEX_HEAD) + len(b"conn=")
            channel = int.from_bytes(block[field : field + 4], "little")
            position += _INDEX_HEAD
            if channel in channels:
                entries = np.frombuffer(block, _INDEX_ENTRY, counts[channel], position)
                times = entries["seconds"].astype(np.int64) * SECOND + entries["nanoseconds"]
                yield times, entries["offset"].astype(np.int64)
            position += _INDEX_ENTRY.itemsize * counts[channel]

    def open_chunk(self, number: int) -> tuple[IO[bytes], int]:
        chunk = self._chunk(number)
        if chunk.decompressor is library.decompressors["none"]:
            return self._file, chunk.datapos
        self._file.seek(chunk.datapos)
        return io.BytesIO(chunk.decompressor(self._file.read(chunk.datasize))), 0

    def read_messages(self, stream: Any, offsets: list[int]) -> Iterator[bytes]:
        seek, read, unpack = stream.seek, stream.read, _MESSAGE_HEAD.unpack
        for offset in offsets:
            seek(offset)
            header_size, header, size = unpack(read(_MESSAGE_HEAD.size))
            if header_size != _MESSAGE_HEADER_BYTES or b"op=\2" not in header:
                # Some writers point at the connection record that precedes a topic's first message.
                seek(offset)
                while library.Header.read(stream).get_uint8("op") == _Record.CONNECTION:
                    seek(library.read_uint32(stream), os.SEEK_CUR)
                size = library.read_uint32(stream)
            yield read(size)

    def _chunk(self, number: int) -> library.Chunk:
        if number not in self._headers:
            self._file.seek(self._infos[number].pos)
            self._headers[number] = library.Reader.read_chunk(self._bag)
        return self._headers[number]


def surviving_messages(path: Any) -> Iterator[Message]:
    """Read from the front, without the index, up to the first record that is not whole."""
    parser, topics = library.Reader(path), {}

    def messages(stream: Any) -> Iterator[Message]:
        while True:
            position, header = stream.tell(), library.Header.read(stream)
            kind = header.get_uint8("op")
            if kind == _Record.CONNECTION:
                stream.seek(position)
                parser.bio = stream
                connection = parser.read_connection()
                topics[connection.id] = _topic(connection)
                continue
            size = library.read_uint32(stream)
            if kind == _Record.MSGDATA:
                topic = topics[header.get_uint32("conn")]
                yield Message(topic, header.get_time("time"), library.read_bytes(stream, size))
            elif kind == _Record.CHUNK:
                # A recorder fills in a chunk's size only as it closes the chunk.
                records = unpack_front(header.get_string("compression"), stream.read(size or -1))
                with contextlib.suppress(library.ReaderError):
                    yield from messages(io.BytesIO(records))
            else:
                stream.seek(size, os.SEEK_CUR)

    with path.open("rb") as file, contextlib.suppress(library.ReaderError):
        file.seek(len(MAGIC))
        yield from messages(file)


def _topic(connection: Connection) -> Topic:
    return Topic(connection.topic, connection.msgtype, "ros1", connection.msgdef.data, False)
