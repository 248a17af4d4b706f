"""The settings that every trainer has."""

import fnmatch
import glob
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from trackway.config import Config, merged
from trackway.data.config import DataConfig
from train.common.optimizer import OptimizerConfig
from train.envs.config import EvalConfig, RecordConfig


@dataclass(frozen=True)
class TrainConfig(Config):
    seed: NonNegativeInt = 0
    steps: PositiveInt = 5_000
    data: DataConfig = field(default_factory=DataConfig)
    record: dict[str, RecordConfig] = field(default_factory=dict)  # how to make missing datasets
    eval: EvalConfig = field(default_factory=EvalConfig)
    # Each also happens at the last step. 0 means only then.
    log_freq: NonNegativeInt = 100
    val_freq: NonNegativeInt = 1_000
    eval_freq: NonNegativeInt = 0
    save_freq: NonNegativeInt = 5_000
    keep_checkpoints: PositiveInt | None = None
    tensorboard: bool = True
    curves: bool = True  # draw curves.png
    project: str | None = None  # also log to this Weights & Biases project
    notes: str = ""
    debug: bool = False  # keep nothing

    # What a resumed run may change. Only `steps` affects learning: it stretches any schedule.
    free_to_change: ClassVar[tuple[str, ...]] = (
        *("steps", "log_freq", "val_freq", "eval_freq", "save_freq"),
        *("val_steps", "scan_steps", "keep_checkpoints", "tensorboard"),
        *("curves", "project", "notes", "eval.*", "record.*", "execution.*"),
        *("data.datasets.*.path", "data.datasets.*.cache_key", "data.datasets.*.index"),
        *("data.image_cache_bytes", "data.disk_cache_bytes", "data.feed"),
        "data.datasets.*.edits",  # The fingerprints hold what they do.
        "data.field_order",  # The fingerprints hold the order that it gives.
    )

    @property
    def total_steps(self) -> int:
        return self.steps

    def may_change(self, key: str) -> bool:
        """Whether `free_to_change` covers a dotted key."""
        # A `*` for a dataset stands for its name alone, or a camera called `path` would pass too.
        names = [glob.escape(name) for name in self.data.datasets] or ["*"]
        patterns = (
            pattern.replace("datasets.*.", f"datasets.{name}.")
            for pattern in self.free_to_change
            for name in names
        )
        return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)

    @classmethod
    def defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Where a trainer's defaults for shared settings, such as `data`, differ from the usual."""
        return {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, values: Any) -> Any:
        return merged(cls.defaults(values), values) if isinstance(values, dict) else values


@dataclass(frozen=True)
class OfflineConfig(TrainConfig):
    """For trainers that learn from batches alone."""

    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    precision: Literal["float32", "bfloat16"] = "float32"  # of the arithmetic; weights stay float32
    scan_steps: PositiveInt = 100  # the most updates in one compiled call of the `device` feed
    val_steps: PositiveInt = 25
