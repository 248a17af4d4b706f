"""A policy over skills: something chooses one every H steps, and a decoder carries it out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import PositiveInt

from trackway.config import Config
from trackway.policies.networks.interface import NetworkSpec
from trackway.policies.networks.layers import Normal, normal_by_row
from trackway.policies.networks.skills import GaussianMLP, SkillConfig, SkillVAE
from trackway.registry import register_network

SQUASH_LIMIT = 1 - 1e-5
SPIRL_RANGE = 2.0


@dataclass(frozen=True)
class HierarchyConfig(Config):
    skills: SkillConfig | None  # Without any, the chooser gives the action itself.
    # "prior" is the VAE's own. "sac" squashes a Gaussian; "spirl" is a trained copy of the prior.
    chooser: Literal["prior", "sac", "spirl"] = "prior"
    actor_dims: tuple[PositiveInt, ...] = ()  # for "sac"
    deterministic: bool = False  # choose the mean
    kind: Literal["skills"] = "skills"

    acts_step_by_step: ClassVar[bool] = True


class Hierarchy(nn.Module):
    """RL acts with a `skill`. Under "sac" that is squashed, and the decoder takes its arctanh."""

    config: HierarchyConfig
    action_shape: tuple[int, int]  # (H, A)
    dtype: Any = jnp.float32

    @property
    def skill_size(self) -> int:
        return self.config.skills.latent_size if self.config.skills else self.action_shape[1]

    def setup(self) -> None:
        skills, chooser = self.config.skills, self.config.chooser
        if skills:
            self.vae = SkillVAE(skills, self.action_shape, self.dtype)
        if chooser == "sac":
            self.actor = GaussianMLP(self.config.actor_dims, self.skill_size)
        elif chooser == "spirl" and skills:
            self.actor = GaussianMLP(skills.prior_dims, self.skill_size, skills.form)

    def __call__(self, inputs: Mapping[str, Any], keys: jax.Array) -> dict[str, jax.Array]:
        """One step's action [B, 1, A]. `inputs` has the `skill` and `age` of a skill under way."""
        state = inputs["observation"]["state"]
        if self.is_initializing() and self.config.skills:
            actions = jnp.zeros((1, *self.action_shape))
            self.vae(state.repeat(actions.shape[1], 1), actions, jnp.zeros(self.skill_size))
        skill = inputs.get("skill")
        if skill is None:
            noise = normal_by_row(keys, (self.skill_size,)) * (not self.config.deterministic)
            skill = self.squash(self.skill_distribution(state[:, 0]).shifted(noise))
        if not self.config.skills:
            return {"action": skill[:, None], "skill": skill}
        decoded = self.vae.decode(
            state, jnp.arctanh(skill) if self.config.chooser == "sac" else skill
        )
        action = decoded.mean
        if self.config.skills.form == "opal":
            action = decoded.shifted(normal_by_row(keys, action.shape[1:], draw=1))
        elif self.config.skills.form == "spirl_open":
            action = jax.lax.dynamic_slice_in_dim(action, inputs.get("age", 0), 1, axis=1)
        return {"action": action, "skill": skill}

    def skill_distribution(self, state: jax.Array) -> Normal:
        """The distribution that skills are drawn from, before they are squashed."""
        return self.prior(state) if self.config.chooser == "prior" else self.actor(state)

    def prior(self, state: jax.Array) -> Normal:
        if self.config.skills:
            return self.vae.prior(state)
        return Normal.standard((len(state), self.skill_size))

    def encode(self, states: jax.Array, actions: jax.Array) -> jax.Array:
        """The skill that best explains a window [B, H, ...]."""
        if self.config.skills:
            return self.squash(self.vae.encoder(states, actions).mean)
        return jnp.clip(actions[:, 0], -SQUASH_LIMIT, SQUASH_LIMIT)

    def reconstruct(self, states: jax.Array, actions: jax.Array, noise: jax.Array) -> Any:
        return self.vae(states, actions, noise)

    @nn.nowrap
    def squash(self, sample: jax.Array) -> jax.Array:
        if self.config.chooser == "sac":
            return jnp.clip(jnp.tanh(sample), -SQUASH_LIMIT, SQUASH_LIMIT)
        return SPIRL_RANGE * jnp.tanh(sample) if self.config.chooser == "spirl" else sample


@register_network("skills", HierarchyConfig)
def build(config: HierarchyConfig, spec: NetworkSpec, dtype: Any) -> Hierarchy:
    return Hierarchy(config, spec.action_shape, dtype)
