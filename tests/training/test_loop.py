"""The shared loop: what it logs, and when it validates and evaluates."""

import json
import os
import signal
import sys
import types

import numpy as np
import pytest

from tests.support import demo, make_dataset
from tests.support.training import metric, train
from trackway.config import parse
from train.common import loop
from train.common.config import TrainConfig
from train.common.optimizer import OptimizerConfig, make_schedule
from train.runs.run import Run


class Counter(loop.Learner):
    """Update n has the loss n. An advance takes up to three, and a second of the clock for each."""

    statistics, stop_at, now = {}, None, 0.0

    def advance(self, state, step, until):
        numbers = np.arange(step, min(until, step + 3)) + 1.0
        self.now += len(numbers)
        if numbers[-1] == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        metrics = {"loss": numbers, "learning_rate": numbers, "q_max": -numbers, "q_min": numbers}
        metrics |= {"stage": sum(step >= end for end in self.stage_ends), "train/coverage": step}
        return loop.Advance(state, int(numbers[-1]), metrics, len(numbers))

    def validate(self, state, step):
        self.now += 100
        return {"val/loss": step}

    def save_policy(self, state, step, folder):
        self.now += 1000

    def describe(self, state, folder):
        (folder / "map.png").write_bytes(b"")
        return {}


class Scores:
    def __init__(self, learner):
        self._learner = learner

    def check_fits(self, make_policy):
        pass

    def evaluate(self, make_policy, folder):
        self._learner.now += 10_000
        (folder / "video.mp4").write_bytes(b"")
        return {"env": "none", "episodes": 1, "length": 1}


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Checkpoints here hold no policy and no state."""
    monkeypatch.setattr("train.runs.run.save_tree", lambda *_: None)
    monkeypatch.setattr("train.runs.resuming._check_whole", lambda _: None)
    monkeypatch.setattr("trackway.checkpoints.read_statistics", lambda _: {})
    monkeypatch.setattr(
        "trackway.checkpoints.list_checkpoints",
        lambda run: sorted(run.glob("checkpoints/[0-9]*"), key=lambda path: int(path.name)),
    )

    def fit(attributes=(), **settings):
        learner = Counter()
        vars(learner).update(attributes)
        monkeypatch.setattr(loop, "time", types.SimpleNamespace(perf_counter=lambda: learner.now))
        config = parse(TrainConfig, {"curves": False, "tensorboard": False, **settings})
        loop.fit(Run(tmp_path / "run", config), learner, None, Scores(learner))
        return tmp_path / "run"

    return fit


def test_a_row_has_the_windows_means_extremes_and_last_gauges(fit):
    folder = fit(steps=14, log_freq=10, val_freq=4)
    assert metric(folder, "loss") == [(10, 5.5), (14, 12.5)]
    assert metric(folder, "learning_rate") == [(10, 10), (14, 14)]
    assert metric(folder, "train/coverage") == [(10, 8), (14, 12)]
    assert metric(folder, "q_max") == [(10, -1), (14, -11)]
    assert metric(folder, "q_min") == [(10, 1), (14, 11)]


def test_a_run_that_is_stopped_inside_a_window_logs_all_of_it(fit):
    with pytest.raises(SystemExit):
        fit({"stop_at": 3}, steps=20, log_freq=10)
    folder = fit(steps=20, log_freq=10)
    assert metric(folder, "loss") == [(10, 5.5), (20, 15.5)]
    assert "window" not in json.loads((folder / "checkpoints/20/progress.json").read_text())


@pytest.mark.parametrize("stages", [{"stage_ends": (4, 8)}, {"stage_steps": 4}])
def test_a_stages_end_closes_the_window_and_is_validated(fit, stages):
    folder = fit(stages, steps=11, log_freq=10, val_freq=0)
    assert metric(folder, "loss") == [(4, 2.5), (8, 6.5), (10, 9.5), (11, 11)]
    assert [step for step, _ in metric(folder, "val/loss")] == [4, 8, 11]


def test_updates_validation_saving_and_evaluation_are_timed_apart(fit):
    folder = fit(steps=8, log_freq=0, val_freq=3, save_freq=5, eval_freq=7)
    assert metric(folder, "time/updates") == [(8, 8)]
    assert metric(folder, "time/validation") == [(3, 100), (6, 100), (8, 100)]
    assert metric(folder, "time/saving") == [(5, 1000), (8, 1000)]
    assert metric(folder, "time/evaluation") == [(7, 10_000), (8, 10_000)]


def test_only_a_new_run_is_evaluated_at_step_0(fit):
    for steps in (2, 4):
        folder = fit({"evaluates_at_start": True}, steps=steps)
    assert [step for step, _ in metric(folder, "eval/length")] == [0, 2, 4]


def test_weights_and_biases_gets_an_evaluations_pictures_and_videos(fit, tmp_path, monkeypatch):
    rows = []
    run = types.SimpleNamespace(log=rows.append, finish=list, define_metric=lambda *_, **__: None)
    wandb = types.SimpleNamespace(
        init=lambda **_: run,
        Image=lambda path: ("image", path),
        Video=lambda p, format: (format, p),
    )
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    (fit(steps=1) / "curves.png").touch()
    for path in (tmp_path / "run").glob("*.*"):
        os.utime(path, (0, 0))
    folder = fit(steps=2, project="p")
    media = {
        "eval/map": ("image", f"{folder}/map.png"),
        "eval/video": ("mp4", f"{folder}/video.mp4"),
    }
    assert [row for row in rows if "eval/map" in row] == [{"step": 2, **media}]


@pytest.mark.parametrize("feed", ["indexed", pytest.param("device", marks=pytest.mark.long)])
def test_the_logged_loss_is_the_mean_of_the_windows_updates(tmp_path, feed):
    datasets = {"d": make_dataset(tmp_path / "d", [demo(40, action=1)])}
    for every in (1, 20):
        train(tmp_path / str(every), datasets, {"feed": feed}, log_freq=every, scan_steps=15)
    each = [loss for _, loss in metric(tmp_path / "1", "loss")]
    expected = [(20, np.mean(each[:20])), (30, np.mean(each[20:]))]
    np.testing.assert_allclose(metric(tmp_path / "20", "loss"), expected, rtol=1e-5)


def test_the_inverse_square_root_schedule_halves_after_three_timescales():
    config = OptimizerConfig(learning_rate=3e-4, schedule="inverse_sqrt", warmup_steps=2_000)
    schedule = make_schedule(config, 400_000)
    rates = [float(schedule(step)) for step in (1_000, 2_000, 32_000, 152_000)]
    assert rates == pytest.approx([1.5e-4, 3e-4, 1.5e-4, 0.75e-4], rel=1e-3)
    assert make_schedule(OptimizerConfig(schedule="inverse_sqrt", timescale=1), 5)(3) == 5e-4
