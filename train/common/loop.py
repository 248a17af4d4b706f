"""The loop of a trainer that learns from batches: update, log, validate, save and evaluate."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import jax

from trackway.data.mixture import Mixture
from trackway.errors import TrackwayError
from trackway.progress import progress_bar
from train.common.metrics import Metrics
from train.common.run import Run
from train.common.signals import StopSignals
from train.envs import evaluation

log = logging.getLogger("trackway.train")


class Learner(Protocol):
    """An algorithm as the loop sees it. It never logs, saves or reads flags by itself."""

    def update(self, state: Any, batch: Any) -> tuple[Any, Mapping[str, jax.Array]]: ...

    def validate(self, state: Any) -> Mapping[str, float]: ...

    def policy(self, state: Any, dataset: str) -> Any: ...

    def save_policy(self, state: Any, folder: Path) -> None: ...


def fit(run: Run, data: Mixture, learner: Learner, state: Any, batches: Iterator[Any]) -> Any:
    """Train from `run.start_step` to the end, and return the state. A signal saves, then exits."""
    config, step = run.config, run.start_step
    simulator = evaluation.Simulator(config.eval) if config.eval.env else None
    eval_dataset = evaluation.choose_dataset(config.eval, data.names) if simulator else ""
    if simulator:
        simulator.check_fits(learner.policy(state, eval_dataset))

    def is_due(frequency: int) -> bool:
        return step == config.steps or (frequency > 0 and step % frequency == 0)

    def save() -> None:
        if run.latest is None or int(run.latest.name) < step:
            _check_finite(step, outputs)
            run.save(step, state, lambda folder: learner.save_policy(state, folder))

    def evaluate(metrics: Metrics) -> None:
        if simulator and not stop.received and is_due(config.eval_freq):
            with stop.abandonable():
                result = simulator.evaluate(learner.policy(state, eval_dataset), run.folder, step)
                metrics.log(step, evaluation.as_metrics(result))
                bar.write(f"Step {step}: {evaluation.summary(result)}")

    outputs: Mapping[str, jax.Array] = {}
    with (
        run.start(data) as metrics,
        StopSignals() as stop,
        progress_bar("Training", config.steps, step) as bar,
    ):
        if step and evaluation.latest_step(run.folder) != step:  # It was stopped while evaluating.
            evaluate(metrics)
        clock = _Throughput(config.data.batch_size)
        while step < config.steps and not stop.received:
            previous = outputs
            state, outputs = learner.update(state, clock.fetch(batches))
            # Running more than a step ahead of the devices would only pile up batches.
            jax.block_until_ready(previous)
            step += 1
            bar.update()
            if is_due(config.log_freq):
                values = _check_finite(step, outputs)
                metrics.log(step, values | clock.read())
                bar.set_postfix(loss=f"{values['loss']:.4g}", refresh=False)
            if is_due(config.val_freq) and (validation := learner.validate(state)):
                metrics.log(step, validation)
            if is_due(config.save_freq):
                save()
            evaluate(metrics)
        if stop.received and step:
            save()
    if stop.received:
        log.info("Stopped and saved at step %d. Repeat the command to resume.", step)
        raise SystemExit(128 + stop.received)
    log.info("%s is trained to step %d.", run.folder, step)
    return state


def _check_finite(step: int, outputs: Mapping[str, jax.Array]) -> dict[str, float]:
    values = {name: float(value) for name, value in jax.device_get(outputs).items()}
    for name, value in values.items():
        if not math.isfinite(value):
            raise TrackwayError(
                f"The {name} is {value} at step {step}. Earlier checkpoints are kept. "
                "Lower the learning rate, or check the data's normalisation."
            )
    return values


class _Throughput:
    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._since, self._batches, self._waited = time.perf_counter(), 0, 0.0

    def fetch(self, batches: Iterator[Any]) -> Any:
        start = time.perf_counter()
        batch = next(batches)
        self._waited += time.perf_counter() - start
        self._batches += 1
        return batch

    def read(self) -> dict[str, float]:
        """Rates since the last reading."""
        elapsed = time.perf_counter() - self._since
        rates = {
            "samples_per_second": self._batches * self._batch_size / elapsed,
            "data_wait_share": self._waited / elapsed,
        }
        self._since, self._batches, self._waited = time.perf_counter(), 0, 0.0
        return rates
