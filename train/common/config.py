"""The settings that every trainer has."""

from dataclasses import dataclass, field

from pydantic import NonNegativeInt, PositiveInt

from trackway.config import Config
from trackway.data.config import DataConfig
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
    val_steps: PositiveInt = 25
    keep_checkpoints: PositiveInt | None = None


# A resumed run may change these. Of them, only `steps` affects learning: it stretches the schedule.
FREE_TO_CHANGE = (
    "steps",
    "*_freq",
    "val_steps",
    "keep_checkpoints",
    "eval.*",
    "record.*",
    "data.datasets.*.path",
    "data.image_cache_bytes",
)
