"""TFRecord framing: a length, its checksum, the record, and the record's checksum."""

import struct
from collections.abc import Iterator
from typing import IO

import google_crc32c
import numpy as np

from trackway.data.storage.pieces import Record, windows
from trackway.errors import TrackwayError
from trackway.files import AnyPath

HEADER_BYTES = 12
FOOTER_BYTES = 4

_LFS_POINTER = b"version https://git-lfs"


def checksum(data: bytes) -> int:
    """CRC32C, masked as TFRecord stores it."""
    return _masked(google_crc32c.value(data))


def _masked(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def unmasked(checksums: np.ndarray) -> np.ndarray:
    """The plain CRC32C behind each of TFRecord's checksums, as uint32."""
    rotated = checksums - np.uint32(0xA282EAD8)
    return (rotated << 15) | (rotated >> 17)


def write_record(file: IO[bytes], record: Record) -> int:
    """Append one record and return its checksum."""
    length, crc = struct.pack("<Q", len(record)), 0
    file.write(length + struct.pack("<I", checksum(length)))
    for window in windows(record):
        file.write(window)
        crc = google_crc32c.extend(crc, window)
    file.write(struct.pack("<I", _masked(crc)))
    return _masked(crc)


def find_records(file: IO[bytes], path: AnyPath, position: int = 0) -> Iterator[tuple[int, int]]:
    """Yield the (offset, length) of each record from `position` on, reading only the headers."""
    size = file.seek(0, 2)
    while position < size:
        file.seek(position)
        header = file.read(HEADER_BYTES)
        if len(header) < HEADER_BYTES:
            raise damaged(path, f"it ends inside the record at byte {position}")
        length, crc = struct.unpack("<QI", header)
        if checksum(header[:8]) != crc:
            refuse_lfs_pointer(path)
            raise damaged(path, f"the record header at byte {position} fails its checksum")
        end = position + HEADER_BYTES + length + FOOTER_BYTES
        if end > size:
            raise damaged(path, f"it is truncated inside the record at byte {position}")
        yield position + HEADER_BYTES, length
        position = end


def read_record(file: IO[bytes], path: AnyPath, offset: int, length: int) -> tuple[bytes, int]:
    """Return a record and its checksum, having verified it."""
    file.seek(offset)
    record = file.read(length)
    crc = checksum(record)
    if file.read(FOOTER_BYTES) != struct.pack("<I", crc):
        raise damaged(path, f"the record at byte {offset - HEADER_BYTES} fails its checksum")
    return record, crc


def damaged(path: object, cause: str) -> TrackwayError:
    return TrackwayError(f"{path} is damaged: {cause}. Copy or download it again.")


def refuse_lfs_pointer(path: AnyPath) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise TrackwayError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
