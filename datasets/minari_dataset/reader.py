"""Minari: T + 1 observations for T actions, in one HDF5 file or a folder of Arrow per episode."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipelines.sources import BadSource, Entry, Episode, Frames, hdf5
from pipelines.sources.flat import group
from pipelines.sources.notes import Notes, annotate, from_values, read_settings, stated_rate, unread
from pipelines.sources.reader import Column, natural_order
from trackway.buckets import files_under
from trackway.data.storage.records import refuse_lfs_pointer

_PER_ACTION = ("actions", "rewards", "terminations", "truncations")


class MinariReader(hdf5.Hdf5Reader):
    patterns = ("main_data.hdf5",)
    markers = ("0/metadata.json",)

    @functools.cached_property
    def _is_arrow(self) -> bool:
        return self.path.is_dir()

    @functools.cached_property
    def _metadata(self) -> Mapping[str, Any]:
        path = (self.path if self._is_arrow else self.path.parent) / "metadata.json"
        return read_settings(path) if self._is_arrow or path.exists() else self.file.attrs

    @functools.cached_property
    def _notes(self) -> Notes:
        notes = {} if self._is_arrow else hdf5.beside(self.file, self._names())
        return notes | {"metadata.json": unread} if isinstance(self._metadata, dict) else notes

    @functools.cached_property
    def _fps(self) -> float | None:
        """From the environment's arguments, which few environments take."""
        spec = json.loads(self._metadata.get("env_spec") or "{}")
        return stated_rate(self._metadata) or stated_rate(
            {k: v for k, v in (spec.get("kwargs") or {}).items() if k.startswith("control_")}
        )

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each Box, which Arrow flattens and JPEG hides."""
        spaces = {
            f"{role}s": self._metadata.get(f"{role}_space", "{}")
            for role in ("observation", "action")
        }
        return {k: v for name, text in spaces.items() for k, v in _boxes(json.loads(text), name)}

    def recognises(self) -> bool:
        if self._is_arrow:
            return "observation_space" in self._metadata
        return any(name.startswith("episode_") for name in self.file)

    def entries(self) -> Iterator[Entry]:
        names = self._names()
        if (total := self._metadata.get("total_episodes", len(names))) != len(names):
            self.warnings.append(
                f"Its metadata counts {total} episodes, and it holds {len(names)}."
            )
        if self._is_arrow:
            return map(Entry, names)
        names = self.distinct(self.file, names)
        return (Entry(n, hdf5.member(self.file, n).attrs.get("total_steps")) for n in names)

    def read(self, name: str) -> Episode:
        if self._is_arrow:
            path = self.path / name / "metadata.json"
            arrays = self._read_arrow(name)
            notes = from_values(read_settings(path) if path.exists() else {})
        else:
            arrays, notes = hdf5.contents(self.file[name])
            # Tuple members get the names that Arrow gives them.
            arrays = {re.sub(r"/_index_(\d+)", r"/\1", k): v for k, v in arrays.items()}
        for key in arrays.keys() & self._shapes.keys():
            arrays[key] = _restore(arrays[key], self._shapes[key])
        names = group(arrays, "observations")
        observation = {field: arrays.pop(key) for field, key in names.items()}
        action = {
            key: arrays.pop(key)
            for key in sorted(group(arrays, "actions").values(), key=natural_order)
        }
        terminations = arrays.pop("terminations")
        arrays.pop("truncations", None)
        episode = Episode(
            observation,
            action,
            arrays.pop("rewards"),
            terminated=len(terminations) > 0 and bool(terminations[-1].any()),
            has_final_observation=True,
            extra=arrays,
            source_names={"reward": "rewards", **names},
            fps=self._fps,
        )
        # These repeat what the steps say.
        notes = {k: v for k, v in notes.items() if not re.fullmatch("id|total_steps|rewards_.*", k)}
        return annotate(episode, self._notes | notes, self.request)

    def _names(self) -> list[str]:
        if self._is_arrow:
            return sorted(
                (path.name for path in self.path.iterdir() if path.name.isdigit()), key=int
            )
        return [name for name in self.file if name.startswith("episode_")]

    def _read_arrow(self, name: str) -> dict[str, Column]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from pipelines.sources.arrow import to_array

        parts = []
        names = [file for file in files_under(self.path / name) if file.startswith("part-")]
        for path in (self.path / name / file for file in sorted(names, key=natural_order)):
            refuse_lfs_pointer(path)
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
