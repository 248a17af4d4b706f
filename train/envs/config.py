"""Settings for simulators, importable without them."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from trackway.config import Config


@dataclass(frozen=True)
class EnvConfig(Config):
    env: str | None = None  # a Gymnasium id; `module:id` imports the module that registers it
    env_options: dict[str, Any] = field(default_factory=dict)
    reset_options: dict[str, Any] | None = None  # such as a maze's `task_id`
    fields: dict[str, str] = field(default_factory=dict)  # the policy's name to the environment's
    constants: dict[str, Any] = field(default_factory=dict)  # fields that it does not observe
    target_return: float | None = None  # supplies `return_to_go`
    score_range: tuple[float, float] | None = None  # the returns that score 0 and 100


@dataclass(frozen=True)
class EvalConfig(EnvConfig):
    dataset: str | None = None  # in a mixture, the one whose units `env` has
    envs: dict[str, EnvConfig] = field(default_factory=dict)  # or an environment for each dataset
    episodes: PositiveInt = 50
    seed: NonNegativeInt = 1_000_000  # Episode i uses seed + i, far from any recording's seeds.
    parallel: PositiveInt = 25  # episodes at once
    subprocesses: bool = False  # a process for each of them, for slow simulators
    videos: NonNegativeInt = 1  # episodes filmed


@dataclass(frozen=True)
class RecordConfig(Config):
    env: str = "pointmaze-large-v0"
    episodes: PositiveInt = 2_000
    noise: NonNegativeFloat = 0.5
    wander: PositiveInt | None = None  # steps in each episode, which takes goal after goal
    seed: NonNegativeInt = 0
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.05  # when a trainer converts it


@dataclass(frozen=True)
class RolloutConfig(Config):
    """Recording a policy."""

    path: str | None = None
    episodes: PositiveInt = 100
    seed: NonNegativeInt = 2_000_000  # far from the seeds of evaluation
    only_successful: bool = False
    images: bool = False
