"""HDF5 files, local or remote."""

import functools
import os
from typing import Any, ClassVar

import h5py

from pipelines.sources.reader import Reader, natural_order


class Hdf5Reader(Reader):
    patterns: ClassVar[tuple[str, ...]] = ("*.hdf5", "*.h5", "*.hdf")
    mostly_native = True

    @functools.cached_property
    def file(self) -> h5py.File:
        # A Python file object works anywhere, but HDF5 reads a local path faster by itself.
        if isinstance(self.path, os.PathLike):
            return self.resources.enter_context(h5py.File(self.path, "r", locking=False))
        return self.resources.enter_context(
            h5py.File(self.resources.enter_context(self.path.open("rb")), "r")
        )


def arrays(node: Any, prefix: str = "") -> dict[str, h5py.Dataset]:
    """Every array below a group by its path, leaving out scalars. A lone array has no name."""
    if isinstance(node, h5py.Dataset):
        return {prefix.rstrip("/"): node} if node.shape else {}
    found: dict[str, h5py.Dataset] = {}
    for name in sorted(node or (), key=natural_order):
        found |= arrays(node[name], f"{prefix}{name}/")
    return found
