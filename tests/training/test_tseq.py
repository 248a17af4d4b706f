"""The multiscale planner."""

import json
import shutil

import jax
import numpy as np
import pytest
from scipy import stats

import trackway
from tests.support import assert_same, demo, make_dataset
from tests.support.training import configure, metric, outputs
from trackway import TrackwayError
from trackway.policies.networks.planner import MIN_LOG_STD, PlannerConfig, PlannerNetwork
from train import tseq
from train.common.cli import parse_command
from train.envs import maze_plots


def plan(folder, datasets, data=None, network=None, **settings):
    network = {"hidden_dims": [32], **(network or {})}
    config = configure(tseq.TSeqConfig, datasets, data, network=network, **settings)
    return jax.device_get(tseq.train(config, folder))


def drift(seed, with_actions=True):
    """Far from the origin, a point moves at its own constant `speed`. Its action is 10 times that."""
    rng = np.random.default_rng(seed)
    speed = np.tile(rng.uniform(-1, 1, 2), (200, 1))
    observations = {"state": 500 + rng.uniform(-20, 20, 2) + speed.cumsum(0), "speed": speed}
    return {"obs": observations} | ({"actions": 10 * speed} if with_actions else {})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    episodes = [drift(seed) for seed in range(60)]
    return make_dataset(tmp_path_factory.mktemp("tseq") / "d", episodes, val_fraction=0.1)


def linear_network(log_stds, **settings):
    """Scales 2 and 8 over one dimension. Each stage's mean is the sum of its inputs."""
    config = PlannerConfig(hidden_dims=(), **settings)
    params = {
        name: {
            "mean": {"kernel": np.ones((n + 1, 1)), "bias": np.zeros(1)},
            "log_std": np.array([log_std]),
        }
        for n, (name, log_std) in enumerate(
            zip(("scale_8", "scale_2", "actor"), log_stds, strict=True)
        )
    }
    return PlannerNetwork(config, (2, 8), 1, (1, 1), ((0,), (), (0,))), {"params": params}


def batch_of(count):
    def full(*values):
        return np.tile(np.array(values, np.float32)[:, None], (count, 1, 1))

    targets = {"delta": full(2, 5), "action": full(9), "action_mask": full(1) > 0}
    return {"observation": {"state": full(1)}, **targets}


def test_stages_condition_on_true_coarser_deltas_with_their_planners_noise():
    network, variables = linear_network(np.log([2.0, 3.0, 4.0]))
    sums = [
        network.apply(variables, batch_of(40_000), jax.random.key(0), s, method="loss")
        for s in range(3)
    ]
    expected = [
        -stats.norm(1, 2).logpdf(5),
        -stats.norm(1 + 5, 3).logpdf(2) + 2**2 / (2 * 3**2),
        -stats.norm(1 + 5 + 2, 4).logpdf(9) + (2**2 + 3**2) / (2 * 4**2),
    ]
    assert [total / count for total, count in sums] == pytest.approx(expected, abs=0.015)


def test_inference_chains_the_means_and_only_the_actor_samples():
    keys = np.arange(4000, dtype=np.uint32)
    network, variables = linear_network(np.log([2.0, 3.0, 4.0]), deterministic=False)
    result = network.apply(variables, batch_of(4000), keys)
    assert np.unique(result["delta"], axis=0).ravel().tolist() == [2, 1]
    assert stats.kstest(np.ravel(result["action"]), stats.norm(4, 4).cdf).pvalue > 0.01


def guided_network():
    """One scale. Its mean is state + 2 goal + 10 where there is a goal, and the actor's is the plan."""
    config = PlannerConfig(hidden_dims=(), guidance=3, goal_dropout=0.25)
    params = {
        name: {"mean": {"kernel": np.c_[kernel], "bias": np.zeros(1)}, "log_std": np.zeros(1)}
        for name, kernel in (("scale_2", [1.0, 2, 10]), ("actor", [0.0, 0, 1]))
    }
    return PlannerNetwork(config, (2,), 1, (1, 1), ((0,), (0,), (0,))), {"params": params}


def test_guidance_multiplies_what_the_goal_adds_to_the_plan():
    network, variables = guided_network()
    result = network.apply(variables, batch_of(1) | {"goal": {"state": np.ones((1, 1))}}, None)
    assert result["delta"].item() == result["action"].item() == 1 + 3 * 12


def test_a_guided_stage_trains_without_its_goal_on_a_share_of_the_samples():
    network, variables = guided_network()
    batch, key = batch_of(40_000) | {"goal": {"state": np.ones((40_000, 1))}}, jax.random.key(0)
    with_goal, without = -stats.norm([13, 1]).logpdf(2)
    for rngs, expected in (({"dropout": key}, 0.75 * with_goal + 0.25 * without), ({}, with_goal)):
        total, count = network.apply(variables, batch, key, 0, method="loss", rngs=rngs)
        assert total / count == pytest.approx(expected, rel=0.01)


def test_each_stage_takes_its_own_number_of_steps_and_its_own_schedule(folder, tmp_path):
    data, optimizer = {"scales": [2], "feed": "indexed"}, {"final_learning_rate": 0}
    settings = {"steps": 2, "stage_steps": {"scale_2": 4}, "optimizer": optimizer}
    state = plan(tmp_path / "run", {"d": folder}, data, **settings)
    assert {name: stage.step for name, stage in state.items()} == {"scale_2": 4, "actor": 2}
    rates = [rate for _, rate in metric(tmp_path / "run", "learning_rate")]
    assert rates == pytest.approx(1e-3 * np.cos(np.pi / 2 * np.r_[0:1:0.25, 0:1:0.5]) ** 2)
    assert [step for step, _ in metric(tmp_path / "run", "val/d/scale_2/loss")] == [4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stage_steps": {"scale_3": 1}}, "stages are: scale_16, scale_4, scale_1, actor"),
        ({"network": {"guidance": 2}}, "steers towards a goal"),
        ({"network": {"goal_dropout": 0.3}}, "does nothing without `network.guidance`"),
    ],
)
def test_settings_that_name_nothing_in_the_planner_are_refused(settings, message):
    with pytest.raises(TrackwayError, match=message):
        configure(tseq.TSeqConfig, {"d": "anywhere"}, **settings)


def test_a_column_that_a_robot_lacks_is_zero_in_its_plan():
    network, variables = linear_network([0.0, 0, 0])
    result = network.apply(
        variables, batch_of(1) | {"delta_state_mask": np.zeros((1, 1), bool)}, None
    )
    assert result["action"].item() == 1


def test_a_constant_dimension_cannot_drive_the_loss_down_for_ever():
    network, variables = linear_network([-1e3, 0, 0])
    batch = batch_of(1) | {"delta": np.ones((1, 2, 1))}
    loss, _ = network.apply(variables, batch, jax.random.key(0), 0, method="loss")
    assert loss == pytest.approx(-stats.norm(0, np.exp(MIN_LOG_STD)).logpdf(0))


@pytest.mark.long
def test_the_planner_plans_in_world_units_and_learns_to_act_from_a_few_labelled_episodes(
    folder, tmp_path
):
    silent = make_dataset(tmp_path / "silent", [drift(seed, False) for seed in range(100, 160)])
    datasets = {
        "silent": silent,
        "labelled": {
            "path": folder,
            "statistics_of": "silent",
            "fraction": 0.2,
            "val_split": "train",
        },
    }
    data = {"scales": [8, 2], "batch_size": 128}
    settings = {"steps": 500, "log_freq": 100, "optimizer": {"learning_rate": 0.01}}
    plan(tmp_path / "run", datasets, data, {"actor_fields": []}, **settings)
    policy = trackway.load_policy(tmp_path / "run")
    position, speed = np.array([510.0, 480]), np.array([0.5, -0.3])
    np.testing.assert_allclose(
        policy.act({"state": position, "speed": speed}), 10 * speed, atol=0.5
    )
    np.testing.assert_allclose(policy.plan()["state"], position + np.outer([8, 2], speed), atol=0.4)
    assert policy.params["actor"]["trunk"]["layer_0"]["kernel"].shape == (4, 32)
    assert [step for step, _ in metric(tmp_path / "run", "scale_2/loss")] == [
        600,
        700,
        800,
        900,
        1000,
    ]
    assert metric(tmp_path / "run", "val/labelled/action_rmse")[-1][1] < 1


@pytest.mark.long
def test_actions_outside_the_fraction_reach_neither_weights_nor_statistics(tmp_path):
    episodes, weights = [demo(12, seed) for seed in range(8)], []
    for name in ("clean", "spoilt"):
        datasets = {"d": make_dataset(tmp_path / name, episodes)}
        plan(tmp_path / f"{name}_run", datasets, {"scales": [2]}, steps=4, action_fraction=0.25)
        weights.append(trackway.load_policy(tmp_path / f"{name}_run"))
        for number in (1, 3, 4, 6, 7):
            episodes[number]["actions"] += 1000
    assert_same(*(jax.device_get(policy.params) for policy in weights))
    assert_same(*({"action": policy.act(np.ones(3))} for policy in weights))
    measured = json.loads((tmp_path / "clean_run/dataset_statistics.json").read_text())["datasets"][
        "d"
    ]
    assert (measured["action"]["count"], measured["observation/state"]["count"]) == (36, 96)


@pytest.mark.long
def test_the_planner_resumes_in_the_middle_of_a_stage_and_leaves_other_stages_alone(
    folder, tmp_path, caplog
):
    def run():
        settings = {"steps": 10, "log_freq": 5, "save_freq": 5}
        return plan(
            tmp_path / "run", {"d": folder}, {"scales": [1, 4]}, {"dropout": 0.1}, **settings
        )

    whole, losses = run(), metric(tmp_path / "run", "loss")
    at = {n: trackway.load_policy(tmp_path / f"run/checkpoints/{n}").params for n in (10, 15)}
    assert "has not begun to train its actor" in caplog.text
    for stage, moved in {"scale_4": False, "scale_1": True, "actor": False}.items():
        assert (at[10][stage]["log_std"] != at[15][stage]["log_std"]).any() == moved
    for step in (20, 25, 30):
        shutil.rmtree(tmp_path / f"run/checkpoints/{step}")
    assert_same(*({name: own.params for name, own in state.items()} for state in (run(), whole)))
    assert metric(tmp_path / "run", "loss") == losses
    with pytest.raises(TrackwayError, match="steps=10, and this asks for steps=20"):
        plan(tmp_path / "run", {"d": folder}, {"scales": [1, 4]}, {"dropout": 0.1}, steps=20)


def test_no_scales_is_cloning_and_the_actor_sees_the_chosen_fields_alone(folder, tmp_path):
    state = plan(
        tmp_path / "run", {"d": folder}, {"scales": []}, {"actor_fields": ["speed"]}, steps=1
    )
    policy = trackway.load_policy(tmp_path / "run")
    batch = trackway.load({"datasets": {"d": {"path": folder}}, "batch_size": 2}).batch(0)
    batch["observation"]["state"][1, 0, :2] = batch["observation"]["state"][0, 0, :2]
    first, second = outputs(policy, batch)["action"]
    assert list(state) == ["actor"] and (first == second).all()


@pytest.mark.parametrize(
    ("data", "network", "message"),
    [
        ({}, {"actor_fields": ["sped"]}, "'sped'. Choose from: speed, state"),
        ({"scales": []}, {"actor_fields": []}, "would see nothing"),
        ({"action": []}, {}, "No dataset has actions"),
    ],
)
def test_settings_that_cannot_work_are_refused(folder, tmp_path, data, network, message):
    with pytest.raises(TrackwayError, match=message):
        plan(tmp_path / "run", {"d": folder}, data, network)
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_the_hindsight_preset_gets_its_goal_from_the_maze_and_draws_its_plans(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    rollouts, draw = [], maze_plots.draw_rollouts
    monkeypatch.setattr(maze_plots, "draw_rollouts", lambda *a: rollouts.extend(a[1]) or draw(*a))
    small = [
        "record.pointmaze.episodes=3",
        "record.pointmaze.wander=200",
        "steps=5",
        "eval.episodes=1",
    ]
    flags = [f"--config.{flag}" for flag in (*small, "eval.env_options.max_episode_steps=30")]
    tseq.train(
        *parse_command("tseq", tseq.TSeqConfig, ["--config", "configs/tseq/hindsight.py", *flags])
    )
    policy = trackway.load_policy("runs/tseq")
    assert list(policy.observation_fields) == list(policy.goal_fields) == ["state"]
    for step, drawn in zip((0, 25), rollouts[0].plans, strict=True):
        policy.act(rollouts[0].positions[step], goal=rollouts[0].goal)
        expected = [rollouts[0].positions[step], *policy.plan()["state"]]
        np.testing.assert_allclose(drawn, expected, atol=1e-4)
    with pytest.raises(TrackwayError, match="recorded with episodes=3"):
        flags.append("--config.record.pointmaze.episodes=4")
        tseq.train(
            *parse_command(
                "tseq", tseq.TSeqConfig, ["--config", "configs/tseq/hindsight.py", *flags]
            )
        )
