"""All that rebuilds a policy besides its weights and statistics, as plain data."""

from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from trackway.config import Config
from trackway.data.config import GoalConfig
from trackway.data.mixture import Mixture
from trackway.data.structure import Structure
from trackway.policies.cloning import CloningNetwork, NetworkConfig
from trackway.policies.execution import ExecutionConfig
from trackway.policies.hierarchy import Hierarchy, HierarchyConfig
from trackway.policies.intention import PROPRIOCEPTION, IntentionConfig, IntentionNetwork
from trackway.policies.planner import PlannerConfig, PlannerNetwork, actor_columns

AnyNetwork = NetworkConfig | PlannerConfig | HierarchyConfig | IntentionConfig


@dataclass(frozen=True)
class PolicySpec(Config):
    network: Annotated[AnyNetwork, Field(discriminator="kind")]
    execution: ExecutionConfig
    structure: Structure
    n_obs: int
    n_action: int
    scales: tuple[int, ...]
    goal: GoalConfig | None
    images: dict[str, tuple[int, int]]
    crop_scale: float
    transformed: tuple[str, ...]  # datasets that went through a trajectory transform
    default_dataset: str | None  # None where a mixture leaves the units open
    can_act: bool = True  # false until training has reached the part that gives actions

    @classmethod
    def for_data(
        cls, data: Mixture, network: AnyNetwork, execution: ExecutionConfig | None = None
    ) -> "PolicySpec":
        config = data.config
        acting = [name for name in data.names if data.structure.layouts[name].action]
        robots = [name for name in acting if config.datasets[name].statistics_of not in acting]
        return cls(
            network,
            execution or ExecutionConfig(),
            data.structure,
            config.n_obs,
            config.n_action,
            config.scales,
            config.goal,
            config.images,
            config.augment.centre_scale,
            tuple(name for name in data.names if config.datasets[name].transform),
            robots[0] if len(robots) == 1 else None,
        )

    @property
    def has_goal_images(self) -> bool:
        return bool(self.images and self.goal and self.goal.is_relabelled and self.goal.images)

    def build_network(self, dtype: Any = jnp.float32) -> Any:
        """Every network maps (inputs, a key for each row) to a dict with `action` [B, T, A]."""
        config, structure = self.network, self.structure
        shape = (self.n_action, sum(structure.action.values()))
        if isinstance(config, PlannerConfig):
            width, columns = sum(structure.delta.values()), actor_columns(config, structure)
            return PlannerNetwork(config, self.scales, width, shape, columns, dtype)
        if isinstance(config, HierarchyConfig):
            return Hierarchy(config, shape, dtype)
        if isinstance(config, IntentionConfig):
            return IntentionNetwork(config, structure.state[PROPRIOCEPTION], shape[1])
        return CloningNetwork(config, shape, dtype)

    def initial_params(self, key: jax.Array) -> Any:
        width = sum(self.structure.state.values())
        frames = {name: np.zeros((1, *size, 3), np.uint8) for name, size in self.images.items()}
        observation: dict[str, Any] = {
            "state": np.zeros((1, self.n_obs, width), np.float32),
            "image": {name: np.stack([one] * self.n_obs, axis=1) for name, one in frames.items()},
        }
        if self.structure.is_padded:
            observation["state_mask"] = np.ones((1, width), bool)
        inputs = {"observation": observation}
        if self.goal:
            inputs["goal"] = {"state": np.zeros((1, sum(self.structure.goal.values())), np.float32)}
            inputs["goal"] |= {"image": frames} if self.has_goal_images else {}
        return self.build_network().init(key, inputs, np.zeros(1, np.uint32))["params"]
