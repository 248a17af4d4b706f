"""Behaviour cloning: `trackway train bc --data DATASET`.

It follows the code of jhejna/openx. The `ddpm` head is that of Chi et al., "Diffusion Policy".

    loss = sum of the head's loss over a chunk's real actions / the number of those actions

The head's loss is the squared or absolute error, a cross-entropy over bins, or the error of a
predicted noise or velocity. Padded steps and columns reach neither the loss nor a denoiser's input.

Unlike in the reference, statistics leave out the validation episodes, and past states are not zeroed
by default. configs/bc/robomimic.py has the published settings, and lists the smaller differences.

`CloningNetwork.loss` holds the sum, each head's `losses` the term, and `BehaviourCloning.update`
the step. docs/cloning.md has the settings, docs/pretrained.md those for pretrained encoders and
instructions, and docs/fine-tuning.md those for `--init`.
"""

from train.common.arguments import check_command

if __name__ == "__main__":
    check_command("bc", __doc__)

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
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
from trackway.policies.checkpoint import read_spec, read_text_encoder
from trackway.policies.execution import ExecutionConfig
from trackway.policies.networks.cloning import NetworkConfig
from trackway.policies.pretrained.text import TextEncoder, TextEncoderConfig
from trackway.policies.spec import PolicySpec
from trackway.registry import NETWORKS
from train.common.action_bounds import require_bounded_actions
from train.common.cli import run_trainer
from train.common.config import OfflineConfig
from train.common.data import open_training_data, require_actions
from train.common.data_settings import BATCHES, CAMERAS, check_data_settings
from train.common.offline import OfflineLearner, Stage, action_error_sums, open_run
from train.common.optimizer import Optimizer, TrainState
from train.finetuning.config import InitConfig
from train.finetuning.old_run import OldRun
from train.finetuning.start import relative_rates, starting_params
from train.runs.run import Run

log = logging.getLogger("trackway.train")

_OTHER_TRAINERS = {"planner": "tseq", "gciql": "gciql", "skills": "skills", "intention": "ppo"}
_DATA_SETTINGS = BATCHES | CAMERAS | {"n_obs", "goal", "sequences", "fps", "language"}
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
    # What embeds instructions, with `data.language`.
    text_encoder: TextEncoderConfig = field(default_factory=TextEncoderConfig)
    init: InitConfig = field(default_factory=InitConfig)
    freeze: tuple[str, ...] = ()  # parts of the network, such as `encoder` or `trunk.layer_0`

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
    def __init__(self, config: BCConfig, data: Loader, resumed: Path | None = None) -> None:
        """A run that is `resumed` from a checkpoint finds all there, and loads nothing else."""
        _check_data(config, data)
        self._config, self._is_new, self._old = config, resumed is None, None
        if self._is_new and config.init.run:
            self._old = OldRun(config.init.run, config.text_encoder)
        if config.data.language:
            self.text_encoder = self._open_text_encoder(resumed)
        width = self.text_encoder.width if self.text_encoder else None
        spec = PolicySpec.for_data(data, config.network, config.execution, width)
        super().__init__(config, data, spec)
        shapes = self._jitted_init.eval_shape(jax.random.key(0))
        rates = relative_rates(shapes, spec, config.freeze, config.optimizer.learning_rate)
        self._optimizer = Optimizer(config.optimizer, config.steps, rates)
        self.stages = [Stage(data, self.update, self._validation_sums)]

    def initial_state(self) -> TrainState:
        config, params = self._config, self.initial_params()
        if self._is_new:
            params = starting_params(params, self.spec, self._old, config.init, config.freeze)
        return self._optimizer.init(params)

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

    def _open_text_encoder(self, resumed: Path | None) -> TextEncoder:
        if resumed:
            return read_text_encoder(resumed, remembered=None)
        if self._old and self._old.text_encoder:
            return self._old.text_encoder
        settings = self._config.text_encoder
        return TextEncoder(settings.weights, settings.revision, remembered=None)


def _needs_bounds(network: Any) -> bool:
    return getattr(getattr(network, "head", network), "needs_bounds", False)


def _warn_of_unused(config: BCConfig) -> None:
    """Not refused, because changing a preset's `kind` alone leaves the old kind's settings behind."""
    network = config.network
    if changed_settings(config.text_encoder) and not config.data.language:
        log.warning("`text_encoder` does nothing without `data.language`.")
    if network.kind != "bc":
        return
    for key in changed_settings(network):
        if key in ("encoder", "image_history") and not config.data.images:
            log.warning("`network.%s` does nothing without `data.images`.", key)
        if key.startswith("language_") and not config.data.language:
            log.warning("`network.%s` does nothing without `data.language`.", key)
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


def _ignoring_language_as_begun(config: BCConfig, run: Run) -> BCConfig:
    """Trackway 0.1.0 took `data.language` and read no instruction. Such a run resumes as it was."""
    if not (run.latest and config.data.language) or read_spec(run.latest).instruction_width:
        return config
    log.warning("`data.language` is ignored: this run began without reading instructions.")
    return replace(config, data=replace(config.data, language=False))


def _log_statistics(config: BCConfig, data: Loader) -> None:
    for name in data.names if config.init.run else ():
        settings = data.config.datasets[name]
        source = getattr(settings.statistics, "path", settings.statistics)
        if source:
            log.info("Statistics of '%s': the old ones, from %s.", name, source)
        elif not settings.statistics_of:
            log.info(
                "Statistics of '%s': new ones, measured on its data. On the same robot, "
                "--config.init.statistics=old keeps the old ones.",
                name,
            )


def train(config: BCConfig, folder: AnyPath) -> TrainState:
    run = open_run(folder, config)
    more: set[str] = set() if config.network.kind == "bc" else _FOR_A_USERS_NETWORK
    check_data_settings(run, config, "bc", _DATA_SETTINGS | more)
    _warn_of_unused(config)
    config = _ignoring_language_as_begun(config, run)
    settings = config.init.with_statistics(_decoding_as_begun(config.data, run))
    data = open_training_data(settings, config.record, run.saved_statistics(), run)
    run.check_same_data(data.fingerprints)
    _log_statistics(config, data)
    return BehaviourCloning(config, data, run.latest).train(run)


if __name__ == "__main__":
    run_trainer("bc", BCConfig, train)
