"""SPiRL: `trackway train spirl --config configs/spirl/pointmaze.py`.

SAC over frozen skills z, as in Pertsch et al., "Accelerating Reinforcement Learning with Learned Skill
Priors". The policy starts as the skills' prior, and its divergence D = KL(policy || prior) stands where
plain SAC has the log density:

    next_q            = min of the target critics(next state, z') - temperature * D'
    target_q          = reward + discount * mask * next_q
    critic loss       = (critic(state, z) - target_q)^2 / 2
    actor loss        = temperature * D - min of the critics(state, z)
    temperature loss  = temperature * (target_divergence - D)

Unlike in the reference, a time limit is no termination, so it does not stop bootstrapping.

`divergence` holds D, `SPiRL.sample_actions` hands it to `SAC.update_critic` and `SAC.update_actor`,
which hold the losses, and `SPiRL.learn` orders them. `OnlineLearner` runs the environments.
docs/skills.md has the settings.
"""

from train.common.arguments import check_command

if __name__ == "__main__":
    check_command("spirl", __doc__)

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from trackway.config import merged, to_json_data
from trackway.data.loader import Loader
from trackway.extras import needs_extra
from trackway.files import AnyPath
from trackway.policies.networks.layers import Normal, gaussian_nll
from train import evaluate
from train.common.cli import run_trainer
from train.envs.config import RolloutConfig
from train.online import data_settings, pretrained
from train.online.config import OnlineConfig
from train.online.learner import OnlineLearner, State, repeat
from train.online.replay import Transitions
from train.online.sac import Agent, Metrics
from train.runs.run import Run

_DIVERGENCE_LIMIT, _DIVERGENCE_SAMPLES = 100.0, 10
_PRETRAINING = {
    "network": {"form": "spirl_closed", "latent_size": 10},
    "data": {"n_action": 10, "batch_size": 128},
    "optimizer": {"kind": "radam"},
}


@dataclass(frozen=True)
class SPiRLConfig(OnlineConfig):
    mode: Literal["train", "evaluate", "rollout"] = "train"
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    warmup_skills: NonNegativeInt = 5_000  # drawn from the prior
    divergence: Literal["sampled", "analytic"] = "sampled"  # how D is computed
    target_divergence: PositiveFloat = 1.0  # The temperature is tuned to hold D here.
    final_target_divergence: PositiveFloat | None = None  # reached in a straight line...
    target_divergence_steps: PositiveInt = 100_000  # ...at this step

    free_to_change: ClassVar = (*OnlineConfig.free_to_change, "mode", "rollout.*")

    @classmethod
    def defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        critics = {"layer_norm": False, "leak": 0.2, "critic_loss_scale": 0.5, "actor_value": "min"}
        sac = critics | {"initial_temperature": 1.0}
        return merged(super().defaults(values), {"sac": sac, "deterministic": False})

    def target_at(self, step: Any) -> Any:
        change = (self.final_target_divergence or self.target_divergence) - self.target_divergence
        return self.target_divergence + change * jnp.minimum(step / self.target_divergence_steps, 1)


def divergence(policy: Normal, prior: Normal, key: jax.Array | None) -> jax.Array:
    """KL(policy ‖ prior) for each row, before squashing. With a key, it is estimated by sampling."""
    if key is None:
        parts = policy.divergence_from(prior)
    else:
        samples = policy.shifted(jax.random.normal(key, (_DIVERGENCE_SAMPLES, *policy.mean.shape)))
        parts = (gaussian_nll(samples, *prior) - gaussian_nll(samples, *policy)).mean(axis=0)
    return jnp.clip(parts.sum(axis=-1), -_DIVERGENCE_LIMIT, _DIVERGENCE_LIMIT)


class SPiRL(OnlineLearner):
    def __init__(
        self, config: SPiRLConfig, skills: pretrained.Pretrained, data: Loader | None
    ) -> None:
        """`data` gives offline windows to draw on a maze, or is None."""
        spec = skills.with_chooser(
            chooser="spirl", actor_dims=(), deterministic=config.deterministic
        )
        super().__init__(config, skills, spec)
        self._config, self._prior = config, skills.weights["vae"]["prior"]
        if data:
            self.offline = self.labelled(data, data.config.batch_size)

    def is_warm(self, step: int, skills_run: int) -> bool:
        return skills_run >= self._config.warmup_skills

    def initial_parts(self, key: jax.Array, like: Transitions) -> tuple[Any, None]:
        return self._prior, None

    def learn(
        self, state: State, new: Transitions, offline: Any, key: jax.Array, step: jax.Array
    ) -> tuple[State, Metrics]:
        sample_actions = functools.partial(self.sample_actions, state.frozen)
        target = self._config.target_at(step)

        def one_round(agent: Agent, key: jax.Array) -> tuple[Agent, Metrics]:
            keys = jax.random.split(key, 3)
            batch = self.sharded(state.replay.sample(keys[0], (self._config.batch_size,)))
            agent, of_critic = self.sac.update_critic(agent, batch, sample_actions, keys[1])
            agent, of_actor = self.sac.update_actor(
                agent, batch.state, sample_actions, keys[2], target
            )
            return agent, of_critic | of_actor

        agent, metrics = repeat(one_round, state.agent, jax.random.split(key, self.rounds))
        return state._replace(agent=agent), metrics | {"target_divergence": target}

    def sample_actions(
        self, frozen: Any, actor: Any, state: Any, key: Any
    ) -> tuple[Any, Any, Metrics]:
        action_key, estimate_key = jax.random.split(key)
        policy, prior = self.actor_distribution(actor, state), self.apply(frozen, "prior", state)
        is_sampled = self._config.divergence == "sampled"
        penalty = divergence(policy, prior, estimate_key if is_sampled else None)
        entropy = policy.entropy.sum(axis=-1).mean()
        action = self.network.squash(policy.sample(action_key))
        return action, penalty, {"divergence": penalty.mean(), "entropy": entropy}


def train(config: SPiRLConfig, folder: AnyPath) -> State:
    run = Run(folder, config)
    data_settings.check_settings(run, config, "spirl", use_skills=True, learns_offline=False)
    skills = pretrained.find_skills(run, config, _PRETRAINING)
    data = None
    if config.data.datasets:
        data = pretrained.open_windows(config, skills, run)
        data_settings.check_agrees(run, config, skills, data)
    return SPiRL(config, skills, data).train(run)


def main(config: SPiRLConfig, folder: AnyPath) -> None:
    if config.mode == "train":
        train(config, folder)
    elif config.mode == "evaluate":
        evaluate.evaluate(folder, to_json_data(config.eval), {})
    else:
        rollout = config.rollout
        rollout = dataclasses.replace(rollout, path=rollout.path or str(folder / "rollouts.hdf5"))
        with needs_extra("sim"):
            from train.envs.policy_recording import record_policy
        record_policy(folder, config.eval, rollout)


if __name__ == "__main__":
    run_trainer("spirl", SPiRLConfig, main)
