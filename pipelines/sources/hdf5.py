"""HDF5 files, local or remote."""

import functools
import math
import mmap
import os
from collections.abc import Iterable
from typing import Any, ClassVar

import h5py
import numpy as np

from pipelines.sources.notes import Notes, from_array, from_values, unread
from pipelines.sources.reader import BadSource, Column, Reader, natural_order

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

    def distinct(self, group: h5py.Group, names: Iterable[str]) -> list[str]:
        """Episodes' names in natural order, without those that are links to another of them."""
        names = sorted(names, key=natural_order)
        first: dict[Any, str] = {}
        links = {name: group.get(name, getlink=True) for name in names}
        doubles = set()
        for name in sorted(names, key=lambda name: not isinstance(links[name], h5py.HardLink)):
            # A broken link stays, to be refused as its episode is read.
            if (node := group.get(name)) is not None:
                identity = node.id
                if first.setdefault(identity, name) != name:
                    doubles.add(name)
                    self.warnings.append(
                        f"{name} is a link to {first[identity]}, which is read once."
                    )
        return [name for name in names if name not in doubles]


def arrays(node: Any, prefix: str = "") -> dict[str, Column]:
    """Every array below a group by its path, leaving out scalars. A lone array has no name."""
    return contents(node, prefix)[0]


def contents(node: Any, prefix: str = "") -> tuple[dict[str, Column], Notes]:
    """Every array below a group by its path, and every attribute and scalar as a note."""
    columns: dict[str, Column] = {}
    notes: Notes = {}

    def visit(node: Any, prefix: str, above: tuple[h5py.Group, ...]) -> None:
        if h5py.h5a.get_num_attrs(node.id):
            notes.update(from_values(node.attrs, prefix))
        if isinstance(node, h5py.Dataset) and node.shape:
            columns[prefix.rstrip("/")] = _fastest(node)
        elif isinstance(node, h5py.Dataset):
            notes[prefix.rstrip("/")] = functools.partial(node.__getitem__, ())
        elif isinstance(node, h5py.Group) and node not in above:  # A link may lead back up.
            for name in sorted(node, key=natural_order):
                visit(member(node, name), f"{prefix}{name}/", (*above, node))

    if node is not None:
        visit(node, prefix, ())
    return columns, notes


def flat_contents(group: h5py.Group) -> tuple[dict[str, Column], Notes]:
    """As `contents`. What lies under `metadata/` is a note, whatever its length."""
    columns, notes = contents(group)
    for name in [name for name in columns if name.startswith("metadata/")]:
        notes[name] = from_array(columns.pop(name))
    return columns, {name: functools.cache(read) for name, read in notes.items()}


def beside(group: h5py.Group, taken: Iterable[str], prefix: str = "") -> Notes:
    """Notes for a group's attributes and for its members but `taken`, which hold the episodes."""
    notes = from_values(group.attrs, prefix)
    for name in sorted(set(group) - set(taken), key=natural_order):
        node = group.get(name)
        if isinstance(node, h5py.Dataset) or (node and name in ("meta", "metadata")):
            columns, inside = contents(node, f"{prefix}{name}/")
            notes |= inside | {key: from_array(array) for key, array in columns.items()}
        else:
            notes[f"{prefix}{name}"] = unread
    return {name: functools.cache(read) for name, read in notes.items()}


def member(group: h5py.Group, name: str) -> Any:
    """`group[name]`, with the cause if that is a link which leads nowhere."""
    try:
        return group[name]
    except KeyError:
        link = group.get(name, getlink=True)
        if not isinstance(link, h5py.SoftLink | h5py.ExternalLink):
            raise
    where = f" in {link.filename}" if isinstance(link, h5py.ExternalLink) else ""
    raise BadSource(
        f"It is a link to {link.path}{where}, which is missing. Restore that, or remove the link",
        f"{group.name}/{name}".lstrip("/"),
    )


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
