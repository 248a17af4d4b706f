"""What trainers that learn from batches share: stages, feeds and validation."""

import bisect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trackway.data.indexed import IndexedData
from trackway.data.loader import Loader
from trackway.data.sampling.features import Batch
from trackway.files import AnyPath
from trackway.policies.spec import PolicySpec
from train.common.config import OfflineConfig
from train.common.device_feed import DeviceFeed, Update
from train.common.feeding import HostFeeding, ScannedFeeding, on_devices
from train.common.loop import Advance, Learner, fit
from train.distributed.sharding import Placement
from train.runs.run import Run

# (acting weights, batch, key) -> name -> (a sum, how many values it covers)
Sums = Callable[[Any, Batch, jax.Array], dict[str, tuple[Any, Any]]]

ACTION_ERROR = "action_error"


class Stage(NamedTuple):
    """Updates of one kind."""

    data: Loader
    update: Update
    validation_sums: Sums


class OfflineLearner(Learner):
    stages: list[Stage]

    def __init__(self, config: OfflineConfig, data: Loader, spec: PolicySpec) -> None:
        self.config, self.spec, self.statistics = config, spec, data.statistics
        self.examples = {name: data.example(name) for name in data.names}
        self.placement, self.stage_steps = Placement(), config.steps
        self.network = spec.build_network(jnp.dtype(config.precision))
        self._jitted_init = jax.jit(spec.initial_params)  # One trace gives shapes and weights.
        self._feeding: tuple[int, HostFeeding | ScannedFeeding] | None = None
        self._device_feeds: dict[int, DeviceFeed] = {}
        self._jitted_sums: dict[Sums, Any] = {}

    @property
    def stage_ends(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self.stage_steps * (number + 1) for number in range(len(self.stages)))

    def initial_state(self) -> Any:
        raise NotImplementedError

    def initial_params(self) -> Any:
        return self._jitted_init(jax.random.key(self.config.seed))

    def step_keys(self, step: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
        """A key for the loss, and those for the layers. The same step draws the same again."""
        key, dropout = jax.random.split(jax.random.fold_in(jax.random.key(self.config.seed), step))
        return key, {"dropout": dropout}

    def train(self, run: Run) -> Any:
        for data, *_ in self.stages:  # An empty slice must fail now, and not after hours.
            for name in data.names:
                if data.config.datasets[name].val_split:
                    next(data.validation(name), None)
        return fit(run, self, self.placement.replicate(run.restore(self.initial_state())))

    def advance(self, state: Any, step: int, until: int) -> Advance:
        number = bisect.bisect_right(self.stage_ends, step)
        if self._feeding is None or self._feeding[0] != number:
            self._feeding = number, self._feed(self.stages[number])
        return self._feeding[1].advance(state, step, min(until, self.stage_ends[number]))

    def validate(self, state: Any, step: int) -> dict[str, float]:
        """Means over each dataset's held-out samples, with the same noise at every step."""
        data, _, sums = self.stages[bisect.bisect_left(self.stage_ends, step)]
        if sums not in self._jitted_sums:
            self._jitted_sums[sums] = jax.jit(
                lambda params, batch, number: sums(params, batch, jax.random.key(number)),
                out_shardings=self.placement.replicated,
            )
        params = self.inference_params(state)
        metrics: dict[str, float] = {}
        for name in data.names:
            batches = data.validation(name, jax.process_index(), jax.process_count())
            placed = (on_devices(batch, self.placement, self.text_encoder) for batch in batches)
            parts = [
                jax.device_get(self._jitted_sums[sums](params, batch, n))
                for n, batch in enumerate(itertools.islice(placed, self.config.val_steps))
            ]
            totals = (
                jax.tree.map(lambda *values: np.sum(values, 0, np.float64), *parts) if parts else {}
            )
            means = _means(totals, data.codecs[name].action_units)
            metrics |= {f"val/{name}/{key}": value for key, value in means.items()}
        return metrics

    def _feed(self, stage: Stage) -> HostFeeding | ScannedFeeding:
        if stage.data.config.feed != "device":
            return HostFeeding(stage.data, stage.update, self.placement, self.text_encoder)
        assert isinstance(stage.data, IndexedData)
        if id(stage.data) not in self._device_feeds:  # Only one mixture is kept on the devices.
            self._device_feeds = {
                id(stage.data): DeviceFeed(stage.data, self.placement, self.text_encoder)
            }
        feed = self._device_feeds[id(stage.data)]
        return ScannedFeeding(stage.data, stage.update, feed, self.config.scan_steps)


def open_run(folder: AnyPath, config: OfflineConfig) -> Run:
    """With the checks that need no data, since opening that can take minutes."""
    Placement().check_batch_size(config.data.batch_size)
    return Run(folder, config)


def action_error_sums(network: Any, params: Any, batch: Batch, key: jax.Array) -> dict[str, Any]:
    """How far the actions that the network would take are from the recorded ones, by column."""
    mask = batch["action_mask"]
    keys = jax.random.bits(key, (len(mask),), jnp.uint32)
    errors = network.apply({"params": params}, batch, keys)["action"] - batch["action"]
    return {ACTION_ERROR: (jnp.square(jnp.where(mask, errors, 0)).sum((0, 1)), mask.sum((0, 1)))}


def _means(totals: dict[str, Any], units: Mapping[str, tuple[slice, Any]]) -> dict[str, float]:
    squares, counts = totals.pop(ACTION_ERROR, (None, np.zeros(0)))
    means = {name: total / count for name, (total, count) in totals.items() if count}
    if counts.any():
        fields = {name: squares[at] / counts[at] * size**2 for name, (at, size) in units.items()}
        means["action_mse"] = np.concatenate(list(fields.values())).mean()
        means["action_rmse"] = np.sqrt(means["action_mse"])
        if len(fields) > 1:  # Their units may differ.
            means |= {
                f"action_rmse/{name}": np.sqrt(errors.mean()) for name, errors in fields.items()
            }
    return means
