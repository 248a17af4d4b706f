"""Running statistics of the observations, in the form that checkpoints and policies use."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trackway.data.stats.normalization import INPUT_LIMIT

_LEAST_STD = 1e-6


class Moments(NamedTuple):
    count: Any  # a float, because it passes 2^31
    mean: Any
    std: Any

    @classmethod
    def empty(cls, size: int) -> "Moments":
        return cls(jnp.float32(0), jnp.zeros(size), jnp.ones(size))

    @classmethod
    def from_statistics(cls, entry: Mapping[str, Any]) -> "Moments":
        return cls(*(jnp.array(entry[name], jnp.float32) for name in cls._fields))

    def including(self, values: jax.Array) -> "Moments":
        rows = values.reshape(-1, values.shape[-1])
        share, gap = len(rows) / (self.count + len(rows)), rows.mean(axis=0) - self.mean
        variance = (1 - share) * (self.std**2 + share * gap**2) + share * rows.var(axis=0)
        std = jnp.maximum(jnp.sqrt(variance), _LEAST_STD)
        return Moments(self.count + len(rows), self.mean + share * gap, std)

    def normalize(self, values: jax.Array) -> jax.Array:
        return jnp.clip((values - self.mean) / self.std, -INPUT_LIMIT, INPUT_LIMIT)

    def as_statistics(self) -> dict[str, Any]:
        """With no range of its own, a policy clips where `normalize` does."""
        mean, std = (np.asarray(values).tolist() for values in (self.mean, self.std))
        return {
            "count": max(1, int(self.count)),
            "mean": mean,
            "std": std,
            "min": mean,
            "max": mean,
        }


def network_state(moments: Mapping[str, Moments], observation: Mapping[str, Any]) -> jax.Array:
    """Normalised, and joined in sorted order, as a policy joins its fields."""
    parts = [moments[name].normalize(observation[name]) for name in sorted(moments)]
    return jnp.concatenate(parts, axis=-1)
