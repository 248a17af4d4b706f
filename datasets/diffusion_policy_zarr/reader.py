"""Diffusion Policy zarr: arrays under `data/`, cut at `meta/episode_ends`."""

import functools
from typing import Any

import numpy as np

from pipelines.sources import BadSource, flat

_ENDS = "meta/episode_ends"


class ZarrReader(flat.FlatReader):
    patterns = ("*.zarr.zip",)
    markers = (f"{_ENDS}/.zarray", f"{_ENDS}/zarr.json")

    @functools.cached_property
    def _root(self) -> Any:
        import zarr  # Slow to import, and detecting another format does not need it.
        from fsspec.implementations.zip import ZipFileSystem

        store: Any = str(self.path)
        if self.path.name.lower().endswith(".zip"):
            archive = ZipFileSystem(
                self.resources.enter_context(self.path.open("rb")), skip_instance_cache=True
            )
            self.resources.callback(archive.close)
            store = zarr.storage.FsspecStore.from_mapper(archive.get_mapper(), read_only=True)
        return zarr.open_group(store, mode="r")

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
        if self.path.name == "replay_buffer.zarr" and (self.path.parent / "videos").exists():
            self.warnings.append(
                "The MP4 files in videos/ are not read: only the numbers are stored."
            )
        action, reward = (name if name in arrays else None for name in ("action", "reward"))
        observation = {name: name for name in arrays if name not in (action, reward)}
        return flat.Table(arrays, observation, ends, action, reward)
