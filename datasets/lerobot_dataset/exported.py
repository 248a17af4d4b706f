"""A dataset that `trackway export` wrote, with the fields and the final steps that it came from."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from pipelines.sources import Episode, Frames, Numbers
from pipelines.sources.exported import (
    DONE,
    FINAL_STEPS,
    HAS_FINAL_STEP,
    TRUNCATED,
    Layout,
)
from trackway.data.images.frames import decode
from trackway.data.storage.schema import OBSERVATION, TIMESTAMP

from . import features, files
from .meta import Listed, Meta
from .rows import scalars


class Exported:
    def __init__(self, meta: Meta, layout: Layout) -> None:
        self._meta, self._layout = meta, layout
        self._final_steps = functools.lru_cache(1)(self._read_final_steps)

    def restore(
        self,
        plain: Episode,
        columns: dict[str, Any],
        episode: Listed,
        rows: pa.Table,
        warnings: list[str],
    ) -> Episode:
        """`plain` is what any LeRobot dataset would give, and `columns` has each feature's."""
        layout, final = self._layout, self._final_step(episode, rows, warnings)
        steps, names, source_names = {}, {}, {}
        for key, placed in layout.steps.items():
            if (name := placed.feature) in columns:
                steps[key] = self._restored(name, columns.pop(name), final, placed.shape)
                source_names[key.removeprefix(OBSERVATION)] = name
                if not isinstance(steps[key], Frames):
                    names[key] = features.value_names(self._meta.features[name])
        observation = {
            key.removeprefix(OBSERVATION): steps.pop(key)
            for key in list(steps)
            if key.startswith(OBSERVATION)
        }
        action, reward, discount = (steps.pop(k, None) for k in ("action", "reward", "discount"))
        timestamps = steps.pop(TIMESTAMP, None) if layout.has_timestamps else None
        repeated = {*layout.joined, DONE, TRUNCATED, TIMESTAMP}
        return Episode(
            observation,
            action,
            None if plain.reward is None else reward,  # The settings may exclude it.
            terminated=plain.terminated,
            has_final_observation=final is not None,
            includes_filler=final is not None,
            discount=discount,
            language_instruction=plain.language_instruction if layout.has_instructions else None,
            extra={name: c for name, c in columns.items() if name not in repeated} | steps,
            metadata=dict(self._metadata(episode)),
            source_names=source_names,
            fps=plain.fps,
            timestamps=timestamps,
            names={key.removeprefix(OBSERVATION): n for key, n in names.items() if n},
            not_stored=plain.not_stored,
            warnings=warnings,
        )

    def _metadata(self, episode: Listed) -> Iterator[tuple[str, Any]]:
        for name, dtype in self._layout.episode.items():
            if (value := episode.get(name)) is not None:
                value = value if dtype == "string" else np.array(value, dtype)
                yield name.removeprefix("episode_metadata/"), value

    def _restored(
        self, name: str, column: Any, final: pa.Table | None, shape: tuple[int, ...]
    ) -> Any:
        feature = self._meta.features[name]
        if isinstance(column, Frames):
            if final is None:
                return column
            last = final[name][0].as_py()["bytes"]
            # A video's frames are encoded afresh, and the last must become the same kind of image.
            if feature["dtype"] == "video":
                last = decode(np.frombuffer(last, np.uint8))
            return Frames(column.count + 1, lambda: itertools.chain(column.read(), [last]))
        parts = [column, *([] if final is None else [features.column(final, name, feature, [])])]
        values = np.concatenate([part[:] for part in parts])
        values = values.reshape(len(values), *shape)
        return Numbers(values) if values.ndim > 2 else values

    def _final_step(self, episode: Listed, rows: pa.Table, warnings: list[str]) -> pa.Table | None:
        if not episode.get(HAS_FINAL_STEP):
            return None
        table, places = self._final_steps(self._meta.data_file(episode))
        index = scalars(rows, "index")
        # Another tool may have cut or renumbered the rows since.
        place = None if index is None else places.get((episode["episode_index"], index[-1] + 1))
        if table is None or place is None:
            warnings.append(f"Its final observation is not in {FINAL_STEPS}/, and is not stored")
            return None
        return table[place : place + 1]

    def _read_final_steps(self, data_file: str) -> tuple[pa.Table | None, Mapping[Any, int]]:
        path = self._meta.root / FINAL_STEPS / data_file.removeprefix("data/")
        if not path.exists():
            return None, {}
        table = files.table(path)
        owners = zip(table["episode_index"].to_pylist(), table["index"].to_pylist(), strict=True)
        return table, {owner: place for place, owner in enumerate(owners)}
