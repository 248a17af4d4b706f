"""The tracking environment's settings, importable without MuJoCo. docs/tracking.md describes them."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from trackway.config import Config
from trackway.data.config import RatioRange
from trackway.errors import TrackwayError
from train.tracking.hooks import ENVIRONMENTS, RANDOMIZATIONS


@dataclass(frozen=True)
class PhysicsConfig(Config):
    """None keeps the model's own."""

    timestep: PositiveFloat | None = None
    integrator: Literal["euler", "rk4", "implicitfast"] | None = None
    iterations: PositiveInt | None = None
    line_search_iterations: PositiveInt | None = None
    contacts: bool = True
    substeps: PositiveInt = 2  # in each control step
    solver: Literal["cg", "newton"] | None = None
    jacobian: Literal["dense", "sparse"] | None = None
    scale: PositiveFloat = 1.0  # of the model's positions and sizes
    torque_actuators: bool = False  # Each gives its control, within ±1, times its greatest force.


@dataclass(frozen=True)
class Term(Config):
    """Earns weight * exp(-sharpness * squared error)."""

    sharpness: PositiveFloat
    weight: float


@dataclass(frozen=True)
class RewardConfig(Config):
    root_position: Term = Term(400, 1)
    orientation: Term = Term(4, 1)
    joints: Term = Term(0.25, 1)
    end_effectors: Term = Term(500, 1)
    angular_velocity: Term = Term(0.5, 0)
    bodies: Term = Term(8, 0)
    action_cost: NonNegativeFloat = 0.04
    action_change_cost: NonNegativeFloat = 0.04


@dataclass(frozen=True)
class TerminationConfig(Config):
    """`root_position`, `joints` and `orientation` limit squared errors. None switches one off."""

    height: tuple[float, float] | None = None
    root_position: PositiveFloat | None = 0.01
    joints: PositiveFloat | None = 20.0
    orientation: PositiveFloat | None = 1.0
    height_body: str | None = None  # whose height is limited; by default the free base

    def __post_init__(self) -> None:
        if self.height_body and not self.height:
            raise TrackwayError("`height_body` says whose `height` is limited. Set that too.")


@dataclass(frozen=True)
class RandomizationConfig(Config):
    """Each environment multiplies these by its own factor from the range."""

    mass: RatioRange = (1.0, 1.0)
    friction: RatioRange = (1.0, 1.0)
    damping: RatioRange = (1.0, 1.0)
    strength: RatioRange = (1.0, 1.0)
    kind: Literal["factors"] = "factors"


@dataclass(frozen=True)
class VariantConfig(Config):
    """Names the built-in environment, which has no settings beyond those of `env`."""

    kind: Literal["tracking"] = "tracking"


@dataclass(frozen=True)
class TrackingConfig(Config):
    model: str | None = None  # an MJCF file, or "quadruped"
    pose_field: str = "qpos"
    frame_rate: PositiveFloat = 50.0
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2  # of a dataset with no validation split
    scales: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1, 2, 3, 4, 5)  # frames
    bodies: tuple[str, ...] | None = None  # by default all that move
    end_effectors: tuple[str, ...] | None = None  # by default those that carry no other
    action_repeat: PositiveInt = 1
    episode_length: PositiveInt | None = None  # control steps; an episode also ends with its clip
    start_frames: PositiveInt | None = None  # Episodes start within the first so many frames.
    reset_noise: NonNegativeFloat = 1e-3
    physics: PhysicsConfig = field(default_factory=PhysicsConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    termination: TerminationConfig = field(default_factory=TerminationConfig)
    randomization: Annotated[Any, RANDOMIZATIONS] = field(default_factory=RandomizationConfig)
    joints: tuple[str, ...] | None = None  # those that `reference` holds; the reward takes all
    variant: Annotated[Any, ENVIRONMENTS] = field(default_factory=VariantConfig)


@dataclass(frozen=True)
class TrackingEvalConfig(Config):
    episodes: PositiveInt | None = None  # by default each held-out clip once, up to 128
    deterministic: bool = True
    seed: NonNegativeInt = 1_000_000
    videos: NonNegativeInt = 1


# These import MuJoCo only once they are called.
def _tracking_env(config: TrackingConfig, body: Any) -> Any:
    from train.tracking.environment import TrackingEnv

    return TrackingEnv(config, body)


def _factors(config: RandomizationConfig, body: Any) -> Any:
    from train.tracking.randomization import Factors

    return Factors(config, body)


ENVIRONMENTS.add_builtin("tracking", VariantConfig, _tracking_env)
RANDOMIZATIONS.add_builtin("factors", RandomizationConfig, _factors)
