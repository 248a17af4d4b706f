"""Intention PPO: its arithmetic by hand, and whole runs on a small arm."""

import itertools
import json
import math
import shutil

import jax
import mujoco
import numpy as np
import pytest

import trackway
from tests.support import assert_same, run
from tests.support.arm import waves, write_arm, write_clips
from tests.support.hosts import run_two
from tests.support.training import metric
from trackway import TrackwayError
from trackway.config import merged, parse
from trackway.policies.networks.layers import Normal
from train import evaluate, ppo
from train.common.optimizer import make_schedule
from train.tracking.moments import Moments

HALF_LOG_TAU = 0.5 * math.log(math.tau)


def unrolls(rewards, terminated, truncated, **rest):
    columns = (np.array(own, float)[:, None] for own in (rewards, terminated, truncated))
    return ppo.Unrolls(None, None, rest.get("sample"), rest.get("log_density"), *columns)


def test_gae_by_hand_tells_termination_from_truncation():
    steps = unrolls([1, 2, 3, 4, 5], terminated=[0, 1, 0, 0, 0], truncated=[0, 0, 0, 1, 0])
    values = np.array([10.0, 20, 30, 40, 50, 60])[:, None]
    targets, advantages = ppo.estimate_advantages(steps, values, discount=0.5, gae_lambda=0.5)
    # The errors are 1, -18, -7, 0 (truncated) and -15.
    assert targets.ravel().tolist() == [10 + 1 - 18 / 4, 2, 23, 40, 35]
    assert advantages.ravel().tolist() == [1 + 2 / 2 - 10, -18, -7, 0, -15]


def test_the_loss_by_hand():
    config = ppo.PPOConfig(normalize_advantages=False, entropy_cost=0.1, kl_weight=2)
    # Both steps end their episodes, and their actions are now twice as likely as they were.
    drawn = {
        "sample": np.zeros((2, 1, 1)),
        "log_density": np.full((2, 1), -HALF_LOG_TAU - math.log(2)),
    }
    steps = unrolls([3, 0], [1, 1], [0, 0], **drawn)
    intention = Normal(np.array([1.0, 0]), np.log([1, 2]))
    action, noise = Normal(np.zeros((2, 1, 1)), np.zeros((2, 1, 1))), np.full((2, 1, 1), 0.5)
    loss, terms = ppo.ppo_loss(config, steps, np.ones((3, 1)), intention, action, noise)
    policy, value = -(1.2 * 2 + 2 * -1) / 2, 0.25 * (4 + 1) / 2
    entropy = HALF_LOG_TAU + 0.5 + math.log(1 - math.tanh(0.5) ** 2)
    kl = (0.5 + 1.5 - math.log(2)) / 2
    found = [terms[name] for name in ("policy_loss", "value_loss", "entropy", "kl")]
    assert found == pytest.approx([policy, value, entropy, kl], 1e-5)
    assert loss == pytest.approx(policy + value - 0.1 * entropy + 2 * kl, 1e-5)


def test_running_moments_equal_those_of_all_the_values():
    values = np.random.default_rng(0).normal(100, [1, 3], (50, 2)).astype(np.float32)
    moments = Moments.empty(2).including(values[:7]).including(values[7:].reshape(1, 43, 2))
    np.testing.assert_allclose([moments.mean, moments.std], [values.mean(0), values.std(0)], 1e-4)


def test_running_moments_stay_true_over_the_last_half_of_2e10_steps():
    class Batch:  # 10,240 values of mean 5 and variance 9, without the work of summing them
        shape, reshape, __len__ = (1,), lambda self, *_: self, lambda _: 10_240
        mean, var = (lambda self, axis: 5.0), (lambda self, axis: 9.0)

    before = Moments(*np.float32([1e10, 3, 2]))
    after = jax.lax.fori_loop(0, 10**10 // 10_240, lambda _, m: m.including(Batch()), before)
    assert after == pytest.approx((2e10, 4, math.sqrt((4 + 9) / 2 + 1)), 0.02)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("arm")
    sizes = dict.fromkeys(("encoder_dims", "decoder_dims", "value_dims"), (32,))
    return {
        "data": {"datasets": {"d": {"path": write_clips(root / "d", waves(20))}}},
        "env": {"model": write_arm(root), "scales": [1, 3], "reward": {"joints": {"sharpness": 3}}},
        "network": sizes | {"latent_size": 4},
        "num_envs": 32,
        "unroll_length": 8,
        "batch_size": 16,
        "learning_rate": 5e-3,
        "steps": 40_960,
        "log_freq": 2_048,
        "save_freq": 20_480,
        "eval": {"videos": 0},
        "curves": False,
    }


def learn(folder, settings, **changes):
    return jax.device_get(ppo.train(parse(ppo.PPOConfig, merged(settings, changes)), folder))


def evaluation(folder):
    return json.loads((folder / "eval.json").read_text())


@pytest.fixture(scope="module")
def trained(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ppo") / "run"
    return folder, learn(folder, settings)


@pytest.mark.long
def test_ppo_tracks_held_out_clips_and_the_loaded_policy_does_so_in_plain_mujoco(trained, settings):
    folder, _ = trained
    result = evaluation(folder)
    assert (
        result["episodes"] == 5
        and result["joint_error"] < 0.15 < 0.5 < result["joint_error_holding_still"]
    )
    assert metric(folder, "episode_length")[-1][1] == pytest.approx(15, abs=1.5)  # half a clip
    assert set(result["reward_terms"]) == {"joints", "end_effectors", "action", "action_change"}
    assert (
        result["terminations"] == {"joints": 0, "not_finite": 0}
        and (folder / "joints.png").exists()
    )

    policy, clip = trackway.load_policy(folder), waves(20)[5]
    model = mujoco.MjModel.from_xml_path(settings["env"]["model"])
    data, errors = mujoco.MjData(model), []
    data.qpos, data.qvel = clip[0], 50 * (clip[1] - clip[0])

    def bodies(pose):
        return 0.3 * np.array([0, 0, 0, np.cos(pose[0]), 0, -np.sin(pose[0])])

    for frame in range(29):
        ahead = clip[np.minimum([frame + 1, frame + 3], 29)]
        offsets = [bodies(pose) - bodies(data.qpos) for pose in ahead]
        reference = np.concatenate([*(ahead - data.qpos), *offsets])
        data.ctrl = policy.act(
            {"reference": reference, "proprioception": np.r_[data.qpos, data.qvel]}
        )
        mujoco.mj_step(model, data, 2)
        errors.append(np.abs(clip[frame + 1] - data.qpos).mean())
    assert np.mean(errors) == pytest.approx(result["joint_error_by_clip"]["d/5"], 1e-3)


@pytest.mark.long
def test_the_loss_meets_the_intentions_and_statistics_that_were_acted_on(trained, settings):
    config = parse(ppo.PPOConfig, settings | {"clipping_epsilon": 1e-3})
    task, _ = ppo.open_task(config)
    learner, key = ppo.PPO(config, task), jax.random.key(1)

    @jax.jit
    def first_loss(state, clips):
        return learner.loss(state.params, learner.collect(state, clips, key)[1], key)[1]

    assert first_loss(trained[1], task.clips.train)["clipped_share"] == 0


@pytest.mark.long
def test_ppo_resumes_exactly_and_counts_past_the_published_2e10_steps(trained, settings, tmp_path):
    folder, whole = shutil.copytree(trained[0], tmp_path / "run"), trained[1]
    shutil.rmtree(folder / "checkpoints/40960")
    late = 2 * 10**10 - 2_048
    (folder / "checkpoints/20480").rename(folder / f"checkpoints/{late}")
    resumed = learn(folder, settings, steps=late + 20_480, save_freq=0)
    for first, second in zip(*map(jax.tree.leaves, (resumed, whole)), strict=True):
        np.testing.assert_array_equal(first, second)
    assert metric(folder, "loss")[-1] == (late + 20_480, metric(trained[0], "loss")[-1][1])
    assert (folder / f"checkpoints/{late + 20_480}").is_dir()


@pytest.mark.long
def test_reset_freq_restarts_every_episode_and_metrics_are_means_over_updates(trained, settings):
    config = parse(ppo.PPOConfig, settings | {"scan_steps": 1, "reset_freq": 1_000})
    learner = ppo.PPO(config, ppo.open_task(config)[0])
    # Each of an iteration's 16 updates reports a number of its own.
    seen = []

    def loss(params, unrolls, key):
        number = jax.random.uniform(key)
        jax.debug.callback(seen.append, number)
        return 0.0, {"number": number}

    learner.loss = loss
    first = learner.advance(learner.placed(trained[1]), 0, 512)
    assert float(first.metrics["number"]) == pytest.approx(np.mean(seen)) and len(seen) == 16
    second = learner.advance(first.state, first.step, 1_024)
    assert first.state.episodes.steps.any() and not second.state.episodes.steps.any()
    assert second.step == 1_024 and len(set(second.state.episodes.clip.tolist())) > 5


@pytest.mark.long
def test_a_new_encoder_learns_other_clips_through_a_frozen_decoder(trained, settings, tmp_path):
    other = {"datasets": {"d": {"path": write_clips(tmp_path / "d", waves(20, 1, pace=-0.09))}}}
    learn(tmp_path / "run", settings, transfer=str(trained[0]), data=other, env={"scales": [2]})
    old, new = (trackway.load_policy(folder) for folder in (trained[0], tmp_path / "run"))
    assert_same(new.params["decoder"], old.params["decoder"])
    assert_same(*(policy.statistics["observation/proprioception"] for policy in (old, new)))
    rewards = metric(tmp_path / "run", "reward/joints")
    assert (
        rewards[0][1] + 0.2 < rewards[-1][1] and evaluation(tmp_path / "run")["joint_error"] < 0.2
    )
    with pytest.raises(TrackwayError, match="does not fit"):
        learn(tmp_path / "bad", settings, transfer=str(trained[0]), network={"latent_size": 3})
    with pytest.raises(TrackwayError, match="does not exist"):
        learn(tmp_path / "bad", settings, transfer=str(tmp_path / "absent"))


@pytest.mark.long
def test_termination_never_shortens_the_joint_error_and_sampling_is_a_choice(trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "run")
    before = evaluation(folder)
    result = evaluate.evaluate(folder, {}, {"env.termination.joints": 1e-9, "eval.videos": 1})
    assert (result["length"], result["terminations"]["joints"]) == (1, 1) and before["length"] == 29
    assert result["joint_error"] == pytest.approx(before["joint_error"], 1e-4)
    evaluate.main([str(folder), "--config.eval.deterministic=false"])
    assert 1e-4 < abs(evaluation(folder)["joint_error"] - before["joint_error"]) < 0.1


@pytest.mark.long
def test_four_devices_train_as_one_does_also_on_two_hosts(trained, settings, tmp_path):
    code = """
from train import ppo
from train.common.cli import run_trainer
def train(config, folder):
    qpos = ppo.train(config, folder).episodes.physics["qpos"]
    assert [len(shard.data) for shard in qpos.addressable_shards] == [8] * 4
run_trainer("ppo", ppo.PPOConfig, train)
"""
    (tmp_path / "c.json").write_text(json.dumps(settings | {"steps": 2_048}))
    flags = "--config", tmp_path / "c.json", "--path", tmp_path
    run("python", "-c", code, *flags, env={"JAX_NUM_CPU_DEVICES": "4"})
    run_two("ppo", *flags, "--name", "hosts", devices=2)
    for folder, name in itertools.product(("ppo", "hosts"), ("loss", "reward")):
        np.testing.assert_allclose(
            metric(tmp_path / folder, name), metric(trained[0], name)[:1], 1e-3
        )


def test_the_cosine_schedule_spans_the_updates_that_a_run_makes():
    # Two calls of 4 iterations, each of 2,048 steps and 16 updates, pass 10,000 steps.
    config = ppo.PPOConfig(steps=10_000, schedule="cosine")
    rate = make_schedule(config.adam, config.total_updates)
    assert [rate(n) for n in (0, 64, 128)] == pytest.approx([1e-3, 5.005e-4, 1e-6], 1e-4)
