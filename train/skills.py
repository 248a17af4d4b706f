"""Skill pretraining: `trackway train skills --data DATASET`.

A VAE over windows of `data.n_action` steps, with a posterior q(z | window), a decoder and a learned
prior p(z | first state). It has the form of Ajay et al., "OPAL: Offline Primitive Discovery for
Accelerating Offline Reinforcement Learning", or that of Pertsch et al., "Accelerating Reinforcement
Learning with Learned Skill Priors" (SPiRL):

    OPAL:   loss = -log decoder(actions | states, z) + beta KL(q || p)
    SPiRL:  loss = squared error / 2 + beta KL(q || N(0, I)) - log p(stop_gradient(z))

Unlike in the references, actions are normalised to their bounds by default, and batch norm's running
moments lie among the weights.

`loss_terms` holds the losses, `SkillLearning.update` the step and the tuning of beta, and `SkillVAE`
the networks. `train.supe` and `train.spirl` start from the result. docs/skills.md has the settings.
"""

from train.common.arguments import check_command

if __name__ == "__main__":
    check_command("skills", __doc__)

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from pydantic import PositiveFloat

from trackway.data.loader import Loader
from trackway.data.sampling.features import Batch
from trackway.errors import TrackwayError
from trackway.files import AnyPath
from trackway.policies.execution import ExecutionConfig
from trackway.policies.networks.hierarchy import HierarchyConfig
from trackway.policies.networks.layers import Normal, gaussian_nll
from trackway.policies.networks.skills import MOMENTS, SkillConfig
from trackway.policies.spec import PolicySpec
from trackway.trees import flatten, nest
from train.common.cli import run_trainer
from train.common.config import OfflineConfig
from train.common.data import open_training_data, require_actions, require_state_alone
from train.common.data_settings import BATCHES, check_data_settings
from train.common.offline import ACTION_ERROR, OfflineLearner, Stage, open_run
from train.common.optimizer import Optimizer, TrainState

_MOMENT_RATE = 0.1


@dataclass(frozen=True)
class SkillsConfig(OfflineConfig):
    network: SkillConfig = field(default_factory=SkillConfig)
    beta: PositiveFloat | None = None  # the weight of the KL: 0.1 for OPAL, 0.01 for SPiRL
    target_kl: PositiveFloat | None = None  # tune beta until the KL is this
    beta_learning_rate: PositiveFloat = 3e-4

    @classmethod
    def defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        data = {"n_action": 4, "feed": "device", "normalize": {"action": "bounds"}}
        return {"data": data, "optimizer": {"weight_decay": 0}}

    def __post_init__(self) -> None:
        if self.data.n_obs > 1 or self.data.goal:
            raise TrackwayError(
                "Skills see the present state alone. Drop `data.n_obs` and `data.goal`."
            )


class State(NamedTuple):
    learning: TrainState
    log_beta: TrainState


def loss_terms(form: str, actions: Any, mask: Any, outputs: Any) -> dict[str, jax.Array]:
    """Each is [B]. The loss is reconstruction + beta kl + prior."""
    posterior, prior, skills, decoded = outputs
    if form == "opal":
        errors = jnp.where(mask, gaussian_nll(actions, *decoded), 0)
        return {
            "reconstruction": errors.sum(axis=2).mean(axis=1),
            "kl": posterior.divergence_from(prior).sum(axis=1),  # This is what trains the prior.
        }
    errors = jnp.where(mask, 0.5 * jnp.square(decoded.mean - actions), 0)
    return {
        "reconstruction": errors.sum(axis=(1, 2)) / jnp.maximum(mask.sum(axis=(1, 2)), 1),
        "kl": posterior.divergence_from(Normal.standard()).mean(axis=1),
        "prior": gaussian_nll(jax.lax.stop_gradient(skills), *prior).sum(axis=1),
    }


class SkillLearning(OfflineLearner):
    def __init__(self, config: SkillsConfig, data: Loader) -> None:
        spec = PolicySpec.for_data(data, HierarchyConfig(config.network), ExecutionConfig(steps=1))
        super().__init__(config, data, spec)
        self._config = config
        self._optimizer = Optimizer(config.optimizer, config.steps)
        self._beta_optimizer = Optimizer.adam(config.beta_learning_rate)
        self.stages = [Stage(data, self.update, self._validation_sums)]

    def initial_state(self) -> State:
        beta = self._config.beta or (0.1 if self._config.network.form == "opal" else 0.01)
        log_beta = jnp.float32(math.log(beta))
        learning = self._optimizer.init(self.initial_params())
        return State(learning, self._beta_optimizer.init(log_beta))

    def inference_params(self, state: State) -> Any:
        return state.learning.inference_params

    def update(self, state: State, batch: Batch) -> tuple[State, dict[str, Any]]:
        key, beta = self.step_keys(state.learning.step)[0], jnp.exp(state.log_beta.params)

        def loss(params: Any) -> tuple[jax.Array, dict[str, Any]]:
            outputs, terms, moments = self._forward(params, batch, key, mutable=[MOMENTS])
            metrics = {name: values.mean() for name, values in terms.items()}
            total = metrics["reconstruction"] + beta * metrics["kl"] + metrics.get("prior", 0)
            for name, normal in zip(("posterior", "prior"), outputs, strict=False):
                metrics |= {
                    f"{name}_mean": normal.mean.mean(),
                    f"{name}_std": jnp.exp(normal.log_std).mean(),
                }
            return total, metrics | {"beta": beta, MOMENTS: moments.get(MOMENTS, {})}

        learning, metrics = self._optimizer.apply_loss(state.learning, loss)
        params = flatten(learning.params)
        for name, moment in flatten(metrics.pop(MOMENTS)).items():
            params[name] += _MOMENT_RATE * (moment - params[name])
        state = state._replace(learning=learning._replace(params=nest(params)))
        if target := self._config.target_kl:
            slack = target - metrics["kl"]
            log_beta, _ = self._beta_optimizer.apply_loss(
                state.log_beta, lambda log: (jnp.exp(log) * slack, {})
            )
            state = state._replace(log_beta=log_beta)
        return state, metrics

    def _forward(self, params: Any, batch: Batch, key: jax.Array, mutable: list[str]) -> Any:
        mask = batch["action_mask"]
        states, actions = batch["state_sequence"][:, :-1], jnp.where(mask, batch["action"], 0)
        noise = jax.random.normal(key, (len(actions), self._config.network.latent_size))
        outputs, moments = self.apply(
            params, "reconstruct", states, actions, noise, mutable=mutable
        )
        return outputs, loss_terms(self._config.network.form, actions, mask, outputs), moments

    def _validation_sums(self, params: Any, batch: Batch, key: jax.Array) -> dict[str, Any]:
        outputs, terms, _ = self._forward(params, batch, key, mutable=[])
        valid, mask = batch["valid"], batch["action_mask"]
        errors = jnp.square(jnp.where(mask, outputs[-1].mean - batch["action"], 0))
        sums = {
            name: (jnp.where(valid, term, 0).sum(), valid.sum()) for name, term in terms.items()
        }
        return sums | {ACTION_ERROR: (errors.sum((0, 1)), mask.sum((0, 1)))}


def train(config: SkillsConfig, folder: AnyPath) -> State:
    run = open_run(folder, config)
    check_data_settings(run, config, "skills", BATCHES | {"sequences"})
    windows = dataclasses.replace(config.data, sequences=True)
    data = open_training_data(windows, config.record, run.saved_statistics(), run)
    require_actions(data)
    require_state_alone(data, "skills")
    actions = (
        spec for layout in data.structure.layouts.values() for spec in layout.action.values()
    )
    if any(action.origin or action.heading for action in actions):
        raise TrackwayError(
            "A skill's actions cannot be relative to its start. Drop `relative_to`."
        )
    run.check_same_data(data.fingerprints)
    return SkillLearning(config, data).train(run)


if __name__ == "__main__":
    run_trainer("skills", SkillsConfig, train)
