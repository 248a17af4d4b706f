"""MCAP files, which also serve as the indexed copy of any file that lacks its index.

`rosbags` opens none that is truncated, holds ROS 1 messages or has a Protobuf topic, so `mcap` does.
"""

import contextlib
import io
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from mcap import records
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.reader import SeekingReader
from mcap.stream_reader import StreamReader, get_chunk_data_stream
from mcap.writer import CompressionType, Writer
from rosbags.typesys.msg import normalize_msgtype

from .part import Batch, Chunk, ChunkedPart, Message, Topic, Unfinished, unpack_front

MAGIC = b"\x89MCAP0\r\n"

_MESSAGE = int(Opcode.MESSAGE)
_RECORD_HEAD = 9  # its kind and its length
_MESSAGE_HEAD = struct.Struct("<BQ22x")
_INDEX_HEAD = struct.Struct("<11xI")
_CHUNK_HEAD = struct.Struct("<33xII8x")  # the checksum, and the length of the compression's name


class Unindexed(Exception):
    """The file is whole, but was written without an index, as the format allows."""


class McapPart(ChunkedPart):
    """Reads by the message indexes, which neither library's iterator uses."""

    def __init__(self, path: Any, resources: contextlib.ExitStack) -> None:
        self._file = resources.enter_context(path.open("rb"))
        self._file.seek(-len(MAGIC), os.SEEK_END)
        if self._file.tell() == 0 or self._file.read() != MAGIC:
            raise Unfinished
        self._file.seek(0)
        summary = SeekingReader(self._file).get_summary()
        if summary is None or summary.statistics is None:
            raise Unindexed
        self._indexes = sorted(
            (index for index in summary.chunk_indexes if index.message_index_offsets),
            key=lambda index: (index.message_start_time, index.chunk_start_offset),
        )
        statistics, channels = summary.statistics, summary.channels
        # Each indexed message takes 16 bytes, after 15 for its channel.
        indexed = sum(
            i.message_index_length - 15 * len(i.message_index_offsets) for i in self._indexes
        )
        counts = statistics.channel_message_counts
        if (
            not indexed // 16 == statistics.message_count == sum(counts.values())
            or not counts.keys() <= channels.keys()
            or any(c.schema_id and c.schema_id not in summary.schemas for c in channels.values())
        ):
            raise Unindexed
        super().__init__(
            [
                Chunk(i.message_start_time, i.message_end_time, i.message_index_offsets)
                for i in self._indexes
            ]
        )
        self.topics = {n: _topic(c, summary.schemas.get(c.schema_id)) for n, c in channels.items()}
        self.counts = {number: counts.get(number, 0) for number in channels}
        self.attachments = [f"attachment {index.name}" for index in summary.attachment_indexes]

    def chunk_index(self, number: int, channels: set[int]) -> Iterator[Batch]:
        offsets = self._indexes[number].message_index_offsets
        for channel in channels & offsets.keys():
            self._file.seek(offsets[channel])
            (size,) = _INDEX_HEAD.unpack(self._file.read(_INDEX_HEAD.size))
            entries = np.frombuffer(self._file.read(size), "<i8")
            yield entries[::2], entries[1::2]

    def open_chunk(self, number: int) -> tuple[IO[bytes], int]:
        start = self._indexes[number].chunk_start_offset
        self._file.seek(start)
        if not any(_CHUNK_HEAD.unpack(self._file.read(_CHUNK_HEAD.size))):
            return self._file, start + _CHUNK_HEAD.size
        self._file.seek(start + _RECORD_HEAD)
        chunk = records.Chunk.read(ReadDataStream(self._file))
        stream, size = get_chunk_data_stream(chunk, validate_crc=True)
        return io.BytesIO(stream.read(size)), 0

    def read_messages(self, stream: IO[bytes], offsets: list[int]) -> Iterator[bytes]:
        seek, read = stream.seek, stream.read
        unpack, head = _MESSAGE_HEAD.unpack, _MESSAGE_HEAD.size
        end = seek(0, io.SEEK_END)
        for offset in offsets:
            seek(offset)
            kind, size = unpack(read(head))
            if kind != _MESSAGE or size > end - offset:
                raise McapError("its index points at no message")
            yield read(size + _RECORD_HEAD - head)


def all_messages(path: Any) -> Iterator[Message]:
    """Read from the front, without the index."""
    with path.open("rb") as file:
        yield from _messages(_records(file))


def surviving_messages(path: Any) -> Iterator[Message]:
    """Those before the cut, even in the chunk that it falls in, which may be the only one."""

    def whole_records(file: IO[bytes], skip_magic: bool) -> Iterator[records.McapRecord]:
        with contextlib.suppress(Unfinished, McapError):
            yield from _records(file, skip_magic)

    def surviving_records(file: IO[bytes]) -> Iterator[records.McapRecord]:
        yield from whole_records(file, skip_magic=False)
        yield from whole_records(io.BytesIO(_cut_chunk(file)), skip_magic=True)

    with path.open("rb") as file:
        yield from _messages(surviving_records(file))


def write_indexed(messages: Iterable[Message], path: Path) -> None:
    channels: dict[Topic, int] = {}
    with path.open("wb") as file:
        writer = Writer(file, compression=CompressionType.NONE, enable_crcs=False)
        writer.start()
        for topic, time, data in messages:
            if topic not in channels:
                language = "ros2idl" if topic.is_idl else "ros2msg"
                schema = writer.register_schema(topic.type, language, topic.definition.encode())
                channels[topic] = writer.register_channel(topic.name, topic.encoding, schema)
            writer.add_message(channels[topic], time, data, time)
        writer.finish()


def _records(file: IO[bytes], skip_magic: bool = False) -> Iterator[records.McapRecord]:
    return StreamReader(_WholeReads(file), skip_magic, validate_crcs=True).records  # type: ignore[arg-type]


def _messages(in_order: Iterable[records.McapRecord]) -> Iterator[Message]:
    schemas: dict[int, records.Schema] = {}
    topics: dict[int, Topic] = {}
    for record in in_order:
        if isinstance(record, records.Message):
            yield Message(topics[record.channel_id], record.log_time, record.data)
        elif isinstance(record, records.Schema):
            schemas[record.id] = record
        elif isinstance(record, records.Channel):
            topics[record.id] = _topic(record, schemas.get(record.schema_id))


def _cut_chunk(file: IO[bytes]) -> bytes:
    """What can be unpacked of the chunk within which the file ends, if it ends within one."""
    size, position = file.seek(0, os.SEEK_END), len(MAGIC)
    while position + _CHUNK_HEAD.size <= size:
        file.seek(position)
        head = file.read(_CHUNK_HEAD.size)
        position += _RECORD_HEAD + int.from_bytes(head[1:_RECORD_HEAD], "little")
        if position > size and head[0] == Opcode.CHUNK:
            _, length = _CHUNK_HEAD.unpack(head)
            file.seek(-8, os.SEEK_CUR)  # The compression's name comes before the data's length.
            compression = file.read(length + 8)[:length].decode()
            return unpack_front(compression, file.read())
    return b""


class _WholeReads:
    """The library would take the front of a last message for all of it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        if len(data := self._file.read(size)) < size:
            raise Unfinished
        return data


def _topic(channel: records.Channel, schema: records.Schema | None) -> Topic:
    encoding = channel.message_encoding
    if schema is None or encoding not in ("ros1", "cdr"):
        return Topic(channel.topic, schema.name if schema else "", encoding, "", False)
    kind = normalize_msgtype(schema.name.replace("::", "/"))
    return Topic(channel.topic, kind, encoding, schema.data.decode(), "idl" in schema.encoding)
