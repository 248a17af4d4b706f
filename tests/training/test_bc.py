import json
import shutil

import jax
import numpy as np
import pytest

import trackway
from tests.support import assert_same, demo, make_dataset, read_episodes, run, smooth_frames, solid
from tests.support.training import TINY, metric, outputs, train
from trackway import TrackwayError
from train.common.optimizer import Optimizer, OptimizerConfig, make_schedule

# Runs the real entry point, with a SIGTERM that arrives during a chosen update.
INTERRUPTED = """
import os, runpy, signal, sys
from train.common.feeding import HostFeeding
advance, calls = HostFeeding.advance, []
def counted(*arguments):
    calls.append(1)
    if len(calls) == int(os.environ["STOP_AFTER"]):
        os.kill(os.getpid(), signal.SIGTERM)
    return advance(*arguments)
HostFeeding.advance = counted
runpy.run_module("train.bc", run_name="__main__")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    episodes = [
        demo(n, n, cam=smooth_frames(n, (16, 16), n)) for n in (1, 3, 10, 25, 30, 40, 45, 50)
    ]
    return make_dataset(tmp_path_factory.mktemp("bc") / "arm", episodes, val_fraction=0.25)


def write_config(path, folder, **data):
    path.write_text(
        json.dumps(
            TINY | {"data": {"datasets": {"arm": {"path": folder}}, "batch_size": 16, **data}}
        )
    )
    return path


def test_the_schedule_warms_up_then_follows_a_cosine_and_only_kernels_decay():
    config = OptimizerConfig(
        learning_rate=1.0, final_learning_rate=0.0, warmup_steps=9, weight_decay=0.5
    )
    schedule = make_schedule(config, 109)
    assert [float(schedule(step)) for step in (0, 4, 9, 59, 109)] == pytest.approx(
        [0.1, 0.5, 1, 0.5, 0], abs=1e-6
    )
    optimizer = Optimizer(config, 109)
    state = optimizer.init({"kernel": np.ones((1, 1)), "bias": np.ones(1)})
    params = optimizer.apply_loss(state, lambda _: (0.0, {}))[0].params
    assert (params["kernel"].item(), params["bias"].item()) == (pytest.approx(0.95), 1)


def test_a_constant_schedule_still_decays_weights():
    config = OptimizerConfig(learning_rate=0.1, schedule="constant", warmup_steps=0, weight_decay=1)
    optimizer = Optimizer(config, 2)
    state = optimizer.init({"kernel": np.ones((1, 1))})
    for _ in range(3):
        state, _ = optimizer.apply_loss(state, lambda _: (0.0, {}))
    assert state.params["kernel"].item() == pytest.approx(0.9**3)


def test_muon_steps_a_dense_layer_equally_in_every_direction():
    config = OptimizerConfig("muon", 1.0, "constant", warmup_steps=0, weight_decay=0)
    optimizer, slopes = Optimizer(config, 10), np.diag([10.0, 3, 1, 1]) + 0.3
    state = optimizer.init({"kernel": np.zeros((4, 4)), "bias": np.zeros(1)})
    state, _ = optimizer.apply_loss(
        state, lambda p: ((slopes * p["kernel"]).sum() + p["bias"][0], {})
    )
    sizes = np.linalg.eigvalsh(-state.params["kernel"])
    assert 0.25 < sizes.min() < sizes.max() < 0.5  # about 0.2 √4
    assert -1.5 < state.params["bias"] < -1  # Adam's, with Nesterov's momentum


def test_clipping_and_weight_averaging_by_hand():
    config = OptimizerConfig(
        learning_rate=1, schedule="constant", warmup_steps=0, clip_gradient=2, ema_decay=0.15
    )
    optimizer = Optimizer(config, 10)
    state, averages = optimizer.init({"bias": np.zeros(1)}), []
    # Both gradients are clipped to 2, so Adam takes two equal steps.
    for slope in (1000.0, 5.0):
        state, metrics = optimizer.apply_loss(state, lambda p, s=slope: (s * p["bias"].sum(), {}))
        averages.append(state.inference_params["bias"].item())
    assert (state.params["bias"].item(), metrics["gradient_norm"]) == pytest.approx((-2, 5), 1e-4)
    assert averages == pytest.approx([-0.9, 0.15 * -0.9 + 0.85 * -2], 1e-4)


@pytest.mark.long
def test_a_run_stopped_twice_equals_one_that_never_stopped(folder, tmp_path):
    data = {
        "n_obs": 2,
        "n_action": 4,
        "images": {"cam": [12, 12]},
        "augment": {"scale_range": [0.6, 1], "hue": 0.1},
    }
    assert (
        trackway.load({"datasets": {"d": {"path": folder}}}).sizes["d"] < 18 * 16
    )  # Epochs end on the way.
    flags = (
        "--config",
        write_config(tmp_path / "c.json", folder, **data),
        "--path",
        tmp_path,
        "--name",
        "parts",
    )
    for count, total in ((7, 7), (11, 18)):
        result = run(
            "python", "-c", INTERRUPTED, *flags, env={"STOP_AFTER": str(count)}, check=False
        )
        assert result.returncode == 143 and (tmp_path / f"parts/checkpoints/{total}").is_dir(), (
            result.stderr
        )
    assert "Training: 100%" in run("python", "-m", "train.bc", *flags).stderr
    whole = train(tmp_path / "whole", {"arm": folder}, data)
    assert_same(jax.device_get(trackway.load_policy(tmp_path / "parts").params), whole)
    for name in ("loss", "learning_rate", "val/arm/loss"):
        assert metric(tmp_path / "parts", name) == metric(tmp_path / "whole", name)
    assert [step for step, _ in metric(tmp_path / "parts", "loss")] == list(range(1, 31))


def test_a_killed_run_drops_what_it_logged_after_its_checkpoint(folder, tmp_path):
    whole = train(tmp_path / "run", {"arm": folder}, save_freq=10)
    losses = metric(tmp_path / "run", "loss")
    shutil.rmtree(tmp_path / "run/checkpoints/30")
    (tmp_path / "run/checkpoints/20").rename(tmp_path / "run/checkpoints/.20.partial")
    with (tmp_path / "run/metrics.csv").open("a") as file:
        file.write("3")
    assert_same(train(tmp_path / "run", {"arm": folder}, save_freq=10, keep_checkpoints=2), whole)
    assert metric(tmp_path / "run", "loss") == losses
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["20", "30"]


def test_a_run_resumes_only_with_its_own_settings_and_data(tmp_path):
    datasets = {"d": make_dataset(tmp_path / "d", [demo(20)])}
    weights = train(tmp_path / "run", datasets, steps=4)
    assert_same(train(tmp_path / "run", datasets, steps=4), weights)
    with pytest.raises(TrackwayError, match=r"data\.n_obs=1, and this asks for data\.n_obs=2"):
        train(tmp_path / "run", datasets, {"n_obs": 2}, steps=4)
    with pytest.raises(TrackwayError, match="already at step 4"):
        train(tmp_path / "run", datasets, steps=3)
    with pytest.raises(TrackwayError, match="holds files, but no run"):
        train(tmp_path / "d", datasets)
    train(tmp_path / "run", {"d": (tmp_path / "d").rename(tmp_path / "moved")}, steps=6)
    with pytest.raises(TrackwayError, match="'d' has changed"):
        train(tmp_path / "run", {"d": make_dataset(tmp_path / "other", [demo(20, 1)])}, steps=8)
    assert [step for step, _ in metric(tmp_path / "run", "loss")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.long
def test_a_diverged_run_stops_without_saving(folder, tmp_path):
    with pytest.raises(TrackwayError, match=r"is (nan|inf) at step"):
        train(tmp_path / "run", {"arm": folder}, optimizer={"learning_rate": 1e30}, log_freq=0)
    assert not list((tmp_path / "run").glob("checkpoints/*"))


@pytest.mark.parametrize("feed", ["indexed", "device"])
def test_a_non_finite_loss_names_its_batch_and_leaves_the_last_good_checkpoint(tmp_path, feed):
    episodes = [demo(1 if seed == 7 else 20, seed) for seed in range(12)]
    episodes[7]["actions"][:] = 1e30  # Its square overflows.
    datasets = {"d": {"path": make_dataset(tmp_path / "d", episodes)}}
    data = {"batch_size": 4, "normalize": "none", "feed": feed}
    loader = trackway.load({"datasets": datasets, **data})
    bad = next(step for step in range(56) if 7 in loader.batch(step)["episode_id"])
    assert bad > 4
    with pytest.raises(TrackwayError) as error:
        train(
            tmp_path / "run", datasets, data, steps=60, log_freq=0, save_freq=4, keep_checkpoints=1
        )
    held = sorted(set(loader.batch(bad)["episode_id"].tolist()))
    assert f"loss is inf at step {bad + 1}. Its batch held episodes {held} of 'd'" in str(
        error.value
    )
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == [str(bad // 4 * 4)]
    assert np.isfinite(trackway.load_policy(tmp_path / "run").act(np.zeros(3))).all()


@pytest.mark.long
def test_the_device_feed_trains_as_the_indexed_one_does(folder, tmp_path):
    settings = {
        "log_freq": 10,
        "scan_steps": 5,
        "network": {"head": {"kind": "flow", "denoiser": {"width": 8}}},
    }
    weights = [
        train(tmp_path / feed, {"arm": folder}, {"feed": feed, "n_action": 3}, **settings)
        for feed in ("indexed", "device")
    ]
    assert_same(*weights, 1e-4)
    np.testing.assert_allclose(*(metric(tmp_path / f, "loss") for f in ("indexed", "device")), 1e-4)


def test_the_policy_is_the_weight_average_and_bfloat16_leaves_float32_weights(folder, tmp_path):
    weights = train(tmp_path / "full", {"arm": folder})
    brief = train(
        tmp_path / "brief", {"arm": folder}, precision="bfloat16", optimizer={"ema_decay": 0.9}
    )
    losses = [np.array(metric(tmp_path / name, "loss"))[:, 1] for name in ("full", "brief")]
    assert 1e-5 < np.abs(losses[0] / losses[1] - 1).max() < 0.02
    assert {leaf.dtype.name for leaf in jax.tree.leaves(brief)} == {"float32"}
    assert_same(brief, weights, 0.02)
    acting = trackway.load_policy(tmp_path / "brief").params
    assert not np.allclose(acting["head"]["output"]["bias"], brief["head"]["output"]["bias"], 1e-3)


def test_validation_is_the_mean_over_each_held_out_step_with_errors_in_physical_units(
    folder, tmp_path
):
    train(tmp_path / "run", {"a": folder, "b": make_dataset(tmp_path / "b", [demo(9)])}, steps=3)
    policy = trackway.load_policy(tmp_path / "run", "a")
    batch = next(trackway.load({"datasets": {"a": {"path": folder}}}).validation("a"))
    errors = (outputs(policy, batch)["action"] - batch["action"])[batch["valid"], 0]
    held_out = np.concatenate(
        [
            [policy.act({"state": state}) for state in episode["observation/state"]]
            - episode["action"]
            for episode in read_episodes(folder, "val")
        ]
    )
    rmse = np.sqrt(np.square(held_out).mean())
    assert metric(tmp_path / "run", "val/a/action_rmse") == [(3, pytest.approx(rmse, rel=1e-5))]
    expected = np.square(errors).sum(axis=-1).mean()
    assert metric(tmp_path / "run", "val/a/loss") == [(3, pytest.approx(expected, rel=1e-5))]
    assert "val/b" not in (tmp_path / "run/metrics.csv").read_text()


@pytest.mark.long
def test_batches_are_sharded_on_four_devices_and_the_losses_match_one(folder, tmp_path):
    code = """
import sys
from train import bc
from train.common import feeding
from train.common.cli import run_trainer
advance = feeding.HostFeeding.advance
def spy(self, state, step, until):
    placed = feeding.on_devices(self._data.batch(step), self._placement)
    rows = sorted((s.index[0].start, len(s.data), s.device.id) for s in placed["action"].addressable_shards)
    assert rows == [(0, 4, 0), (4, 4, 1), (8, 4, 2), (12, 4, 3)], rows
    if step == 0:
        assert "all-reduce" in self.update.lower(state, placed).compile().as_text()
    result = advance(self, state, step, until)
    kernel = result.state.params["trunk"]["layer_0"]["kernel"]
    assert kernel.is_fully_replicated and len(kernel.devices()) == 4
    return result
feeding.HostFeeding.advance = spy
run_trainer("bc", bc.BCConfig, bc.train)
"""
    config = write_config(tmp_path / "c.json", folder, n_action=8)
    run(
        "python",
        "-c",
        code,
        "--config",
        config,
        "--path",
        tmp_path,
        env={"JAX_NUM_CPU_DEVICES": "4"},
    )
    weights = train(tmp_path / "one", {"arm": folder}, {"n_action": 8})
    for name in ("loss", "val/arm/loss"):
        np.testing.assert_allclose(
            metric(tmp_path / "bc", name), metric(tmp_path / "one", name), rtol=1e-5
        )
    assert_same(jax.device_get(trackway.load_policy(tmp_path / "bc").params), weights, 1e-5)


@pytest.mark.parametrize(
    "data", [{"feed": "stream"}, {"augment": {"scale_range": [0.7, 1], "on_device": True}}]
)
@pytest.mark.long
def test_cloning_learns_from_pixels_through_the_stream_feed_and_with_device_augmentation(
    tmp_path, data
):
    shades = np.linspace(0, 255, 8)
    episodes = [
        {"obs": {"cam": solid((s, 0, 0), 4, (16, 16))}, "actions": np.full((4, 1), s)}
        for s in shades
    ]
    datasets = {"d": make_dataset(tmp_path / "d", episodes)}
    train(
        tmp_path / "run",
        datasets,
        data | {"images": {"cam": [8, 8]}},
        steps=300,
        optimizer={"learning_rate": 0.02},
    )
    policy = trackway.load_policy(tmp_path / "run")
    np.testing.assert_allclose(
        [policy.act({"cam": e["obs"]["cam"][0]})[0] for e in episodes], shades, atol=15
    )
