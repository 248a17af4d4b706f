"""Where a run's results go: buckets, dashboards and the cache of compiled code."""

import json
import struct
import sys

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event
from upath import UPath

import trackway
from tests.support import assert_same, demo, make_dataset, run
from tests.support.training import metric, train
from trackway import TrackwayError
from train import evaluate


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return {"d": make_dataset(tmp_path_factory.mktemp("outputs") / "d", [demo(40, action=1)])}


def test_a_run_in_a_bucket_resumes_loads_and_is_evaluated(datasets, tmp_path):
    bucket = UPath(f"memory://{tmp_path.name}/run")
    whole = train(bucket, datasets, save_freq=10)
    losses = metric(bucket, "loss")
    (bucket / "checkpoints/30/policy.json").unlink()  # As if killed while uploading.
    assert_same(train(bucket, datasets, save_freq=10, keep_checkpoints=2), whole)
    assert metric(bucket, "loss") == losses and len(losses) == 30
    assert sorted(path.name for path in (bucket / "checkpoints").iterdir()) == ["20", "30"]
    assert [
        start["step"] for start in json.loads((bucket / "starts.json").read_text())["starts"]
    ] == [0, 20]
    assert_same(trackway.load_policy(str(bucket)).params, whole)
    evaluate.main(
        [str(bucket), "--env", "Pendulum-v1", "--episodes", "1", "--config.eval.videos=0"]
    )
    assert json.loads((bucket / "eval.json").read_text())["step"] == 30
    with pytest.raises(TrackwayError, match="cannot be opened"):
        trackway.load_policy("nowhere://bucket/run")


def test_tensorboard_has_the_values_of_the_csv(datasets, tmp_path):
    train(tmp_path / "run", datasets, steps=5)
    data, logged = (
        next((tmp_path / "run/tensorboard").glob("events.out.tfevents.*")).read_bytes(),
        [],
    )
    while data:
        (length,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        logged += [(event.step, v.simple_value) for v in event.summary.value if v.tag == "loss"]
    np.testing.assert_allclose(logged, metric(tmp_path / "run", "loss"), 1e-6)
    assert all(0 < share < 1 for _, share in metric(tmp_path / "run", "data_wait_share"))


def test_the_curves_hold_the_values_of_the_csv_from_before_a_resumption_too(
    datasets, tmp_path, monkeypatch
):
    drawn = []
    monkeypatch.setattr("train.runs.figures.save_figure", lambda figure, _: drawn.append(figure))
    for steps in (3, 5):
        train(tmp_path / "run", datasets, steps=steps, curves=True)
    (line,) = next(axes for axes in drawn[-1].axes if axes.get_title() == "loss").lines
    np.testing.assert_allclose(line.get_xydata(), metric(tmp_path / "run", "loss"))
    assert len(drawn) == 2 and line.get_xdata().tolist() == [1, 2, 3, 4, 5]


def test_debug_keeps_nothing(datasets, tmp_path):
    train(tmp_path / "run", datasets, steps=2, debug=True)
    assert not list(tmp_path.iterdir())


def test_weights_and_biases_is_used_on_request_alone(datasets, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    train(tmp_path / "plain", datasets, steps=1)
    with pytest.raises(TrackwayError, match=r"pip install .*\[wandb\]"):
        train(tmp_path / "asked", datasets, steps=1, project="p")


@pytest.mark.long
def test_a_second_run_reuses_compiled_code_and_logs_to_weights_and_biases(
    datasets, tmp_path, cache
):
    def start(name, *flags, **env):
        command = ("python", "-m", "train.bc", "--data", datasets["d"], "--path", tmp_path)
        env |= {"JAX_COMPILATION_CACHE_DIR": ""}
        return run(*command, "--name", name, "--config.steps=2", *flags, env=env).stderr

    start("first")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    offline |= {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}
    log = start("second", "--project", "trial", JAX_LOG_COMPILES="1", **offline)
    assert "cache hit for 'jit_update'" in log
    stored = next((tmp_path / "second/wandb").glob("offline-run-*/*.wandb")).read_bytes()
    assert b"trial" in stored and b"samples_per_second" in stored
