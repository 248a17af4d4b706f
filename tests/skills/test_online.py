"""SUPE and SPiRL from end to end."""

import json
import shutil

import jax
import numpy as np
import pytest

import trackway
from tests.support import ROOT, assert_same, convert, demo, make_dataset, read_episodes, run
from tests.support.corridor import CORRIDOR, wander
from tests.support.training import configure, metric, train
from trackway import TrackwayError
from trackway.config import parse
from train import record, spirl, supe
from train.common.optimizer import TrainState
from train.online import pretrained
from train.online.replay import Replay
from train.runs.run import Run

SMALL = {
    "env": CORRIDOR,
    "steps": 4_000,
    "batch_size": 32,
    "replay_capacity": 5_000,
    "log_freq": 333,
    "eval_freq": 0,
    "eval": {"episodes": 20, "videos": 0},
    "sac": {"hidden_dims": [16], "critics": 2, "learning_rate": 0.01, "tau": 0.05, "discount": 0.9},
}
SUPE = SMALL | {"start_training": 400, "utd_ratio": 2, "rnd_features": 4, "reward_shift": -1}


def evaluation(folder):
    return json.loads((folder / "eval.json").read_text())


@pytest.mark.long
def test_supe_learns_with_a_frozen_decoder_and_resumes_without_its_skills(
    pretrain, wandering, tmp_path
):
    skills = shutil.copytree(pretrain("opal"), tmp_path / "skills")

    def learn(steps):
        settings = SUPE | {
            "steps": steps,
            "skills": str(skills),
            "interpolate": True,
            "relabel": "pred",
        }
        return jax.device_get(
            supe.train(configure(supe.SUPEConfig, {"d": wandering}, **settings), tmp_path / "run")
        )

    first = learn(4_000)
    assert evaluation(tmp_path / "run")["success"] == evaluation(tmp_path / "run")["return"] > 0.9
    assert first.replay.size > 3 * first.skills_run  # Interpolation adds up to three to each.
    # No interval is skipped for not being a multiple of the skill's length.
    assert {step // 333 for step, _ in metric(tmp_path / "run", "train/return")} == {*range(1, 13)}
    logged = (
        metric(tmp_path / "run", name)[-1][1]
        for name in ("temperature_loss", "temperature", "entropy")
    )
    loss, temperature, entropy = logged
    # Skills have 2 dimensions. Each value is a mean over the row's updates, so this is not exact.
    assert loss == pytest.approx(temperature * (entropy + 1), abs=0.05 * temperature)
    # RND took a step for each skill from step 800 on, and skills last about 4 steps.
    assert 190 < first.skills_run - first.algorithm.novelty.step < 220
    frozen = trackway.load_policy(skills).params["vae"]
    shutil.rmtree(skills)
    assert_same(trackway.load_policy(tmp_path / "run").params["vae"], frozen)

    stopped_at = evaluation(tmp_path / "run")["step"]
    second = learn(stopped_at + 1)  # one more skill in each of the 4 environments, and 4 updates
    assert second.skills_run == first.skills_run + 4 and second.replay.size == first.replay.size + 4
    np.testing.assert_array_equal(
        *(state.replay.rows.action[: first.replay.size] for state in (first, second))
    )
    for part, updates in (("actor", 4), ("critic", 8), ("log_temperature", 4)):
        before, after = (getattr(state.agent, part).step for state in (first, second))
        assert after == before + updates > 500
    assert second.agent.log_temperature.params == pytest.approx(
        first.agent.log_temperature.params, abs=0.1
    )
    assert second.algorithm.novelty.step == first.algorithm.novelty.step + 4
    starts = json.loads((tmp_path / "run/starts.json").read_text())["starts"]
    assert [start["step"] for start in starts] == [0, stopped_at] and starts[0]["command"]
    assert not (ROOT / ".git").exists() or len(starts[0]["trackway_git_revision"]) >= 40


@pytest.fixture(scope="module")
def rewarded(tmp_path_factory):
    """One window of 4 steps in each episode. The second terminates."""
    episodes = [demo(4, seed, 1, 1, final=True, terminal=seed == 1) for seed in range(2)]
    for episode, reward in zip(episodes, (1.0, 3.0), strict=True):
        episode["rewards"] = np.full(4, reward)
    return make_dataset(tmp_path_factory.mktemp("rewarded") / "d", episodes)


@pytest.mark.long
@pytest.mark.parametrize(
    ("relabel", "ratio", "labels"),
    [
        ("gt", 1, {(1.875, 1), (5.625, 0)}),
        ("min", 0.3, {(1.875, 0.75)}),
        ("pred", 0.5, {(-2, 0.75)}),
        ("min", 0, set()),
    ],
)
def test_minibatches_have_their_offline_share_with_its_labels_and_bonus(
    pretrain, rewarded, tmp_path, relabel, ratio, labels
):
    settings = SUPE | {
        "relabel": relabel,
        "offline_ratio": ratio,
        "reward_shift": 0,
        "batch_size": 10,
    }
    settings |= {
        "sac": {"hidden_dims": [], "discount": 0.5},
        "rnd_online": False,
        "skills": str(pretrain("opal")),
    }
    config = configure(supe.SUPEConfig, {"other": rewarded}, **settings)
    found = pretrained.find_skills(Run(tmp_path / "run", config), config, {})
    learner = supe.SUPE(config, found, pretrained.open_windows(config, found))
    online = learner.offline.rows._replace(reward=np.full(2, 100.0))

    def always(*outputs):
        layer = {"kernel": np.zeros((3, len(outputs))), "bias": np.array(outputs, float)}
        return {"params": {"output": layer}}

    trained = (TrainState(0, always(*own), None, None) for own in ([-2], [np.log(3)], [1, 0, 0, 2]))
    models = supe.Models(*trained, always(0, 0, 0, 0), None)
    replay = Replay.holding(jax.device_put(online))
    batches, _ = learner.minibatches(models, replay, learner.offline, jax.random.key(0))
    is_offline = np.asarray(batches.reward != 100)
    assert is_offline.sum(axis=1).tolist() == [10 * ratio] * 2
    bonus = 8 * (1 + 4) / 4
    found_labels = np.stack([batches.reward - bonus, batches.mask], axis=2)[is_offline]
    assert set(map(tuple, found_labels.astype(float).round(4).tolist())) == labels


@pytest.mark.long
@pytest.mark.parametrize(("reward", "online", "label"), [(0, -1, -1), (0, 2, 2), ([0, 1], -1, -1)])
def test_offline_data_gets_the_tasks_least_reward_whatever_its_own_are(
    tmp_path, reward, online, label
):
    episode = demo(2, terminal=True) | {"rewards": np.zeros(2, np.float32) + reward}
    settings = {"use_skills": False, "offline_ratio": 1, "rnd_offline": False, "reward_shift": 0}
    datasets = {"d": make_dataset(tmp_path / "d", [episode])}
    config = configure(supe.SUPEConfig, datasets, **SUPE | settings)
    units = pretrained.without_skills(Run(tmp_path / "run", config), config)
    learner = supe.SUPE(config, units, pretrained.open_windows(config, units))
    met = learner.offline.rows._replace(reward=online + np.arange(2.0))
    replay, key = Replay.empty(5, 3, 2).add(met), jax.random.key(0)
    models = learner.initial_parts(key, met)[1]
    batches, _ = learner.minibatches(models, replay, learner.offline, key)
    assert np.unique(batches.reward).tolist() == [label]


def test_waves_let_rnd_tell_states_apart_as_a_gaussian_kernel_does(tmp_path):
    datasets = {"d": make_dataset(tmp_path / "d", [demo(9)])}
    settings = {"use_skills": False, "offline_ratio": 0, "rnd_frequency": 2}
    config = configure(supe.SUPEConfig, datasets, **SUPE | settings)
    learner = supe.SUPE(
        config, pretrained.without_skills(Run(tmp_path / "r", config), config), None
    )
    distances = np.array([0, 0.2, 0.5, 3])
    states = 5 + distances[:, None] * [0.6, 0, 0.8]
    waves, _ = learner._rnd_inputs(Replay.empty(4, 3, 2).rows._replace(state=states))
    likeness = waves @ waves[0] / (waves[0] @ waves[0])
    # Rahimi and Recht's limit, which 32 waves meet to about 0.12.
    np.testing.assert_allclose(likeness, np.exp(-np.square(2 * distances) / 2), atol=0.25)


def test_a_runs_own_fields_outrank_those_of_its_presets_pretraining(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("train.skills.train", lambda config, _: asked.append(config.data))
    pretrain = {"data": {"state": {"state": {}}, "n_action": 4, "batch_size": 8}}
    values = {"env": CORRIDOR, "pretrain": pretrain}
    values["data"] = {"datasets": {"d": {"path": "anywhere"}}, "state": ["speed"], "n_action": 6}
    config = parse(supe.SUPEConfig, values)
    pretrained._pretrain(Run(tmp_path / "run", config), config, {})
    assert [(list(d.state), d.n_action, d.batch_size) for d in asked] == [(["speed"], 6, 8)]


@pytest.mark.long
def test_plain_sac_needs_no_skills(wandering, tmp_path):
    off = {"use_skills": False, "offline_ratio": 0, "rnd_online": False, "steps": 500}
    state = supe.train(configure(supe.SUPEConfig, {"d": wandering}, **SUPE | off), tmp_path / "run")
    assert state.replay.size == 500 and list(trackway.load_policy(tmp_path / "run").params) == [
        "actor"
    ]


@pytest.mark.long
def test_a_run_that_never_meets_a_reward_says_so(wandering, tmp_path, caplog):
    env = {"env": CORRIDOR, "env_options": {"max_episode_steps": 1}}
    settings = {"use_skills": False, "offline_ratio": 0, "steps": 8, "env": env}
    supe.train(configure(supe.SUPEConfig, {"d": wandering}, **SUPE | settings), tmp_path / "run")
    assert "Every step of training paid 0" in caplog.text
    assert [step for step, _ in metric(tmp_path / "run", "eval/return")] == [0, 8]


@pytest.mark.long
def test_skills_that_do_not_fit_are_refused_with_the_reason(pretrain, wandering, tmp_path):
    train(tmp_path / "bc", {"d": wandering}, steps=1)
    for dataset, changes, message in (
        (
            wander(tmp_path / "wide", 2),
            {},
            r"do not fit dataset 'd': they take .*'state': 1.*'state': 2",
        ),
        (wandering, {"env": "Pendulum-v1"}, r"skills in .*'Pendulum-v1' does not fit.*shape \[3\]"),
        (wandering, {"env": "CartPole-v1", "skills": None}, "skills need continuous actions"),
        (wandering, {"skills": str(tmp_path / "bc")}, "holds no skills"),
        (wandering, {"skills": str(tmp_path / "absent")}, "does not exist"),
    ):
        settings = SUPE | {"skills": str(pretrain("opal"))} | changes
        with pytest.raises(TrackwayError, match=message):
            supe.train(configure(supe.SUPEConfig, {"d": dataset}, **settings), tmp_path / "run")
    assert not list(tmp_path.glob("run*"))


@pytest.mark.long
def test_spirl_learns_near_its_prior_and_its_rollouts_convert(pretrain, tmp_path, capsys):
    form = "spirl_closed"

    def start(**changes):
        settings = SMALL | {"skills": str(pretrain(form)), "warmup_skills": 600, "reward_scale": 30}
        config = configure(spirl.SPiRLConfig, {}, **settings | changes)
        return (spirl.train if config.mode == "train" else spirl.main)(config, tmp_path / "run")

    start(steps=500)
    frozen, warming = (
        trackway.load_policy(own).params for own in (pretrain(form), tmp_path / "run")
    )
    assert_same(warming["actor"], frozen["vae"]["prior"])
    before = evaluation(tmp_path / "run")["success"]
    start(mode="rollout", rollout={"episodes": 60, "only_successful": True, "max_attempts": 60})
    convert(tmp_path / "run/rollouts.hdf5", tmp_path / "kept")
    episodes = read_episodes(tmp_path / "kept")
    assert (
        f"{len(episodes)} of 60 episodes succeeded" in capsys.readouterr().out
        and len(episodes) < 40
    )
    for episode in episodes:
        places, actions = episode["observation/state"], episode["action"]
        np.testing.assert_allclose(places[1:], np.maximum(places[:-1] + actions[:-1], -5))
        assert episode["is_terminal"][-1] and episode["reward"].sum() == 1 and places[-1] >= 15

    # Undiscounted, whichever step of a skill arrives.
    assert set(start(steps=8_000).replay.rows.reward.tolist()) == {0, 30}
    start(mode="evaluate", eval={"episodes": 30, "videos": 0})
    assert evaluation(tmp_path / "run")["episodes"] == 30
    assert evaluation(tmp_path / "run")["success"] > 0.9 and before < 0.6
    learned = trackway.load_policy(tmp_path / "run").params
    assert_same(learned["vae"], frozen["vae"])
    assert_same(
        *(
            {key: own["norm_0"][key] for key in ("mean", "variance")}
            for own in (learned["actor"], warming["actor"])
        )
    )


def test_any_policy_can_be_recorded_with_its_frames(tmp_path, capsys):
    train(
        tmp_path / "run",
        {"d": make_dataset(tmp_path / "d", [demo(9, action=1)])},
        steps=1,
        eval={
            "env": "Pendulum-v1",
            "episodes": 1,
            "videos": 0,
            "env_options": {"max_episode_steps": 3},
        },
    )
    flags = ["--policy", str(tmp_path / "run"), "--episodes", "2"]
    with pytest.raises(TrackwayError, match="does not report success"):
        record.main([str(tmp_path / "a.hdf5"), *flags, "--only-successful"])
    record.main([str(tmp_path / "a.hdf5"), *flags, "--images"])
    convert(tmp_path / "a.hdf5", tmp_path / "a")
    episodes = read_episodes(tmp_path / "a")
    assert [(len(e["observation/image"]), e["is_terminal"].any()) for e in episodes] == [
        (4, False)
    ] * 2


@pytest.mark.long
def test_the_supe_preset_runs_from_nothing_and_draws_the_maze(tmp_path):
    small = [
        "record.pointmaze.episodes=3",
        "record.pointmaze.wander=100",
        "pretrain.steps=2",
        "steps=200",
    ]
    small += ["start_training=100", "eval.episodes=1", "env.env_options.max_episode_steps=30"]
    flags = ["--config", "configs/supe/pointmaze.py", *(f"--config.{flag}" for flag in small)]
    run("python", "-m", "train.supe", *flags, cwd=tmp_path, env={"JAX_NUM_CPU_DEVICES": "2"})
    result = evaluation(tmp_path / "runs/supe")
    assert (
        0 < result["coverage"] < 0.3
        and 0 < result["training_coverage"] < 0.3
        and result["length"] == 30
    )
    assert {"exploration.png", "rollouts.png", "video.mp4"} <= {
        p.name for p in (tmp_path / "runs/supe").iterdir()
    }
    assert list(trackway.load_policy(tmp_path / "runs/supe").observation_fields) == ["state"]
