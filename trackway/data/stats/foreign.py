"""The statistics files of Octo, OpenVLA and openpi, whose vectors span a whole state or action."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from trackway.data.config import Mode
from trackway.data.stats.normalization import OCTO_EPSILON, OPENPI_EPSILON
from trackway.errors import TrackwayError

FormatName = Literal["octo", "openvla", "openpi"]

# A quantity, as `quantities` names it, or "mask" -> float64 [D].
Vectors = dict[str, np.ndarray]


class Format(NamedTuple):
    file: str
    groups: dict[str, str]  # our "state" and "action", and its keys for them
    keys: dict[str, str]  # likewise for each quantity that it holds
    epsilon: float  # what its reader adds to a deviation
    modes: tuple[Mode, ...]  # those that its reader can repeat


_MOMENTS = {"mean": "mean", "std": "std"}
_MASKED = _MOMENTS | {"min": "min", "max": "max", "mask": "mask"}
FORMATS: dict[str, Format] = {
    "octo": Format(
        "dataset_statistics.json",
        {"action": "action", "state": "proprio"},
        _MASKED | {"q01": "p01", "q99": "p99"},
        OCTO_EPSILON,
        ("none", "gaussian", "bounds_q99"),
    ),
    "openvla": Format(
        "dataset_statistics.json",
        {"action": "action", "state": "proprio"},
        _MASKED | {"q01": "q01", "q99": "q99"},
        OCTO_EPSILON,
        ("none", "gaussian", "bounds", "bounds_q99"),
    ),
    "openpi": Format(
        "norm_stats.json",
        {"state": "state", "action": "actions"},
        _MOMENTS | {"q01": "q01", "q99": "q99"},
        OPENPI_EPSILON,
        ("none", "gaussian", "quantile_unclipped"),
    ),
}


@dataclasses.dataclass(frozen=True)
class ForeignStatistics:
    """One dataset's part of a file. Only the groups that are asked for need to be sound."""

    format: Format
    content: Mapping[str, Any]

    def vectors(self, group: str) -> Vectors:
        """Of the "state" or the "action". Empty if it has none."""
        name = self.format.groups[group]
        if not (part := self.content.get(name)):
            return {}
        try:
            vectors = {
                quantity: np.array(part[key], np.float64, ndmin=1)
                for quantity, key in self.format.keys.items()
                if quantity in _MOMENTS or part.get(key) is not None
            }
        except (KeyError, TypeError, ValueError):
            vectors = {}
        if {values.shape for values in vectors.values()} != {(np.size(vectors.get("mean", 0)),)}:
            raise TrackwayError(
                f"its '{name}' needs a mean and a std, and all its entries must be lists of "
                "numbers of one length. Repair the file."
            )
        return vectors


def foreign_datasets(content: Mapping[str, Any]) -> dict[str, ForeignStatistics]:
    """A file's datasets by name. The only one of a flat file is called "". Empty if it is none."""
    inner = content.get("norm_stats")
    if isinstance(inner, dict):  # openpi's file, or the config.json of an OpenVLA model
        if any(_has_moments(inner, key) for key in FORMATS["openpi"].groups.values()):
            return {"": ForeignStatistics(FORMATS["openpi"], inner)}
        content = inner
    parts = {"": content} if _has_moments(content, "action") else content
    return {
        name: ForeignStatistics(FORMATS["octo" if "p01" in part["action"] else "openvla"], part)
        for name, part in parts.items()
        if _has_moments(part, "action")
    }


def as_json(form: Format, vectors: Vectors) -> dict[str, list[Any]]:
    """The inverse of `ForeignStatistics.vectors`."""
    return {
        key: vectors[quantity].astype(bool if quantity == "mask" else float).tolist()
        for quantity, key in form.keys.items()
        if quantity in vectors
    }


def _has_moments(part: Any, key: str) -> bool:
    return isinstance(part, dict) and isinstance(part.get(key), dict) and "mean" in part[key]
