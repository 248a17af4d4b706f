"""Measures stored fields as the loader would, so that it need not."""

import dataclasses
import logging
from collections.abc import Mapping

import numpy as np

from trackway.data import windows
from trackway.data.stats.statistics import Accumulator, Statistics, delta_key
from trackway.data.storage import examples
from trackway.data.storage.indexer import Located
from trackway.data.storage.manifest import Manifest
from trackway.data.storage.schema import OBSERVATION, Schema
from trackway.files import AnyPath

log = logging.getLogger("trackway.index")

# A wider field is a picture stored as a tensor. Its statistics would add megabytes to every load.
MAX_WIDTH = 1 << 15
_BOOKKEEPING = ("is_first", "is_last", "is_terminal", "discount")
_UNUSABLE = "unusable/"


@dataclasses.dataclass(frozen=True)
class Measures:
    """The step fields to measure, and the deltas that a converted dataset's statistics hold."""

    keys: list[str]
    delta_fields: list[str]
    scales: list[int]


def choose_measures(folder: AnyPath, schema: Schema) -> Measures:
    """What the converter measured, or else any field that a config may take as state or action."""
    numeric = {key: field for key, field in sorted(schema.steps.items()) if field.is_numeric}
    if not schema.is_converted:
        keys = [k for k, f in numeric.items() if f.size <= MAX_WIDTH and k not in _BOOKKEEPING]
        return Measures(keys, [], [])
    manifest = Manifest(folder)
    keys = [key for key in numeric if key.startswith(OBSERVATION) or key in ("action", "reward")]
    scales = manifest.get("settings", {}).get("scales") or []
    return Measures(keys, list(manifest.get("delta_fields", ())), list(scales))


class ShardMeasurer:
    """Measures one shard, a record at a time."""

    def __init__(self, schema: Schema, measures: Measures) -> None:
        self._schema, self._measures = schema, measures
        self._accumulator = Accumulator()
        self._unusable: dict[str, int] = {}  # key -> the first episode whose values are not numbers

    def add(self, record: bytes, located: Located) -> None:
        """Observations count the final step, and every other field leaves a filler out."""
        for key in self._measures.keys:
            span, field = located.spans[f"steps/{key}"], self._schema.steps[key]
            try:
                values = np.asarray(examples.decode_column(record, span, field))
            except examples.MalformedRecord:  # The index is still of use for the other fields.
                self._unusable.setdefault(key, located.episode_id)
                continue
            is_observed = f"{key}/".startswith(OBSERVATION)
            real = values if is_observed else values[: len(values) - located.has_filler]
            self._add(key, real, located)
            name, scales = key.removeprefix(OBSERVATION), self._measures.scales
            if is_observed and scales and name in self._measures.delta_fields:
                deltas, mask = windows.episode_deltas(values.reshape(-1, field.size), scales)
                for column, scale in enumerate(scales):
                    self._add(delta_key(scale, name), deltas[mask[:, column], column], located)

    def arrays(self) -> dict[str, np.ndarray]:
        """For `SplitMeasurer.add`."""
        unusable = {_UNUSABLE + key: np.array(number) for key, number in self._unusable.items()}
        return self._accumulator.export() | unusable

    def _add(self, key: str, values: np.ndarray, located: Located) -> None:
        if not np.isfinite(values).all():
            self._unusable.setdefault(key, located.episode_id)
        if key not in self._unusable:
            self._accumulator.add(key, values)


class SplitMeasurer:
    """Joins the shards' measurements."""

    def __init__(self) -> None:
        self._accumulator = Accumulator()
        self._unusable: dict[str, int] = {}

    def add(self, arrays: Mapping[str, np.ndarray], id_offset: int) -> None:
        """`id_offset` turns the shard's numbers for its episodes into their ids."""
        with np.errstate(over="ignore", invalid="ignore"):
            self._accumulator.merge(arrays)
        for name in arrays:
            if name.startswith(_UNUSABLE):
                key = name.removeprefix(_UNUSABLE)
                self._unusable.setdefault(key, int(arrays[name]) + id_offset)

    def result(self) -> Statistics:
        """A field with a NaN is left out: given its other values' statistics, a loader would serve it."""
        for key, episode_id in sorted(self._unusable.items()):
            log.warning(
                "%s is not measured, because it is non-finite or unreadable in episode %d, and "
                "perhaps in later ones. To train on it, add those to the dataset's `exclude`.",
                *(key, episode_id),
            )
        return {
            key: entry
            for key, entry in self._accumulator.result().items()
            # Squares of the largest float64 values overflow.
            if key not in self._unusable and np.isfinite([entry["mean"], entry["std"]]).all()
        }
