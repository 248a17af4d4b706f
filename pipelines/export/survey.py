"""What reading a shard tells of the episodes that are to be exported."""

import collections
from dataclasses import dataclass, field

import numpy as np

from pipelines.export.work import Work, as_array

# Where an episode's record lies, and what is kept of it.
_EPISODE = np.dtype(
    [
        (name, np.int64)
        for name in ("place", "offset", "size", "checksum", "rows", "has_filler", "kept_bytes")
    ]
)


@dataclass
class Survey:
    """Of one shard, or without `episodes` of them all."""

    episodes: list[tuple[int, ...]] = field(default_factory=list)  # as in `_EPISODE`
    instructions: dict[str, None] = field(default_factory=dict)  # in the order of first use
    frame_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    warnings: dict[str, list[int]] = field(default_factory=lambda: collections.defaultdict(list))

    def arrays(self) -> dict[str, np.ndarray]:
        findings = {name: value for name, value in vars(self).items() if name != "episodes"}
        return {"episodes": np.array(self.episodes, _EPISODE), "findings": as_array(findings)}

    @staticmethod
    def read_episodes(work: Work, number: int) -> np.ndarray:
        return work.read_arrays(number, "episodes")[""]

    @classmethod
    def of_all(cls, work: Work, shards: int) -> "Survey":
        survey = cls()
        for number in range(shards):
            findings = work.read_plain(number, "findings")
            survey.instructions |= findings["instructions"]
            shapes = {key: tuple(shape) for key, shape in findings["frame_shapes"].items()}
            survey.frame_shapes = shapes | survey.frame_shapes
            survey.counts.update(findings["counts"])
            for text, ids in findings["warnings"].items():
                survey.warnings[text] += ids
        return survey
