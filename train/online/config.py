"""The settings that SUPE and SPiRL share."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, PositiveFloat, PositiveInt

from trackway.config import ParsedLaterAs
from trackway.errors import TrackwayError
from train.common.config import TrainConfig
from train.envs.config import EnvConfig
from train.online.sac import SACConfig
from train.skills import SkillsConfig


def _id_alone(value: Any) -> Any:
    return {"env": value} if isinstance(value, str) else value


@dataclass(frozen=True)
class OnlineConfig(TrainConfig):
    """`steps` and the frequencies count environment steps, summed over the environments."""

    env: Annotated[EnvConfig, BeforeValidator(_id_alone)] = field(default_factory=EnvConfig)
    num_envs: PositiveInt = 4
    subprocesses: bool = False  # a process for each environment
    skills: str | None = None  # a run or a checkpoint; by default NAME-skills, trained if missing
    # Settings of train.skills, for that.
    pretrain: Annotated[dict[str, Any], ParsedLaterAs(SkillsConfig)] = field(default_factory=dict)
    sac: SACConfig = field(default_factory=SACConfig)
    batch_size: PositiveInt = 256
    updates_per_skill: PositiveFloat = 1.0
    replay_capacity: PositiveInt = 100_000  # skills
    # Learning sees reward_scale * reward + reward_shift. Reported returns are the environment's own.
    reward_scale: float = 1.0
    reward_shift: float = 0.0
    deterministic: bool = True  # The saved policy chooses its mean skill.

    free_to_change: ClassVar = (*TrainConfig.free_to_change, "subprocesses")

    @classmethod
    def defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        env = _id_alone(values.get("env", {}))
        frequencies = {"log_freq": 1_000, "val_freq": 0, "eval_freq": 10_000, "save_freq": 50_000}
        evaluation = {"episodes": 10, **(env if isinstance(env, dict) else {})}
        return {"steps": 100_000, "eval": evaluation, **frequencies}

    def __post_init__(self) -> None:
        if not self.env.env:
            raise TrackwayError("Name the environment to learn in: --config.env=ID, or a --config.")
        if self.env.sparse_reward and self.reward_shift:
            raise TrackwayError("`env.sparse_reward` already pays -1 and 0. Drop `reward_shift`.")
        updates = self.updates_per_skill * self.num_envs
        if not math.isclose(updates, round(updates)):
            raise TrackwayError(
                f"updates_per_skill times num_envs is {updates:g} updates. Make it a whole number."
            )
        if self.replay_capacity < 100 * self.num_envs:
            raise TrackwayError(f"replay_capacity is too small. Use {100 * self.num_envs} or more.")
