"""All that rebuilds a policy besides its weights and statistics, as plain data."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from trackway.config import Config
from trackway.data.mixture import Mixture
from trackway.data.structure import Structure
from trackway.policies.networks import NetworkConfig, PolicyNetwork


@dataclass(frozen=True)
class PolicySpec(Config):
    network: NetworkConfig
    structure: Structure
    n_obs: int
    n_action: int
    scales: tuple[int, ...]
    images: dict[str, tuple[int, int]]
    crop_scale: float
    transformed: tuple[str, ...]  # datasets that went through a trajectory transform
    kind: Literal["bc"] = "bc"

    @classmethod
    def for_data(cls, data: Mixture, network: NetworkConfig) -> "PolicySpec":
        config = data.config
        return cls(
            network,
            data.structure,
            config.n_obs,
            config.n_action,
            config.scales,
            config.images,
            config.augment.centre_scale,
            tuple(name for name in data.names if config.datasets[name].transform),
        )

    def build_network(self) -> PolicyNetwork:
        action_dim = sum(self.structure.action.values())
        return PolicyNetwork(self.network, tuple(sorted(self.images)), self.n_action, action_dim)

    def initial_params(self, key: jax.Array) -> Any:
        width = sum(self.structure.state.values())
        observation: dict[str, Any] = {
            "state": np.zeros((1, self.n_obs, width), np.float32),
            "image": {
                c: np.zeros((1, self.n_obs, *size, 3), np.uint8) for c, size in self.images.items()
            },
        }
        if self.structure.is_padded:
            observation["state_mask"] = np.ones((1, width), bool)
        return self.build_network().init(key, observation)["params"]
