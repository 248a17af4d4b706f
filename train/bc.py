"""Behaviour cloning: `python -m train.bc --data DATASET`."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trackway.data.samples import Batch
from trackway.errors import TrackwayError
from trackway.policies.augment import augment_batch
from trackway.policies.checkpoint import save_policy
from trackway.policies.networks import NetworkConfig
from trackway.policies.policy import Policy
from trackway.policies.spec import PolicySpec
from train.common.cli import run_trainer
from train.common.config import TrainConfig
from train.common.data import open_run_data, training_batches
from train.common.loop import fit
from train.common.optimizer import OptimizerConfig, make_optimizer, make_schedule
from train.common.run import Run
from train.common.sharding import Placement

_BATCH_KEYS = ("observation", "action", "action_mask")


@dataclass(frozen=True)
class BCConfig(TrainConfig):
    network: NetworkConfig = field(default_factory=NetworkConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)

    def __post_init__(self) -> None:
        if self.data.goal or self.data.feed == "device":
            raise TrackwayError(
                "train.bc takes neither `data.goal` nor the `device` feed. Drop the setting; "
                "a recorded goal can stay an ordinary state field."
            )


class State(NamedTuple):
    step: Any
    params: Any
    optimizer: Any


class BehaviourCloning:
    def __init__(self, config: BCConfig, data: Any, placement: Placement) -> None:
        for name, layout in data.structure.layouts.items():
            if not layout.action:
                raise TrackwayError(
                    f"Dataset '{name}' has no actions to clone. Convert it with --action."
                )
            if not (layout.state or layout.cameras):
                raise TrackwayError(
                    f"Dataset '{name}' has no numeric observation. Name its cameras in `data.images`."
                )
        self._config, self._data, self._placement = config, data, placement
        self._spec = PolicySpec.for_data(data, config.network)
        self._network = self._spec.build_network()
        self._optimizer = make_optimizer(config.optimizer, config.steps)
        self._schedule = make_schedule(config.optimizer, config.steps)
        self._examples = {name: data.example(name) for name in data.names}
        shardings: dict[str, Any] = {
            "in_shardings": (placement.replicated, placement.by_row),
            "out_shardings": placement.replicated,
        }
        self._jitted_update = jax.jit(self._update, donate_argnums=0, **shardings)
        self._jitted_loss = jax.jit(self._summed_loss, **shardings)

    def initial_state(self) -> State:
        params = jax.jit(self._spec.initial_params)(jax.random.key(self._config.seed))
        return State(jnp.int32(0), params, self._optimizer.init(params))

    def update(self, state: State, batch: Batch) -> tuple[State, Mapping[str, jax.Array]]:
        return self._jitted_update(state, self._on_devices(batch))

    def validate(self, state: State) -> dict[str, float]:
        losses = {}
        for name in self._data.names:
            batches = itertools.islice(self._data.validation(name), self._config.val_steps)
            sums = [
                jax.device_get(self._jitted_loss(state.params, self._on_devices(b)))
                for b in batches
            ]
            if count := sum(count for _, count in sums):
                losses[f"val/{name}/loss"] = sum(total for total, _ in sums) / count
        return losses

    def policy(self, state: State, dataset: str) -> Policy:
        params = jax.device_put(jax.device_get(state.params))
        return Policy(self._spec, params, dataset, self._data.statistics[dataset])

    def save_policy(self, state: State, folder: Path) -> None:
        params = jax.device_get(state.params)
        save_policy(folder, self._spec, params, self._data.statistics, self._examples)

    def _on_devices(self, batch: Batch) -> Batch:
        return self._placement.shard({key: batch[key] for key in _BATCH_KEYS})

    def _summed_loss(self, params: Any, batch: Batch) -> Any:
        batch = augment_batch(batch, self._spec.images)
        return self._network.apply({"params": params}, batch, method="loss")

    def _update(self, state: State, batch: Batch) -> tuple[State, dict[str, Any]]:
        def mean_loss(params: Any) -> jax.Array:
            total, count = self._summed_loss(params, batch)
            return total / count

        loss, gradients = jax.value_and_grad(mean_loss)(state.params)
        changes, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        metrics = {
            "loss": loss,
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": self._schedule(state.step),
        }
        return State(state.step + 1, optax.apply_updates(state.params, changes), optimizer), metrics


def train(config: BCConfig, folder: Path) -> State:
    placement = Placement()
    placement.check_batch_size(config.data.batch_size)
    run = Run(folder, config)
    data = open_run_data(run)
    learner = BehaviourCloning(config, data, placement)
    state = placement.replicate(run.restore(learner.initial_state()))
    return fit(run, data, learner, state, training_batches(run, data))


if __name__ == "__main__":
    run_trainer("bc", BCConfig, train)
