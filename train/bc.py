"""Behaviour cloning: `python -m train.bc --data DATASET`."""

from train.common.arguments import check_command

if __name__ == "__main__":
    check_command("bc", __doc__)

import logging
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trackway.config import parse
from trackway.data.codec import action_key
from trackway.data.samples import Batch
from trackway.errors import TrackwayError
from trackway.files import AnyPath
from trackway.policies.augment import augment_batch
from trackway.policies.cloning import NetworkConfig
from trackway.policies.execution import ExecutionConfig
from trackway.policies.spec import PolicySpec
from train.common.cli import run_trainer
from train.common.config import OfflineConfig
from train.common.data import open_training_data, require_actions
from train.common.offline import OfflineLearner, Stage, action_error_sums, open_run
from train.common.optimizer import Learning, Optimizer

log = logging.getLogger("trackway.train")


@dataclass(frozen=True)
class BCConfig(OfflineConfig):
    network: NetworkConfig = field(default_factory=NetworkConfig)
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)

    @classmethod
    def defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        try:
            needs_bounds = parse(NetworkConfig, given.get("network", {})).head.needs_bounds
        except TrackwayError:
            return {}  # Parsing the whole config names the fault by its whole key.
        return {"data": {"normalize": {"action": "bounds"}}} if needs_bounds else {}


class BehaviourCloning(OfflineLearner):
    def __init__(self, config: BCConfig, data: Any) -> None:
        _check_data(config, data)
        super().__init__(config, data, PolicySpec.for_data(data, config.network, config.execution))
        self._optimizer = Optimizer(config.optimizer, config.steps)
        self.stages = [Stage(data, self.update, self._validation_sums)]

    def initial_state(self) -> Learning:
        return self._optimizer.init(self.initial_params())

    def acting_params(self, state: Learning) -> Any:
        return state.acting_params

    def update(self, state: Learning, batch: Batch) -> tuple[Learning, dict[str, Any]]:
        batch = augment_batch(batch, self.spec.images)
        key, rngs = self.step_keys(state.step)

        def loss(params: Any) -> tuple[jax.Array, dict[str, Any]]:
            total, count = self.apply(params, "loss", batch, key, rngs=rngs)
            return total / jnp.maximum(count, 1), {}

        return self._optimizer.descend(state, loss)

    def _validation_sums(self, params: Any, batch: Batch, key: jax.Array) -> dict[str, Any]:
        loss = self.apply(params, "loss", batch, key)
        return {"loss": loss} | action_error_sums(self.network, params, batch, key)


def _check_data(config: BCConfig, data: Any) -> None:
    require_actions(data)
    head = config.network.head
    for dataset, layout in data.structure.layouts.items():
        if not (layout.state or layout.cameras):
            raise TrackwayError(
                f"Dataset '{dataset}' has no numeric observation. Name its cameras in `data.images`."
            )
        if (cameras := data.schemas[dataset].cameras) and not (
            config.data.images or config.data.state
        ):
            log.info(
                "Dataset '%s' has cameras, which are not used. To add one: --config.data.images.%s=96,96",
                *(dataset, cameras[0]),
            )
        for name, slot in layout.action.items() if head.needs_bounds else ():
            measured = data.statistics[dataset][action_key(name)]
            is_wide = np.abs([measured["min"], measured["max"]]).max() > 1 + 1e-5
            if slot.mode in ("gaussian", "median") or (slot.mode == "none" and is_wide):
                raise TrackwayError(
                    f"The {head.kind} head gives actions within ±1, which '{name}' of dataset "
                    f"'{dataset}' exceeds under the normalisation '{slot.mode}'. "
                    "Set --config.data.normalize.action=bounds, or use the flow head."
                )


def train(config: BCConfig, folder: AnyPath) -> Learning:
    run = open_run(folder, config)
    data = open_training_data(config.data, config.record, run.saved_statistics())
    run.check_same_data(data.fingerprints)
    return BehaviourCloning(config, data).train(run)


if __name__ == "__main__":
    run_trainer("bc", BCConfig, train)
