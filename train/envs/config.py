"""Settings for simulators, importable without them."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from trackway.config import Config


@dataclass(frozen=True)
class EvalConfig(Config):
    env: str | None = None  # a Gymnasium id; `module:id` imports the module that registers it
    env_options: dict[str, Any] = field(default_factory=dict)
    episodes: PositiveInt = 50
    seed: NonNegativeInt = 1_000_000  # Episode i uses seed + i, far from any recording's seeds.
    dataset: str | None = None  # in a mixture, the one whose units the environment has


@dataclass(frozen=True)
class RecordConfig(Config):
    env: str = "pointmaze-large-v0"
    episodes: PositiveInt = 2_000
    noise: NonNegativeFloat = 0.5
    seed: NonNegativeInt = 0
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.05  # when a trainer converts it
