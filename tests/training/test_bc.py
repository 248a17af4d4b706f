import json
import shutil

import jax
import numpy as np
import pytest

import trackway
from tests.support import assert_same, demo, make_dataset, run, smooth_frames, solid
from tests.support.training import TINY, metric, train
from trackway import TrackwayError
from trackway.policies.networks import L2Head, NetworkConfig
from trackway.policies.spec import PolicySpec
from train.common.optimizer import OptimizerConfig, make_optimizer, make_schedule

# Runs the real entry point, with a SIGTERM that arrives during a chosen update.
INTERRUPTED = """
import os, runpy, signal, sys
from train.common import loop
fetch, calls = loop._Throughput.fetch, []
def counted(self, batches):
    calls.append(1)
    if len(calls) == int(os.environ["STOP_AFTER"]):
        os.kill(os.getpid(), signal.SIGTERM)
    return fetch(self, batches)
loop._Throughput.fetch = counted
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


def test_the_l2_loss_by_hand():
    params = {"params": {"output": {"kernel": np.zeros((1, 4)), "bias": np.array([1.0, 2, 3, 4])}}}
    mask = np.array([[[True, True], [True, False]]])
    losses = L2Head(2, 2).apply(
        params, np.zeros((1, 1)), np.array([[[0.0, 0], [1, 9]]]), mask, method="losses"
    )
    assert losses.tolist() == [[1 + 4, 4]]


def test_l6_padding_changes_no_loss_or_gradient(folder):
    data = trackway.load({"datasets": {"d": {"path": folder}}, "n_action": 8})
    spec, batch = PolicySpec.for_data(data, NetworkConfig((8,))), data.batch(0)
    params = spec.initial_params(jax.random.key(0))

    def loss_and_gradient(action):
        loss = jax.value_and_grad(
            lambda p: spec.build_network().apply(
                {"params": p}, batch | {"action": action}, method="loss"
            ),
            has_aux=True,
        )
        (total, count), gradient = loss(params)
        return {"total": total, "count": count, "gradient": gradient}

    assert not batch["action_mask"].all()
    expected = loss_and_gradient(batch["action"])
    assert expected["count"] == batch["action_mask"][..., 0].sum()
    for padding in (1e9, np.nan):
        assert_same(
            loss_and_gradient(np.where(batch["action_mask"], batch["action"], np.float32(padding))),
            expected,
        )


def test_the_schedule_warms_up_then_follows_a_cosine_and_only_kernels_decay():
    config = OptimizerConfig(
        learning_rate=1.0, final_learning_rate=0.0, warmup_steps=9, weight_decay=0.5
    )
    schedule = make_schedule(config, 109)
    assert [float(schedule(step)) for step in (0, 4, 9, 59, 109)] == pytest.approx(
        [0.1, 0.5, 1, 0.5, 0], abs=1e-6
    )
    params, optimizer = {"kernel": np.ones((1, 1)), "bias": np.ones(1)}, make_optimizer(config, 109)
    changes, _ = optimizer.update(
        jax.tree.map(np.zeros_like, params), optimizer.init(params), params
    )
    assert (changes["kernel"].item(), changes["bias"].item()) == (pytest.approx(-0.05), 0)


def test_l1_a_run_stopped_twice_equals_one_that_never_stopped(folder, tmp_path):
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


def test_a_diverged_run_stops_without_saving(folder, tmp_path):
    with pytest.raises(TrackwayError, match=r"is (nan|inf) at step"):
        train(tmp_path / "run", {"arm": folder}, optimizer={"learning_rate": 1e30}, log_freq=0)
    assert not list((tmp_path / "run").glob("checkpoints/*"))


def test_validation_is_the_mean_loss_over_each_held_out_step(folder, tmp_path):
    train(tmp_path / "run", {"a": folder, "b": make_dataset(tmp_path / "b", [demo(9)])}, steps=3)
    policy = trackway.load_policy(tmp_path / "run", "a")
    batch = next(trackway.load({"datasets": {"a": {"path": folder}}}).validation("a"))
    errors = policy.network.apply({"params": policy.params}, batch["observation"]) - batch["action"]
    expected = np.square(errors)[batch["valid"]].sum(axis=-1).mean()
    assert metric(tmp_path / "run", "val/a/loss") == [(3, pytest.approx(expected, rel=1e-5))]
    assert "val/b" not in (tmp_path / "run/metrics.csv").read_text()


def test_batches_are_sharded_on_four_devices_and_the_losses_match_one(folder, tmp_path):
    code = """
import sys
from train import bc
from train.common.cli import run_trainer
update = bc.BehaviourCloning.update
def spy(self, state, batch):
    placed = self._on_devices(batch)
    rows = sorted((s.index[0].start, len(s.data), s.device.id) for s in placed["action"].addressable_shards)
    assert rows == [(0, 4, 0), (4, 4, 1), (8, 4, 2), (12, 4, 3)], rows
    if state.step == 0:
        assert "all-reduce" in self._jitted_update.lower(state, placed).compile().as_text()
    state, metrics = update(self, state, batch)
    kernel = state.params["trunk"]["layer_0"]["kernel"]
    assert kernel.is_fully_replicated and len(kernel.devices()) == 4
    return state, metrics
bc.BehaviourCloning.update = spy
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
def test_it_learns_from_pixels_through_the_stream_feed_and_with_device_augmentation(tmp_path, data):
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
