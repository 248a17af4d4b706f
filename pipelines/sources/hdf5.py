"""HDF5 files, local or remote."""

import functools
import math
import mmap
import os
from typing import Any, ClassVar

import h5py
import numpy as np

from pipelines.sources.reader import Column, Reader, natural_order

_LEAST_MAPPED_ROW_BYTES = 1 << 14


class Hdf5Reader(Reader):
    patterns: ClassVar[tuple[str, ...]] = ("*.hdf5", "*.h5", "*.hdf")

    @functools.cached_property
    def file(self) -> h5py.File:
        # A Python file object works anywhere, but HDF5 reads a local path faster by itself.
        if isinstance(self.path, os.PathLike):
            return self.resources.enter_context(h5py.File(self.path, "r", locking=False))
        return self.resources.enter_context(
            h5py.File(self.resources.enter_context(self.path.open("rb")), "r")
        )


def arrays(node: Any, prefix: str = "") -> dict[str, Column]:
    """Every array below a group by its path, leaving out scalars. A lone array has no name."""
    if isinstance(node, h5py.Dataset):
        return {prefix.rstrip("/"): _fastest(node)} if node.shape else {}
    columns: dict[str, Column] = {}
    for name in sorted(node or (), key=natural_order):
        columns |= arrays(node[name], f"{prefix}{name}/")
    return columns


def _fastest(dataset: h5py.Dataset) -> Column:
    if (
        dataset.ndim > 2
        and dataset.dtype.kind in "uf"
        and dataset.dtype.itemsize * math.prod(dataset.shape[1:]) >= _LEAST_MAPPED_ROW_BYTES
        and dataset.id.get_storage_size() == dataset.nbytes
        and dataset.id.get_offset() is not None
        and h5py.h5i.get_file_id(dataset.id).get_access_plist().get_driver() == h5py.h5fd.SEC2
    ):
        return _MappedFrames(dataset)
    return dataset


class _MappedFrames:
    """Uncompressed frames in a local file. HDF5 would copy them, under a lock that stalls threads."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.shape, self.dtype, self.ndim = dataset.shape, dataset.dtype, dataset.ndim
        self._file, self._offset = h5py.h5i.get_file_id(dataset.id), dataset.id.get_offset()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        shape = (max(0, stop - start), *self.shape[1:])
        if not shape[0]:
            return np.empty(shape, self.dtype)
        row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        page, skip = divmod(self._offset + start * row_bytes, mmap.ALLOCATIONGRANULARITY)
        mapped = mmap.mmap(
            self._file.get_vfd_handle(),
            skip + shape[0] * row_bytes,
            mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0),  # one fault for the whole block
            mmap.PROT_READ,
            offset=page * mmap.ALLOCATIONGRANULARITY,
        )
        return np.ndarray(shape, self.dtype, mapped, skip)
