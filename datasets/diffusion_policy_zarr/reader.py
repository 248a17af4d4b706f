"""Diffusion Policy zarr: arrays under `data/`, cut at `meta/episode_ends`."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from pipelines.sources import BadSource, flat
from trackway.buckets import copy_file

_ENDS = "meta/episode_ends"


class ZarrReader(flat.FlatReader):
    patterns = ("*.zarr.zip",)
    markers = (f"{_ENDS}/.zarray", f"{_ENDS}/zarr.json")

    @functools.cached_property
    def _root(self) -> Any:
        import zarr  # Slow to import, and detecting another format does not need it.

        if not self.path.name.lower().endswith(".zip"):
            return zarr.open_group(str(self.path), mode="r")
        if isinstance(self.path, Path):
            local = self.path
        else:  # Zarr opens a zip file by its local name alone.
            local = Path(self.resources.enter_context(tempfile.TemporaryDirectory()), "copy.zip")
            copy_file(self.path, local)
        return zarr.open_group(self.resources.enter_context(zarr.storage.ZipStore(local)), mode="r")

    def describe(self) -> flat.Table:
        try:
            members = self._root["data"].members(max_depth=None)
            arrays = {
                name: array
                for name, array in sorted(members, key=lambda m: m[0])
                if getattr(array, "shape", ())
            }
        except (KeyError, ValueError) as error:
            raise BadSource(
                f"Its arrays under data/ cannot be opened ({error}). If they use a codec such as "
                "JPEG 2000, save them again with Blosc"
            ) from error
        ends = np.asarray(self._root[_ENDS][:], np.int64)
        if (np.diff(ends, prepend=0) < 0).any():
            raise BadSource(
                "Its ends must be cumulative, and so never fall. Repair the file", _ENDS
            )
        for name, array in arrays.items():
            # Zarr omits chunks that are all zeros, so an absent one need not be a fault.
            if absent := array.nchunks - array.nchunks_initialized:
                self.warnings.append(
                    f"{name} lacks {absent} of its {array.nchunks} chunks, which read as "
                    f"{array.fill_value}. If that is not their value, copy the store again."
                )
        if self.path.name == "replay_buffer.zarr" and (self.path.parent / "videos").exists():
            self.warnings.append(
                "The MP4 files in videos/ are not read: only the numbers are stored."
            )
        action, reward = (name if name in arrays else None for name in ("action", "reward"))
        observation = {name: name for name in arrays if name not in (action, reward)}
        return flat.Table(arrays, observation, ends, action, reward)
