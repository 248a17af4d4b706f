"""Settings for simulators, importable without them."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from trackway.config import Config
from trackway.errors import TrackwayError

# By behaviour, as OGBench publishes them.
_DEFAULTS = {
    None: {"episodes": 2_000, "noise": 0.5},
    "navigate": {"episodes": 1_000, "steps": 1_001, "noise": 0.5},
    "stitch": {"episodes": 5_000, "steps": 201, "noise": 0.5},
    "play": {"episodes": 1_000, "steps": 1_001, "noise": 0.1},
}
_BY_BEHAVIOUR: Any = None


@dataclass(frozen=True)
class EnvConfig(Config):
    env: str | None = None  # a Gymnasium id; `module:id` imports the module that registers it
    env_options: dict[str, Any] = field(default_factory=dict)
    reset_options: dict[str, Any] | None = None  # such as a maze's `task_id`
    fields: dict[str, str] = field(default_factory=dict)  # the policy's name to the environment's
    constants: dict[str, Any] = field(default_factory=dict)  # fields that it does not observe
    target_return: float | None = None  # supplies `return_to_go`
    score_range: tuple[float, float] | None = None  # the returns that score 0 and 100
    # Reward success alone. Returns count 1 for it and 0 otherwise, and online learning sees 0 and -1.
    sparse_reward: bool = False
    instruction: str | None = None  # for a policy that reads one, if the environment has none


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
    """Recording one of OGBench's noisy oracles, or the quadruped's gaits.

    Attributes:
        env: The Gymnasium id of a point maze, or for `play` of an arm. Or `quadruped`.
        episodes: By default 2,000, or with a `behaviour` the published 1,000 or 5,000.
        noise: The standard deviation of the Gaussian noise on each action, by default 0.5. For
            `play` it is the scale of the noise on each plan, by default 0.1.
        wander: Steps in each episode, which then takes goal after goal.
        seed: Fixes starts, goals and noise.
        val_fraction: The share of episodes held out when a trainer converts the recording.
        behaviour: One of OGBench's datasets, which has a tenth as many episodes again for
            validation. `navigate` takes goal after goal, and `stitch` one goal four cells away.
            In `play`, an arm takes target after target.
        steps: Rows in each episode of a `behaviour`, by default the published 1,001 or 201.
    """

    env: str = "pointmaze-large-v0"
    episodes: PositiveInt = _BY_BEHAVIOUR
    noise: NonNegativeFloat = _BY_BEHAVIOUR
    wander: PositiveInt | None = None
    seed: NonNegativeInt = 0
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.05
    behaviour: Literal["navigate", "stitch", "play"] | None = None
    steps: Annotated[int, Field(ge=2)] | None = None

    def __post_init__(self) -> None:
        if self.steps and not self.behaviour:
            raise TrackwayError(
                "`steps` is the length of an episode of one of OGBench's datasets. "
                "Set `behaviour` too, or use `wander`."
            )
        if self.behaviour and self.wander:
            raise TrackwayError(
                f"`wander` does not go with the behaviour {self.behaviour}. Set `steps` instead."
            )
        if self.behaviour and self.val_fraction != RecordConfig.val_fraction:
            raise TrackwayError(
                f"The behaviour {self.behaviour} records a tenth as many episodes again for "
                "validation. Drop `val_fraction`."
            )
        for name, default in _DEFAULTS[self.behaviour].items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)


@dataclass(frozen=True)
class RolloutConfig(Config):
    """Recording a policy.

    Attributes:
        path: The HDF5 file to write.
        episodes: How many to keep.
        seed: That of the first episode. Each further one has the next.
        only_successful: Play until `episodes` have succeeded, and keep those alone.
        images: Also keep the rendered frames.
        max_attempts: The most episodes to play for that. By default ten times `episodes`.
    """

    path: str | None = None
    episodes: PositiveInt = 100
    seed: NonNegativeInt = 2_000_000  # far from the seeds of evaluation
    only_successful: bool = False
    images: bool = False
    max_attempts: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.max_attempts and not self.only_successful:
            raise TrackwayError("--max-attempts bounds the retries of --only-successful. Add that.")
        if self.max_attempts and self.max_attempts < self.episodes:
            raise TrackwayError(
                f"{self.max_attempts} attempts cannot give {self.episodes} episodes. "
                "Raise --max-attempts, or lower --episodes."
            )

    @property
    def attempts(self) -> int:
        """The most episodes that are played."""
        return (self.max_attempts or 10 * self.episodes) if self.only_successful else self.episodes
