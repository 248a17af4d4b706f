"""The multiscale planner: `trackway train tseq --data DATASET`.

The method is TSeq, published as Recursive Skip-Step Planning (RSP) in Wang et al., "Are Expressive
Models Truly Necessary for Offline RL?". Each stage is a Gaussian, and the coarsest scale comes first:

    planner k:  loss = -log p(delta_k | state, goal, coarser deltas + their planners' noise)
    actor:      loss = -log p(action | state, goal, all deltas + their planners' noise)

One stage is trained at a time, for `steps` updates.

Unlike in the reference, inputs and targets are normalised by default, and deviations have a floor. The
actor may be shown only some fields. The first stage may be guided towards the goal, as in Ho and
Salimans, "Classifier-Free Diffusion Guidance".

`PlannerNetwork.loss` holds the losses, `Planner.update` the step, and `open_stage_data` the choice of
the episodes whose actions are used. docs/planner.md has the settings.
"""

from train.common.arguments import check_command

if __name__ == "__main__":
    check_command("tseq", __doc__)

import dataclasses
import functools
import itertools
import logging
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from pydantic import Field, PositiveInt

from trackway.data.fields.names import misplaced_fields
from trackway.data.loader import Loader
from trackway.data.sampling.features import Batch
from trackway.data.stats.statistics import Statistics
from trackway.errors import TrackwayError
from trackway.files import AnyPath
from trackway.policies.execution import ExecutionConfig
from trackway.policies.networks.planner import ACTOR, PlannerConfig, stage_names
from trackway.policies.spec import PolicySpec
from train.common.cli import run_trainer
from train.common.config import OfflineConfig
from train.common.data import open_for_run, open_training_data, require_state_alone
from train.common.data_settings import BATCHES, check_data_settings
from train.common.offline import OfflineLearner, Stage, action_error_sums, open_run
from train.common.optimizer import Optimizer, TrainState
from train.runs.run import Run

log = logging.getLogger("trackway.train")

State = dict[str, TrainState]  # by stage

_DATA_SETTINGS = BATCHES | {"n_obs", "goal", "sequences", "scales", "delta_fields", "fps"}


@dataclass(frozen=True)
class TSeqConfig(OfflineConfig):
    network: PlannerConfig = field(default_factory=PlannerConfig)
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)
    action_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0  # of episodes, for the actor
    # In place of `steps`, for stages such as `scale_16` or `actor`.
    stage_steps: dict[str, PositiveInt] = field(default_factory=dict)

    # `steps` is what divides the stages.
    free_to_change: ClassVar = tuple(key for key in OfflineConfig.free_to_change if key != "steps")

    @property
    def total_steps(self) -> int:
        return sum(self.steps_by_stage.values())

    @property
    def steps_by_stage(self) -> dict[str, int]:
        """In the order of training."""
        return dict.fromkeys(stage_names(self.data.scales), self.steps) | self.stage_steps

    def __post_init__(self) -> None:
        names = stage_names(self.data.scales)
        if unknown := self.stage_steps.keys() - set(names):
            raise TrackwayError(
                f"`stage_steps` names '{min(unknown)}'. The stages are: {', '.join(names)}."
            )
        if self.network.guidance != 1 and not self.data.goal:
            raise TrackwayError(
                "`network.guidance` steers towards a goal. Set `data.goal`, with the source "
                "`recorded` if the goal is a state field."
            )
        if self.network.guidance == 1 and self.network.goal_dropout != PlannerConfig.goal_dropout:
            raise TrackwayError("`network.goal_dropout` does nothing without `network.guidance`.")

    @classmethod
    def defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"data": {"scales": [1, 4, 16], "feed": "device"}, "optimizer": {"weight_decay": 0}}


class Planner(OfflineLearner):
    def __init__(self, config: TSeqConfig, data: Loader, actor_data: Loader) -> None:
        super().__init__(config, data, PolicySpec.for_data(data, config.network, config.execution))
        steps = config.steps_by_stage
        self._optimizers = {name: Optimizer(config.optimizer, steps[name]) for name in steps}
        self._names, self._ends = list(steps), tuple(itertools.accumulate(steps.values()))
        self.stage_steps = 0 if config.stage_steps else config.steps
        self.stages = [
            Stage(
                actor_data if name == ACTOR else data,
                functools.partial(self.update, stage),
                functools.partial(self._validation_sums, stage),
            )
            for stage, name in enumerate(self._names)
        ]

    @property
    def stage_ends(self) -> tuple[int, ...]:  # type: ignore[override]
        return self._ends

    def initial_state(self) -> State:
        params = self.initial_params()
        return {name: self._optimizers[name].init(params[name]) for name in params}

    def inference_params(self, state: State) -> Any:
        return {name: stage.inference_params for name, stage in state.items()}

    def can_act(self, step: int) -> bool:
        return step > self._start_of(len(self.stages) - 1)

    def update(self, stage: int, state: State, batch: Batch) -> tuple[State, dict[str, Any]]:
        name = self._names[stage]
        key, rngs = self.step_keys(self._start_of(stage) + state[name].step)

        def loss(stage_params: Any) -> tuple[jax.Array, dict[str, Any]]:
            params = self.inference_params(state) | {name: stage_params}
            total, count = self.apply(params, "loss", batch, key, stage, rngs=rngs)
            return total / jnp.maximum(count, 1), {}

        learned, metrics = self._optimizers[name].apply_loss(state[name], loss)
        return state | {name: learned}, metrics | {"stage": stage, f"{name}/loss": metrics["loss"]}

    def _start_of(self, stage: int) -> int:
        return (0, *self.stage_ends)[stage]

    def _validation_sums(self, stage: int, params: Any, batch: Batch, key: Any) -> dict[str, Any]:
        name = self._names[stage]
        loss = self.apply(params, "loss", batch, key, stage)
        errors = action_error_sums(self.network, params, batch, key) if name == ACTOR else {}
        return {f"{name}/loss": loss, **errors}


def open_stage_data(
    config: TSeqConfig, saved: dict[str, Statistics] | None, run: Run | None = None
) -> tuple[Loader, Loader]:
    """All the data, for the planners, and the episodes whose actions the actor may use."""
    data = open_training_data(config.data, config.record, saved, run)
    _check_data(config, data)
    acting = [name for name in data.names if data.structure.layouts[name].action]
    for name in set(data.names) - set(acting):
        sharing = {config.data.datasets[actor].statistics_of or actor for actor in acting}
        if (config.data.datasets[name].statistics_of or name) not in sharing:
            log.warning(
                "Datasets '%s' and '%s' are normalised apart, so one place looks like two. If they "
                "are one robot's, add --config.data.datasets.%s.statistics_of=%s.",
                *(name, acting[0], acting[0], name),
            )
    if acting == data.names and config.action_fraction == 1:
        return data, data
    datasets = {
        name: dataclasses.replace(
            dataset,
            weight=dataset.weight * (name in acting),
            fraction=dataset.fraction * config.action_fraction,
            statistics_of=dataset.statistics_of if dataset.statistics_of in acting else None,
        )
        for name, dataset in config.data.datasets.items()
    }
    labelled = dataclasses.replace(config.data, datasets=datasets)
    if saved is None:
        # Not even the statistics of the other episodes' actions are used.
        statistics = dict(data.statistics)
        for name, measured in open_for_run(labelled, None, run, "actions").statistics.items():
            actions = {
                key: entry for key, entry in measured.items() if key.split("/")[0] == "action"
            }
            statistics[name] = statistics[name] | actions
        data = open_for_run(config.data, statistics, run, "training")
    actor_data = open_for_run(labelled, data.statistics, run, "actions")
    if any(
        getattr(actor_data.structure, p) != getattr(data.structure, p) for p in ("state", "delta")
    ):
        raise TrackwayError(
            "The datasets without actions have state fields that those with actions lack, so the "
            "actor cannot learn them. Name the shared ones in `data.state`."
        )
    for name, layout in actor_data.structure.layouts.items():
        if fields := misplaced_fields(layout, data.structure.layouts[name]):
            raise TrackwayError(
                f"Dataset '{name}' has the joints of '{fields[0]}' in another order than the datasets "
                "without actions. Select its columns in their order."
            )
    return data, actor_data


def _check_data(config: TSeqConfig, data: Loader) -> None:
    require_state_alone(data, "tseq")
    structure, network = data.structure, config.network
    if not structure.action:
        raise TrackwayError(
            "No dataset has actions, and the actor needs a few. Add a dataset that has with --data."
        )
    for setting, fields, known in (
        ("actor_fields", network.actor_fields, structure.state | structure.goal),
        ("actor_delta_fields", network.actor_delta_fields, structure.delta),
    ):
        if unknown := set(fields or ()) - set(known):
            raise TrackwayError(
                f"network.{setting} names '{min(unknown)}'. Choose from: {', '.join(known)}."
            )
    if network.actor_fields == () and not (structure.delta and network.actor_delta_fields != ()):
        raise TrackwayError("The actor would see nothing. Give `data.scales` or `actor_fields`.")


def train(config: TSeqConfig, folder: AnyPath) -> State:
    run = open_run(folder, config)
    check_data_settings(run, config, "tseq", _DATA_SETTINGS)
    data, actor_data = open_stage_data(config, run.saved_statistics(), run)
    run.check_same_data(data.fingerprints)
    return Planner(config, data, actor_data).train(run)


if __name__ == "__main__":
    run_trainer("tseq", TSeqConfig, train)
