"""The `tf.train.Example` wire format, a whole column at a time.

An RLDS episode is one Example in which each step field is a single list. The protobuf library
converts such lists value by value and cannot say where their bytes lie, so this module does both.

    Example { Features (1) { repeated Entry (1) { name (1), Feature (2) { list (kind) } } } }
"""

import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numba
import numpy as np

from trackway.data.storage.pieces import Record, compact, parts_of
from trackway.data.storage.schema import SEQUENCE_VALUES, Field
from trackway.errors import TrackwayError

BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3
_FIRST_FIELD = 0x0A  # the tag of a length-delimited field number 1
_LEAST_PIECE_BYTES = 1024  # Smaller strings take less memory joined than as objects of their own.

# Numbers are arrays [T, ...]. Images and text are one byte string per step.
Column = np.ndarray | Sequence[bytes]


class Span(NamedTuple):
    """Where a list's values lie in a record. Byte strings keep their tags and lengths."""

    kind: int
    start: int
    stop: int


class MalformedRecord(TrackwayError):
    """A record that is not an Example, or not one that matches the schema."""


def list_kind(field: Field) -> int:
    if field.encoding != "none":
        return BYTES_LIST
    return FLOAT_LIST if "float" in field.dtype else INT64_LIST


@functools.lru_cache(4096)  # Small frames then share theirs.
def field_header(number: int, length: int) -> bytes:
    header = bytearray([number << 3 | 2])
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    header.append(length)
    return bytes(header)


def encode_example(columns: Mapping[str, tuple[Field, Column]]) -> bytes:
    return encode_record(columns)[:]


def encode_record(columns: Mapping[str, tuple[Field, Column]]) -> Record:
    """As `encode_example`. A large record shares its frames and its arrays with `columns`."""
    pieces: list[bytes | memoryview] = []
    for name, (field, column) in sorted(columns.items()):
        kind = list_kind(field)
        values = _encode_values(field, column)
        size = sum(map(len, values))
        head = b"" if kind == BYTES_LIST else field_header(1, size)
        head = field_header(kind, len(head) + size) + head
        head = field_header(2, len(head) + size) + head
        key = name.encode()
        head = field_header(1, len(key)) + key + head
        pieces += [field_header(1, len(head) + size) + head, *values]
    return compact([field_header(1, sum(map(len, pieces))), *pieces])


def locate_lists(record: Record) -> dict[str, Span]:
    """Find every list in an Example without decoding its values."""
    spans = {}
    for _, start, stop in _submessages(record, 0, len(record), (1,)):
        for _, entry_start, entry_stop in _submessages(record, start, stop, (1,)):
            entry = list(_submessages(record, entry_start, entry_stop, (1, 2)))
            parts = {number: (begin, end) for number, begin, end in entry}
            if 1 not in parts or len(parts) < len(entry):
                raise MalformedRecord("a feature has no name, or is given twice")
            try:
                name = record[slice(*parts[1])].decode()
            except UnicodeDecodeError:
                raise MalformedRecord("a feature's name is not text") from None
            spans[name.removesuffix(SEQUENCE_VALUES)] = _locate_values(
                record, *parts.get(2, (0, 0))
            )
    return spans


def locate_strings(record: Record, span: Span) -> np.ndarray:
    """Return [n, 2]: the offset in the record and the length of each byte string in a list."""
    if len(parts_of(record, span.start, span.stop)) > 1:  # A few large strings, each a piece.
        strings = _submessages(record, span.start, span.stop, (1,))
        return np.fromiter(((start, stop - start) for _, start, stop in strings), (np.uint32, 2))
    data = list_bytes(record, span)
    count = _walk_strings(data, 0, len(data), np.empty((0, 2), np.uint32))
    if count < 0:
        raise MalformedRecord("a list of byte strings overruns its end")
    places = np.empty((count, 2), np.uint32)
    _walk_strings(data, 0, len(data), places)
    places[:, 0] += span.start
    return places


def list_bytes(record: Record, span: Span) -> np.ndarray:
    """A list as read-only uint8, without a copy if it lies in one piece."""
    parts = parts_of(record, span.start, span.stop)
    return np.frombuffer(
        memoryview(parts[0]).toreadonly() if len(parts) == 1 else b"".join(parts), np.uint8
    )


def count_rows(record: Record, span: Span, field: Field) -> int:
    """Count a list's values of `field`, checking what reading them by offset relies on."""
    size = span.stop - span.start
    if size == 0:
        return 0
    if span.kind != list_kind(field):
        raise MalformedRecord(f"a list is of the wrong kind for {field}")
    if field.varies_in_size:
        return len(locate_strings(record, span))
    if span.kind == INT64_LIST:
        data = list_bytes(record, span)
        values = int(np.count_nonzero(data < 0x80))
        rows, rest = divmod(size if values == size else len(_decode_integers(data)), field.size)
    else:
        skip, width = row_layout(field)
        rows, rest = divmod(size, skip + width)
        if span.kind == BYTES_LIST:
            lengths = locate_strings(record, span)[:, 1]
            rest = rest or len(lengths) != rows or bool((lengths != width).any())
    if rest:
        raise MalformedRecord(f"a list does not hold whole values of {field}")
    return rows


def row_layout(field: Field) -> tuple[int, int]:
    """For floats and the `bytes` encoding: the bytes before each step's value, and its own."""
    if field.encoding == "none":
        return 0, 4 * field.size
    width = field.size * np.dtype(field.dtype).itemsize
    return len(field_header(1, width)), width


def decode_column(record: Record, span: Span, field: Field) -> Column:
    """Decode one whole list: numbers to an array [T, ...], images and text to byte strings."""
    if span.start < span.stop and span.kind != list_kind(field):
        raise MalformedRecord(f"a list is of the wrong kind for {field}")
    try:
        if list_kind(field) == BYTES_LIST:
            strings = [record[at : at + size] for at, size in locate_strings(record, span).tolist()]
            return decode_tensors(strings, field) if field.is_numeric else strings
        data = list_bytes(record, span)
        values = data.view("<f4") if list_kind(field) == FLOAT_LIST else _decode_integers(data)
        return values.astype(field.dtype).reshape(-1, *field.shape)
    except (ValueError, zlib.error) as error:
        raise MalformedRecord(f"a list does not hold values of {field} ({error})") from None


def as_array(column: Column) -> np.ndarray:
    """A decoded list of numbers as it is, and one of texts as an array of `str`."""
    if isinstance(column, np.ndarray):
        return column
    return np.array([text.decode(errors="replace") for text in column], object)


def decode_tensors(strings: Sequence[bytes], field: Field) -> np.ndarray:
    """Decode tensors in TFDS's `bytes` or `zlib` encoding."""
    size = field.size * np.dtype(field.dtype).itemsize
    if field.encoding == "zlib":
        strings = [zlib.decompressobj().decompress(string, size + 1) for string in strings]
    if any(len(string) != size for string in strings):
        raise MalformedRecord(f"a value does not have the {size} bytes of {field}")
    return np.frombuffer(b"".join(strings), field.dtype).reshape(len(strings), *field.shape)


def _encode_values(field: Field, column: Column) -> list[bytes | memoryview]:
    if not isinstance(column, np.ndarray):
        pieces = [piece for value in column for piece in (field_header(1, len(value)), value)]
        is_small = sum(map(len, column)) < _LEAST_PIECE_BYTES * len(column)
        return [b"".join(pieces)] if is_small else [*pieces]
    if field.encoding == "bytes":
        rows = np.ascontiguousarray(column, field.dtype).reshape(len(column), -1).view(np.uint8)
        if rows.shape[1] >= _LEAST_PIECE_BYTES:
            head = field_header(1, rows.shape[1])
            return [piece for row in rows for piece in (head, row.data)]
        header = np.frombuffer(field_header(1, rows.shape[1]), np.uint8)
        encoded = np.hstack([np.broadcast_to(header, (len(rows), len(header))), rows])
    elif list_kind(field) == FLOAT_LIST:
        encoded = np.ascontiguousarray(column, "<f4").view(np.uint8)
    elif field.dtype == "bool":
        encoded = column.astype(np.uint8)
    else:
        encoded = _encode_varints(column.astype(np.int64).ravel().view(np.uint64))
    return [encoded.ravel().data]


def _submessages(
    record: Record, position: int, stop: int, expected: tuple[int, ...]
) -> Iterator[tuple[int, int, int]]:
    """Yield (field number, start, stop) for a message made of length-delimited fields."""
    while position < stop:
        tag = record[position]
        if tag & 7 != 2 or tag >> 3 not in expected:
            raise MalformedRecord(f"byte {position} starts a field that TFDS does not write")
        length = shift = 0
        while True:
            position += 1
            if position >= stop or shift > 28:
                raise MalformedRecord(f"the length at byte {position} does not end")
            length |= (record[position] & 0x7F) << shift
            shift += 7
            if record[position] < 0x80:
                break
        start, position = position + 1, position + 1 + length
        if position > stop:
            raise MalformedRecord(f"the field at byte {start} overruns its message")
        yield tag >> 3, start, position


def _locate_values(record: Record, start: int, stop: int) -> Span:
    kind = 0
    if start < stop:
        kind, start, stop = _only_submessage(record, start, stop, (1, 2, 3))
    if kind != BYTES_LIST and start < stop:
        _, start, stop = _only_submessage(record, start, stop, (1,))
    return Span(kind, start, stop)


def _only_submessage(
    record: Record, start: int, stop: int, expected: tuple[int, ...]
) -> tuple[int, int, int]:
    submessage = next(_submessages(record, start, stop, expected))
    if submessage[2] != stop:
        raise MalformedRecord(f"the list at byte {start} is in several pieces")
    return submessage


def _decode_integers(data: np.ndarray) -> np.ndarray:
    values = np.empty(np.count_nonzero(data < 0x80), np.uint64)
    if decode_varints(data, 0, values) != len(data):
        raise MalformedRecord("an integer does not end")
    return values.view(np.int64)


@numba.njit(cache=True, nogil=True)
def decode_varints(data: np.ndarray, position: int, out: np.ndarray) -> int:
    """Fill `out` from `data[position:]`. Return the position reached, or -1 for a bad varint."""
    for index in range(len(out)):
        value, shift = np.uint64(0), 0
        while True:
            if position >= len(data) or shift > 63:
                return -1
            byte = data[position]
            position += 1
            value |= np.uint64(byte & 0x7F) << np.uint64(shift)
            shift += 7
            if byte < 0x80:
                break
        out[index] = value
    return position


@numba.njit(cache=True, nogil=True)
def _encode_varints(values: np.ndarray) -> np.ndarray:
    out = np.empty(10 * len(values), np.uint8)
    size = 0
    for value in values:
        while value >= np.uint64(0x80):
            out[size] = value & np.uint64(0x7F) | np.uint64(0x80)
            value >>= np.uint64(7)
            size += 1
        out[size] = value
        size += 1
    return out[:size]


@numba.njit(cache=True, nogil=True)
def _walk_strings(data: np.ndarray, position: int, stop: int, out: np.ndarray) -> int:
    """Count a list's byte strings, noting in `out` as many as fit. Return -1 for a bad list."""
    count = 0
    length = np.empty(1, np.uint64)
    while position < stop:
        if data[position] != _FIRST_FIELD:
            return -1
        position = decode_varints(data, position + 1, length)
        if position < 0 or position > stop or length[0] > np.uint64(stop - position):
            return -1
        if count < len(out):
            out[count, 0], out[count, 1] = position, length[0]
        position += int(np.int64(length[0]))
        count += 1
    return count
