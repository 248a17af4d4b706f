"""The built-in randomisation: each environment multiplies parts of the model by its own factors."""

from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from train.tracking.body import Body
from train.tracking.config import RandomizationConfig

_FIELDS = {
    "mass": ("body_mass", "body_inertia"),
    "friction": ("geom_friction",),
    "damping": ("dof_damping",),
    "strength": ("actuator_gainprm", "actuator_biasprm"),
}


class Factors:
    """A `Randomization` with a uniform factor for each range in `config` that is not 1 to 1."""

    def __init__(self, config: RandomizationConfig, body: Body) -> None:
        ranges = {name: getattr(config, name) for name in _FIELDS}
        self._ranges = {name: span for name, span in ranges.items() if tuple(span) != (1, 1)}
        # 1 for the parameters that scale an actuator's force: all, or a muscle's peak force alone.
        is_muscle = body.model.actuator_gaintype == int(mujoco.mjtGain.mjGAIN_MUSCLE)
        is_peak = np.isin(np.arange(body.model.actuator_gainprm.shape[1]), (2, 3))
        self._force_columns = np.where(is_muscle[:, None], is_peak, 1).astype(np.float32)

    def draw(self, key: jax.Array) -> dict[str, jax.Array]:
        shares = dict(zip(_FIELDS, jax.random.uniform(key, (len(_FIELDS),)), strict=True))
        return {n: low + shares[n] * (high - low) for n, (low, high) in self._ranges.items()}

    def nominal(self) -> dict[str, jax.Array]:
        return dict.fromkeys(self._ranges, jnp.float32(1))

    def apply(self, model: Any, factors: dict[str, Any]) -> Any:
        scaled: dict[str, Any] = {}
        for kind, factor in factors.items():
            share = factor**self._force_columns if kind == "strength" else factor
            scaled |= {name: share * getattr(model, name) for name in _FIELDS[kind]}
        return model.replace(**scaled)
