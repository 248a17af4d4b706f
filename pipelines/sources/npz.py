"""The arrays of an .npz file or a folder of .npy files, read by rows and never unpickled."""

import contextlib
import functools
import math
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from pipelines.sources.columns import BLOCK_BYTES
from pipelines.sources.notes import Notes, unread
from pipelines.sources.reader import BadSource
from trackway.data.storage.records import refuse_lfs_pointer
from trackway.files import AnyPath


def open_npz(path: AnyPath, resources: contextlib.ExitStack) -> dict[str, "Member"]:
    return npz_contents(path, resources)[0]


def npz_contents(
    path: AnyPath, resources: contextlib.ExitStack
) -> tuple[dict[str, "Member"], Notes]:
    """The arrays by their names, and everything else as notes."""
    archive = resources.enter_context(zipfile.ZipFile(resources.enter_context(path.open("rb"))))
    members = {
        name.removesuffix(".npy"): Member(
            name, resources.enter_context(archive.open(name)), resources
        )
        for name in archive.namelist()
        if name.endswith(".npy")
    }
    arrays, notes = _apart(members)
    others = (name for name in archive.namelist() if not name.endswith((".npy", "/")))
    return arrays, notes | dict.fromkeys(others, unread)


def npy_contents(
    folder: AnyPath, names: Iterable[str], resources: contextlib.ExitStack
) -> tuple[dict[str, "Member"], Notes]:
    """As `npz_contents`, for some .npy files below a folder."""
    members: dict[str, Member] = {}
    for name in names:
        stream = resources.enter_context((folder / name).open("rb"))
        try:
            members[name.removesuffix(".npy")] = _File(name, stream, resources)
        except ValueError as error:
            refuse_lfs_pointer(folder / name)
            raise BadSource(f"It is no sound .npy file ({error}). Copy it again", name) from error
    return _apart(members)


def _apart(members: Mapping[str, "Member"]) -> tuple[dict[str, "Member"], Notes]:
    scalars: Notes = {
        name: functools.cache(member.scalar) for name, member in members.items() if not member.shape
    }
    return {name: member for name, member in members.items() if member.shape}, scalars


class Member:
    """A zip member can only be read from its start, so what has been read is kept on disk."""

    def __init__(self, name: str, stream: IO[bytes], resources: contextlib.ExitStack) -> None:
        self._name, self._stream = name.removesuffix(".npy"), stream
        first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        self.shape, self._is_transposed, self.dtype = read_header(stream)
        self._copy = resources.enter_context(tempfile.SpooledTemporaryFile(BLOCK_BYTES))  # noqa: SIM115
        self._copied = 0

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self.dtype.hasobject:
            raise BadSource(
                "It holds pickled Python objects, which are never loaded. Save plain arrays",
                self._name,
            )
        start, stop, _ = rows.indices(self.shape[0])
        count, width = max(0, stop - start), math.prod(self.shape[1:])
        if not self._is_transposed:
            return self._values(start * width, count * width).reshape(count, *self.shape[1:])
        columns = [self._values(column * self.shape[0] + start, count) for column in range(width)]
        return np.stack(columns).reshape(*self.shape[:0:-1], count).T

    def scalar(self) -> Any:
        return None if self.dtype.hasobject or not self.dtype.itemsize else self._values(0, 1)[0]

    def _values(self, first: int, count: int) -> np.ndarray:
        size = self.dtype.itemsize
        self._copy.seek(self._copied)
        while self._copied < (first + count) * size:
            data = self._stream.read(BLOCK_BYTES)
            if not data:
                raise BadSource("The array is truncated. Copy the file again", self._name)
            self._copied += self._copy.write(data)
        self._copy.seek(first * size)
        return np.frombuffer(self._copy.read(count * size), self.dtype)


class _File(Member):
    """A file can be read anywhere, and needs no copy."""

    def __init__(self, name: str, stream: IO[bytes], resources: contextlib.ExitStack) -> None:
        super().__init__(name, stream, resources)
        self._start = stream.tell()

    def _values(self, first: int, count: int) -> np.ndarray:
        size = self.dtype.itemsize
        self._stream.seek(self._start + first * size)
        data = self._stream.read(count * size)
        if len(data) < count * size:
            raise BadSource("The array is truncated. Copy the file again", self._name)
        return np.frombuffer(data, self.dtype)
