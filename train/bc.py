"""Behaviour cloning: `trackway train bc --data DATASET`.

It follows openx. The `ddpm` head is that of Chi et al., Diffusion Policy.

    loss = sum of the head's loss over a chunk's real actions / the number of those actions

The head's loss is the squared or absolute error, a cross-entropy over bins, or the error of a
predicted noise or velocity. Padded steps and columns reach neither the loss nor a denoiser's input.

`CloningNetwork.loss` holds the sum, each head's `losses` the term, and `BehaviourCloning.update`
the step. docs/cloning.md has the settings.
"""

from train.common.arguments import check_command

if __name__ == "__main__":
    check_command("bc", __doc__)

import logging
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from trackway.config import changed_settings
from trackway.data.config import DataConfig
from trackway.data.loader import Loader
from trackway.data.sampling.features import Batch
from trackway.errors import TrackwayError
from trackway.files import AnyPath
from trackway.policies.augment import augment_batch
from trackway.policies.checkpoint import read_spec
from trackway.policies.execution import ExecutionConfig
from trackway.policies.networks.cloning import NetworkConfig
from trackway.policies.spec import PolicySpec
from trackway.registry import NETWORKS
from train.common.action_bounds import require_bounded_actions
from train.common.cli import run_trainer
from train.common.config import OfflineConfig
from train.common.data import open_training_data, require_actions
from train.common.data_settings import BATCHES, CAMERAS, check_data_settings
from train.common.offline import OfflineLearner, Stage, action_error_sums, open_run
from train.common.optimizer import Optimizer, TrainState
from train.runs.run import Run

log = logging.getLogger("trackway.train")

_OTHER_TRAINERS = {"planner": "tseq", "gciql": "gciql", "skills": "skills", "intention": "ppo"}
_DATA_SETTINGS = BATCHES | CAMERAS | {"n_obs", "goal", "sequences", "fps"}
# Its loss gets the whole batch.
_FOR_A_USERS_NETWORK = {
    "scales",
    "delta_fields",
    "transitions",
    "n_step",
    "discount",
    "extra",
    "value_goal",
}


@dataclass(frozen=True)
class BCConfig(OfflineConfig):
    network: Annotated[NetworkConfig, NETWORKS] = field(default_factory=NetworkConfig)
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)

    @classmethod
    def defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        try:
            needs_bounds = _needs_bounds(NETWORKS.parse(values.get("network", {})))
        except ValueError:
            return {}  # Parsing the whole config names the fault by its whole key.
        data = values.get("data")
        modes = data.get("normalize") if isinstance(data, dict) else None
        if isinstance(modes, dict) and modes.get("default") == "bounds_q99":
            return {}  # OpenVLA's is bounded already, and `action` would override it.
        return {"data": {"normalize": {"action": "bounds"}}} if needs_bounds else {}

    def __post_init__(self) -> None:
        if trainer := _OTHER_TRAINERS.get(self.network.kind):
            raise TrackwayError(f"The network '{self.network.kind}' is trained by train.{trainer}.")


class BehaviourCloning(OfflineLearner):
    def __init__(self, config: BCConfig, data: Loader) -> None:
        _check_data(config, data)
        super().__init__(config, data, PolicySpec.for_data(data, config.network, config.execution))
        self._optimizer = Optimizer(config.optimizer, config.steps)
        self.stages = [Stage(data, self.update, self._validation_sums)]

    def initial_state(self) -> TrainState:
        return self._optimizer.init(self.initial_params())

    def inference_params(self, state: TrainState) -> Any:
        return state.inference_params

    def update(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Any]]:
        batch = augment_batch(batch, self.spec.images)
        key, rngs = self.step_keys(state.step)

        def loss(params: Any) -> tuple[jax.Array, dict[str, Any]]:
            total, count = self.apply(params, "loss", batch, key, rngs=rngs)
            return total / jnp.maximum(count, 1), {}

        return self._optimizer.apply_loss(state, loss)

    def _validation_sums(self, params: Any, batch: Batch, key: jax.Array) -> dict[str, Any]:
        loss = self.apply(params, "loss", batch, key)
        return {"loss": loss} | action_error_sums(self.network, params, batch, key)


def _needs_bounds(network: Any) -> bool:
    return getattr(getattr(network, "head", network), "needs_bounds", False)


def _warn_of_unused(config: BCConfig) -> None:
    """Not refused, because changing a preset's `kind` alone leaves the old kind's settings behind."""
    network = config.network
    if network.kind != "bc":
        return
    for key in changed_settings(network):
        if key in ("encoder", "image_history") and not config.data.images:
            log.warning("`network.%s` does nothing without `data.images`.", key)
    for name, part in (("encoder", network.encoder), ("head", network.head)):
        for key in set(changed_settings(part)).intersection(getattr(part, "unused", ())):
            log.warning("`network.%s.%s` does nothing with this %s.", name, key, name)


def _check_data(config: BCConfig, data: Loader) -> None:
    require_actions(data)
    head = getattr(config.network, "head", config.network)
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
    if _needs_bounds(config.network):
        require_bounded_actions(data, f"The {head.kind} head", ", or use the flow head")


def _decoding_as_begun(data: DataConfig, run: Run) -> DataConfig:
    """A run that began before JPEGs were decoded at a reduced scale keeps its pixels."""
    if not (run.latest and data.images):
        return data
    layouts = read_spec(run.latest).structure.layouts.values()
    reductions = [camera.reduction for layout in layouts for camera in layout.cameras.values()]
    return replace(data, reduced_decoding=max(reductions, default=1) > 1)


def train(config: BCConfig, folder: AnyPath) -> TrainState:
    run = open_run(folder, config)
    more: set[str] = set() if config.network.kind == "bc" else _FOR_A_USERS_NETWORK
    check_data_settings(run, config, "bc", _DATA_SETTINGS | more)
    _warn_of_unused(config)
    data = open_training_data(
        _decoding_as_begun(config.data, run), config.record, run.saved_statistics(), run
    )
    run.check_same_data(data.fingerprints)
    return BehaviourCloning(config, data).train(run)


if __name__ == "__main__":
    run_trainer("bc", BCConfig, train)
