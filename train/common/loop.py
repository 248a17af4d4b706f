"""The loop of every trainer: advance, log, validate, save and evaluate."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from trackway.data.stats.statistics import Statistics
from trackway.errors import TrackwayError
from trackway.policies.checkpoint import make_policy, save_policy
from trackway.policies.pretrained.text import TextEncoder
from trackway.policies.probe import Examples
from trackway.policies.spec import PolicySpec
from trackway.progress import progress_bar
from train.common.log_window import LogWindow
from train.distributed import hosts
from train.distributed.signals import StopSignals
from train.envs import evaluation
from train.runs.run import Run

log = logging.getLogger("trackway.train")

_ADVANCES_BETWEEN_POLLS = 10  # Asking every process whether it got a signal makes all of them wait.


class Advance(NamedTuple):
    """What some updates led to. The devices may still be working on it."""

    state: Any
    step: int
    metrics: Mapping[str, Any]  # a value for each update, or one for them all
    samples: int
    waited: float = 0.0  # seconds, for data
    describe_batch: Callable[[int], str] | None = None  # what the n-th update learned from


class Learner:
    """An algorithm as the loop sees it. It never logs, saves or reads flags by itself.

    Attributes:
        stage_steps: The length of every stage, or 0. A stage's end stops an advance, closes the
            logging window and is validated.
        stage_ends: The steps at which stages end, where their lengths differ.
        evaluates_at_start: Whether a new run is also evaluated at step 0.
        gauges: Patterns for the metrics whose last value is logged. Of `*_max` and `*_min` it is
            the extreme since the last row, and of any other the mean.
    """

    spec: PolicySpec
    network: Any
    statistics: Mapping[str, Statistics]
    examples: Examples
    text_encoder: TextEncoder | None = None
    stage_steps = 0
    stage_ends: tuple[int, ...] = ()
    evaluates_at_start = False
    gauges: tuple[str, ...] = ("stage", "learning_rate", "target_divergence", "train/*")

    def advance(self, state: Any, step: int, until: int) -> Advance:
        """Learn for a moment, stopping at step `until` or as soon after it as possible."""
        raise NotImplementedError

    def inference_params(self, state: Any) -> Any:
        raise NotImplementedError

    def validate(self, state: Any, step: int) -> Mapping[str, float]:
        return {}

    def can_act(self, step: int) -> bool:
        return True

    def to_save(self, state: Any) -> Any:
        """The training state as a checkpoint holds it. Every process calls this."""
        return state

    def describe(self, state: Any, folder: Path) -> Mapping[str, Any]:
        """Further results for an evaluation. It may leave pictures in `folder`."""
        return {}

    def statistics_of(self, state: Any) -> Mapping[str, Statistics]:
        return self.statistics

    def examples_of(self, state: Any) -> Examples:
        return self.examples

    def apply(self, params: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return self.network.apply({"params": params}, *inputs, method=method, **options)

    def policy(self, state: Any, dataset: str) -> Any:
        params, statistics = self.inference_params(state), self.statistics_of(state)[dataset]
        return make_policy(self.spec, params, dataset, statistics, self.text_encoder)

    def save_policy(self, state: Any, step: int, folder: Path) -> None:
        params = jax.device_get(self.inference_params(state))
        spec = dataclasses.replace(self.spec, can_act=self.can_act(step))
        statistics, examples = self.statistics_of(state), self.examples_of(state)
        save_policy(folder, spec, params, statistics, examples, self.text_encoder)


def fit(run: Run, learner: Learner, state: Any, evaluator: Any = None) -> Any:
    """Train from `run.start_step` to the end, and return the state. A signal saves, then exits."""
    config, step, end = run.config, run.start_step, run.config.total_steps
    evaluator = evaluator or evaluation.Evaluator(config.eval, learner.spec)
    frequencies = [config.log_freq, config.val_freq, config.save_freq, config.eval_freq]
    frequencies.append(learner.stage_steps)
    window = LogWindow(learner.gauges, run.open_window)

    def policy_for(dataset: str) -> Any:
        return learner.policy(state, dataset)

    def is_due(frequency: int) -> bool:
        return step >= end or (frequency > 0 and step // frequency > before // frequency)

    def ends_stage() -> bool:
        return is_due(learner.stage_steps) or any(before < at <= step for at in learner.stage_ends)

    def next_stop() -> int:
        multiples = [(step // every + 1) * every for every in frequencies if every]
        return min([end, *multiples, *(at for at in learner.stage_ends if at > step)])

    def validate() -> None:
        start = time.perf_counter()
        if values := learner.validate(state, step):
            run.log(step, {**values, "time/validation": time.perf_counter() - start})

    def save() -> None:
        start, run.open_window = time.perf_counter(), window.entries
        run.save(step, learner.to_save(state), functools.partial(learner.save_policy, state, step))
        run.log(step, {"time/saving": time.perf_counter() - start})

    def evaluate() -> None:
        if evaluator and hosts.is_first() and learner.can_act(step) and not stop.received:
            with stop.abandonable():
                start = time.perf_counter()
                with run.showing_media(step):
                    result = evaluator.evaluate(policy_for, run.folder)
                    result |= learner.describe(state, run.folder)
                evaluation.write_result(run.folder, step, result)
                timing = {"time/evaluation": time.perf_counter() - start}
                run.log(step, evaluation.as_metrics(result) | timing)
                bar.write(f"Step {step}: {evaluation.summary(result)}")

    evaluator.check_fits(policy_for)
    with (
        run.start(learner.statistics_of(state)),
        StopSignals() as stop,
        progress_bar(
            "Training", end, min(step, end), hidden=step >= end or not hosts.is_first()
        ) as bar,
    ):
        before = step - 1
        if step and is_due(config.eval_freq) and evaluation.latest_step(run.folder) != step:
            evaluate()  # It was stopped while evaluating.
        elif not step and learner.evaluates_at_start:
            evaluate()
        clock, advances, signal = _Throughput(), 0, 0
        unchecked: tuple[Advance, int] | None = None
        while step < end and not signal:
            until = next_stop()
            before, latest = step, learner.advance(state, step, until)
            # Await the advance before, so that the devices always have work, but no pile of it.
            if unchecked:
                window.add(_checked_metrics(unchecked[0]), unchecked[1])
            state, step, advances = latest.state, latest.step, advances + 1
            unchecked = latest, max(step - before, 1)
            clock.add(latest)
            bar.update(min(step, end) - before)
            if jax.process_count() == 1 or advances % _ADVANCES_BETWEEN_POLLS == 0:
                signal = int(hosts.gather(stop.received or 0).max())
            if step < until and not signal:
                continue
            window.add(_checked_metrics(latest), unchecked[1])
            unchecked = None
            if is_due(config.log_freq) or ends_stage():
                values = window.close()
                run.log(step, values | clock.read())
                shown = {name: f"{values[name]:.4g}" for name in ("loss",) if name in values}
                bar.set_postfix(shown | clock.summary, refresh=False)
            with clock.paused():
                if is_due(config.val_freq) or ends_stage():
                    validate()
                if is_due(config.save_freq) or signal:
                    save()
                if is_due(config.eval_freq):
                    evaluate()
        signal = int(hosts.gather(stop.received or 0).max())
    if signal:
        log.info("Stopped and saved at step %d. Repeat the command to resume.", step)
        raise SystemExit(128 + signal)
    log.info("%s is trained to step %d%s.", run.place, step, ", and not kept" * config.debug)
    return state


def _checked_metrics(advance: Advance) -> dict[str, np.ndarray]:
    """The metrics on the host, provided that those of every update are finite."""
    metrics = {
        name: np.atleast_1d(value) for name, value in jax.device_get(advance.metrics).items()
    }
    faults = [
        (int(np.isfinite(values).argmin()) - len(values), not name.endswith("loss"), name)
        for name, values in metrics.items()
        if not np.isfinite(values).all()
    ]
    if faults:
        update, _, name = min(faults)
        batch = (
            f" Its batch held {advance.describe_batch(update)}." if advance.describe_batch else ""
        )
        raise TrackwayError(
            f"The {name} is {metrics[name][update]} at step {advance.step + update + 1}.{batch} "
            "Earlier checkpoints are kept. Lower the learning rate, or exclude bad episodes."
        )
    return metrics


class _Throughput:
    def __init__(self) -> None:
        self._since, self._samples, self._waited = time.perf_counter(), 0, 0.0
        self.summary: dict[str, str] = {}

    def add(self, advance: Advance) -> None:
        self._samples += advance.samples
        self._waited += advance.waited

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def read(self) -> dict[str, float]:
        """Rates, and the seconds spent on updates, since the last reading."""
        elapsed = time.perf_counter() - self._since
        rate, share = self._samples / elapsed, self._waited / elapsed
        self._since, self._samples, self._waited = time.perf_counter(), 0, 0.0
        self.summary = {"samples/s": f"{rate:,.0f}", "waiting": f"{share:.0%}"}
        return {"samples_per_second": rate, "data_wait_share": share, "time/updates": elapsed}
