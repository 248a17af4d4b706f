"""Minari: T + 1 observations for T actions, in one HDF5 file or a folder of Arrow per episode."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipelines.sources import BadSource, Entry, Episode, Frames, hdf5
from pipelines.sources.flat import group
from pipelines.sources.reader import Column, natural_order
from trackway.buckets import files_under
from trackway.files import read_json

_PER_ACTION = ("actions", "rewards", "terminations", "truncations")


class MinariReader(hdf5.Hdf5Reader):
    patterns = ("main_data.hdf5",)
    markers = ("0/metadata.json",)

    @functools.cached_property
    def _is_arrow(self) -> bool:
        return self.path.is_dir()

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each Box, which Arrow flattens and JPEG hides."""
        path = (self.path if self._is_arrow else self.path.parent) / "metadata.json"
        metadata = read_json(path) if self._is_arrow or path.exists() else self.file.attrs
        spaces = {
            f"{role}s": metadata.get(f"{role}_space", "{}") for role in ("observation", "action")
        }
        return {k: v for name, text in spaces.items() for k, v in _boxes(json.loads(text), name)}

    def recognises(self) -> bool:
        if self._is_arrow:
            return "observation_space" in read_json(self.path / "metadata.json")
        return any(name.startswith("episode_") for name in self.file)

    def entries(self) -> Iterator[Entry]:
        if self._is_arrow:
            names = [path.name for path in self.path.iterdir() if path.name.isdigit()]
            return map(Entry, sorted(names, key=int))
        names = sorted(
            (name for name in self.file if name.startswith("episode_")), key=natural_order
        )
        return (Entry(name, self.file[name].attrs.get("total_steps")) for name in names)

    def read(self, name: str) -> Episode:
        arrays = self._read_arrow(name) if self._is_arrow else self._read_hdf5(name)
        for key in arrays.keys() & self._shapes.keys():
            arrays[key] = _restore(arrays[key], self._shapes[key])
        names = group(arrays, "observations")
        if "state" in names and isinstance(arrays[names["state"]], Frames):
            names = {"image": names["state"]}
        observation = {field: arrays.pop(key) for field, key in names.items()}
        action = {
            key: arrays.pop(key)
            for key in sorted(group(arrays, "actions").values(), key=natural_order)
        }
        terminations = arrays.pop("terminations")
        arrays.pop("truncations", None)
        return Episode(
            observation,
            action,
            arrays.pop("rewards"),
            terminated=len(terminations) > 0 and bool(terminations[-1].any()),
            has_final_observation=True,
            extra=arrays,
            source_names={"reward": "rewards", **names},
        )

    def _read_hdf5(self, name: str) -> dict[str, Column]:
        # Tuple members get the names that Arrow gives them.
        return {
            re.sub(r"/_index_(\d+)", r"/\1", k): v for k, v in hdf5.arrays(self.file[name]).items()
        }

    def _read_arrow(self, name: str) -> dict[str, Column]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from pipelines.sources.arrow import to_array

        parts = []
        names = [file for file in files_under(self.path / name) if file.startswith("part-")]
        for path in (self.path / name / file for file in sorted(names, key=natural_order)):
            with path.open("rb") as file:
                is_parquet = path.suffix == ".parquet"
                parts.append(
                    pq.ParquetFile(file).read() if is_parquet else pa.ipc.open_file(file).read_all()
                )
        if not parts:
            raise BadSource("Its folder holds no Arrow or Parquet file. Copy it again")
        table = pa.concat_tables(parts)
        pending, arrays = {key: table[key].combine_chunks() for key in table.column_names}, {}
        while pending:
            key, column = pending.popitem()
            if isinstance(column, pa.StructArray):
                pending |= {
                    f"{key}/{field.name}": column.field(field.name) for field in column.type
                }
            else:  # Every column has T + 1 rows, and the last is padding where T belong.
                arrays[key] = to_array(
                    column[:-1] if key.split("/")[0] in _PER_ACTION else column, key
                )
        return dict(sorted(arrays.items(), key=lambda item: natural_order(item[0])))


def _boxes(space: dict[str, Any], key: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    members = space.get("subspaces", {})
    for name, member in members.items() if isinstance(members, dict) else enumerate(members):
        yield from _boxes(member, f"{key}/{name}")
    if space.get("type") == "Box":
        yield key, tuple(space["shape"])


def _restore(column: Column, shape: tuple[int, ...]) -> Column:
    if column.shape[1:] == shape:
        return column
    if isinstance(column, np.ndarray) and column.dtype != object:
        return column.reshape(len(column), *shape)
    if len(shape) < 2:
        return column
    return Frames(len(column), lambda: (bytes(column[step]) for step in range(len(column))))
