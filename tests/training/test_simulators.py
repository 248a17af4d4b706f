"""Recording and evaluating in real simulators."""

import functools
import json

import av
import gymnasium
import h5py
import numpy as np
import pytest
from PIL import Image
from scipy import stats

import trackway
from tests.support import convert, demo, make_dataset, write_hdf5
from tests.support.training import metric, train
from trackway import TrackwayError
from train import bc, evaluate, record
from train.common.cli import parse_command
from train.envs import policy_recording, scores
from train.envs.config import EnvConfig, EvalConfig
from train.envs.registry import Named, make_env
from train.envs.rollouts import Simulator


def test_recordings_are_repeatable_noisy_and_reach_their_goals(tmp_path):
    for name in ("a", "b"):
        record.main([str(tmp_path / f"{name}.hdf5"), "--episodes", "6"])
    record.main([str(tmp_path / "quiet.hdf5"), "--episodes", "6", "--noise", "0"])
    with (
        h5py.File(tmp_path / "a.hdf5") as a,
        h5py.File(tmp_path / "b.hdf5") as b,
        h5py.File(tmp_path / "quiet.hdf5") as quiet,
    ):
        np.testing.assert_array_equal(a["observations/state"], b["observations/state"])
        ends = np.flatnonzero(a["terminals"])
        distances = np.linalg.norm(
            a["next_observations/state"][ends] - a["observations/goal"][ends], axis=1
        )
        assert len(ends) == 6 and (distances <= 1).all()
        np.testing.assert_allclose(np.linalg.norm(quiet["actions"], axis=1), 1, atol=1e-4)
        assert np.linalg.norm(a["actions"], axis=1).std() > 0.2
    with pytest.raises(TrackwayError, match="exists already"):
        record.main([str(tmp_path / "a.hdf5")])


@pytest.mark.long
def test_the_preset_records_converts_trains_and_draws(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = [
        "--config.record.pointmaze.episodes=20",
        "--config.steps=20",
        "--config.eval.episodes=2",
    ]
    bc.train(*parse_command("bc", bc.BCConfig, ["--config", "configs/bc/pointmaze.py", *small]))
    folder = tmp_path / "runs/bc"
    assert list(trackway.load_policy(folder).observation_fields) == ["goal", "state"]
    assert {"config.json", "dataset_statistics.json", "metrics.csv", "eval.json"} <= {
        p.name for p in folder.iterdir()
    }
    assert [step for step, _ in metric(folder, "eval/success")] == [20]
    evaluate.main([str(folder), "--episodes", "5"])
    result = json.loads((folder / "eval.json").read_text())
    assert (result["episodes"], list(result["success_by_task"])) == (5, list("12345"))
    assert result["success"] == sum(result["success_by_task"].values()) / 5 < 1
    assert f"success {result['success']:.0%}" in capsys.readouterr().out
    pixels = np.asarray(Image.open(folder / "rollouts.png").convert("RGB"), int)
    assert (pixels[..., 0] - pixels[..., 1] > 90).any()


def test_wandering_takes_goal_after_goal(tmp_path):
    record.main(
        [
            str(tmp_path / "a.hdf5"),
            "--env",
            "pointmaze-medium-v0",
            "--episodes",
            "2",
            "--wander",
            "600",
        ]
    )
    with h5py.File(tmp_path / "a.hdf5") as file:
        assert np.flatnonzero(file["timeouts"]).tolist() == [599, 1199] and not any(
            file["terminals"]
        )
        assert len(np.unique(file["observations/goal"][:600], axis=0)) > 2


class Oracle:
    """Plans with a maze of its own, from what it observes alone."""

    observation_fields, goal_fields = ("state", "goal"), ()

    def __init__(self):
        self.maze = make_env("pointmaze-large-v0").maze
        self.subgoal = functools.cache(
            lambda here, there: self.maze.get_oracle_subgoal(
                *map(self.maze.ij_to_xy, (here, there))
            )[0]
        )

    def reset_batch(self, seeds):
        pass

    def plan(self):
        return {}

    def act_batch(self, observations, goals):
        offsets = []
        for state, goal in zip(observations["state"], observations["goal"], strict=True):
            cells = self.maze.xy_to_ij(state), self.maze.xy_to_ij(goal)
            offsets.append((goal if cells[0] == cells[1] else self.subgoal(*cells)) - state)
        return offsets / np.linalg.norm(offsets, axis=1, keepdims=True)


def test_the_oracle_scores_every_task():
    config = EvalConfig("pointmaze-large-v0", episodes=5)
    rollouts = list(Simulator(config, config, Oracle.observation_fields).roll_out(Oracle()))
    result = scores.score(rollouts, None)
    assert (result["success"], result["return"]) == (1, 1) and result["length"] < 500
    assert list(result["success_by_task"]) == list("12345")
    assert len({len(rollout.rewards) for rollout in rollouts}) > 1
    assert [len(rollout.frames) > 0 for rollout in rollouts] == [True, False, False, False, False]


def test_intervals_match_scipy():
    for successes, count in ((0, 10), (130, 200), (25, 25)):
        expected = stats.binomtest(successes, count).proportion_ci(method="wilson")
        assert scores.wilson_interval(successes / count, count) == pytest.approx(expected, abs=1e-6)
    returns = np.random.default_rng(1).normal(5, 2, 400)
    expected = stats.t.interval(0.95, 399, returns.mean(), stats.sem(returns))
    assert scores.with_interval("r", returns)["r_interval"] == pytest.approx(expected, abs=0.02)


def test_the_return_to_go_and_constants_are_supplied():
    config = EnvConfig("Pendulum-v1", target_return=-100, constants={"task": [1, 0]})
    env = Named(make_env("Pendulum-v1"), config, ["return_to_go", "task", "angles"])
    assert env.reset(seed=0)[0]["return_to_go"] == -0.5
    observation, reward, *_ = env.step(np.array([99.0]))
    assert observation["return_to_go"] == pytest.approx((-100 - reward) / 199)
    assert observation["task"].tolist() == [1, 0] and observation["angles"].shape == (3,)


@pytest.mark.long
def test_a_mixture_is_scored_in_an_environment_for_each_dataset(tmp_path):
    datasets = {
        "swing": make_dataset(tmp_path / "a", [demo(9, state=3, action=1)]),
        "car": make_dataset(tmp_path / "b", [demo(9, state=2, action=1, scale=0.1)]),
    }
    car = {"env": "MountainCarContinuous-v0", "env_options": {"max_episode_steps": 20}}
    envs = {"swing": {"env": "Pendulum-v1", "score_range": [-2000, 0]}, "car": car}
    folder = tmp_path / "run"
    train(folder, datasets, steps=2, eval={"envs": envs, "episodes": 2, "seed": 0, "videos": 0})
    results = json.loads((folder / "eval.json").read_text())["datasets"]
    expected = pendulum_return(trackway.load_policy(folder, "swing"), [0, 1])
    assert results["swing"]["return"] == pytest.approx(expected, 1e-4)
    assert results["swing"]["score"] == pytest.approx(100 + expected / 20, 1e-4)
    assert metric(folder, "eval/car/length") == [(2, 20)]
    evaluate.main([str(folder), "--dataset", "car"])
    assert json.loads((folder / "eval.json").read_text())["return"] == results["car"]["return"]


@pytest.mark.long
def test_a_stochastic_policy_scores_alike_however_many_run_at_once(tmp_path):
    network = {"head": {"kind": "flow", "steps": 2, "denoiser": {"width": 8}}}
    datasets = {"d": make_dataset(tmp_path / "d", [demo(9, state=3, action=1)])}
    train(tmp_path / "run", datasets, {"n_obs": 2, "n_action": 4}, steps=2, network=network)
    policy = trackway.load_policy(tmp_path / "run")
    alone = [pendulum_return(policy, [seed]) for seed in range(3)]
    for options in ({"parallel": 3}, {"parallel": 2, "subprocesses": True}):
        config = EvalConfig("Pendulum-v1", episodes=3, seed=0, videos=0, **options)
        rollouts = Simulator(config, config, ["state"]).roll_out(policy)
        assert [sum(rollout.rewards) for rollout in rollouts] == pytest.approx(alone, 1e-3)


@pytest.mark.long
def test_a_discrete_head_balances_the_pole_and_is_filmed(tmp_path):
    env, episodes = gymnasium.make("CartPole-v1"), []
    for seed in range(5):
        states, actions, rng = [env.reset(seed=seed)[0]], [], np.random.default_rng(seed)
        while len(actions) < 200 and env.unwrapped.steps_beyond_terminated is None:
            actions.append(int(states[-1] @ [0.05, 0.2, 3, 0.8] > 0))
            states.append(env.step(actions[-1] if rng.random() < 0.8 else 1 - actions[-1])[0])
        episodes.append(
            {"obs": {"state": np.array(states[:-1])}, "actions": np.array(actions)[:, None]}
        )
    train(
        tmp_path / "run",
        {"d": make_dataset(tmp_path / "d", episodes)},
        {"batch_size": 128, "feed": "device"},
        steps=500,
        log_freq=0,
        optimizer={"learning_rate": 0.02},
        network={"head": {"kind": "discrete", "temperature": 0}},
        eval={"env": "CartPole-v1", "episodes": 3, "env_options": {"max_episode_steps": 100}},
    )
    assert metric(tmp_path / "run", "eval/return") == [(500, 100)]
    assert trackway.load_policy(tmp_path / "run").act(np.array([0, 0, 0.1, 0.5])).tolist() == [1]
    with av.open(tmp_path / "run/video.mp4") as container:
        frames = [frame.to_ndarray(format="gray") for frame in container.decode(video=0)]
    assert len(frames) == 101 and (frames[0] != frames[50]).any()


def test_an_environment_that_does_not_fit_is_refused_before_training(tmp_path):
    datasets = {"d": make_dataset(tmp_path / "d", [demo(9, state=3, action=2)])}
    for env, message in (
        ("Pendulum-v1", "gives 2 values"),
        ("CartPole-v1", r"shape \[4\]"),
        ("Nope-v0", "Cannot make"),
    ):
        with pytest.raises(TrackwayError, match=message):
            train(tmp_path / "run", datasets, eval={"env": env})
    assert not (tmp_path / "run").exists()


def test_evaluation_equals_a_plain_gymnasium_loop(tmp_path):
    train(
        tmp_path / "run", {"d": make_dataset(tmp_path / "d", [demo(9, state=3, action=1)])}, steps=2
    )
    with pytest.raises(TrackwayError, match="--env"):
        evaluate.main([str(tmp_path / "run")])
    evaluate.main([str(tmp_path / "run"), "--env", "Pendulum-v1", "--episodes", "2", "--seed", "7"])
    result = json.loads((tmp_path / "run/eval.json").read_text())
    assert result["return"] == pytest.approx(
        pendulum_return(trackway.load_policy(tmp_path / "run"), [7, 8]), 1e-4
    )
    assert "success" not in result


class Lottery(gymnasium.Env):
    """Observes its seed, and succeeds in one step if that is a multiple of 3."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self._state = np.full(3, seed, np.float32)
        return self._state, {}

    def step(self, action):
        return self._state, 0.0, True, False, {"success": self._state[0] % 3 == 0}


def test_recording_retries_until_enough_episodes_succeed(tmp_path, monkeypatch, caplog):
    spec = gymnasium.envs.registration.EnvSpec("Lottery-v0", Lottery, max_episode_steps=1)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    datasets = {"d": make_dataset(tmp_path / "d", [demo(9, state=3, action=1)])}
    train(tmp_path / "run", datasets, steps=2)

    def kept_seeds(name, *flags):
        command = [str(tmp_path / name), "--policy", str(tmp_path / "run"), "--env", spec.id]
        record.main([*command, "--only-successful", "--seed", "1", "--episodes", "3", *flags])
        with h5py.File(tmp_path / name) as file:
            return [episode["obs/state"][0, 0] for episode in file["data"].values()]

    assert kept_seeds("a.hdf5") == [3, 6, 9] and "fewer" not in caplog.text
    assert kept_seeds("b.hdf5", "--max-attempts", "7") == [3, 6]
    assert "--episodes 1 --seed 8" in caplog.text
    with pytest.raises(TrackwayError, match="2 attempts cannot give 3"):
        kept_seeds("c.hdf5", "--max-attempts", "2")


def pendulum_return(policy, seeds, scale=1.0, offset=0.0):
    env, total = gymnasium.make("Pendulum-v1"), 0.0
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        policy.reset(seed=seed)
        for _ in range(200):
            action = (policy.act({"state": observation * scale + offset}) - offset) / np.ravel(
                scale
            )[0]
            observation, reward, *_ = env.step(np.float32(action))
            total += reward
    return total / len(seeds)


@pytest.mark.parametrize(("scale", "offset"), [(1.0, 0.0), (np.array([1e3, 1e-4, 1]), 50.0)])
@pytest.mark.long
def test_the_defaults_learn_the_pendulum_experts_in_any_units(public_data, tmp_path, scale, offset):
    experts = np.load(public_data / "experts/expert_pendulum.npz")
    arrays = {
        "observations": experts["obs"] * scale + offset,
        "actions": experts["actions"] * np.ravel(scale)[0] + offset,
        "terminals": np.zeros(20_000, bool),
        "timeouts": np.roll(experts["episode_starts"], -1),
    }
    convert(write_hdf5(tmp_path / "pendulum.hdf5", arrays), tmp_path / "d")
    config, folder = parse_command(
        "bc", bc.BCConfig, ["--data", str(tmp_path / "d"), "--path", str(tmp_path)]
    )
    assert config.steps == 5000
    bc.train(config, folder)
    assert pendulum_return(trackway.load_policy(folder), range(50), scale, offset) > -260


class Listener:
    """A policy that stands still, and notes what it is told."""

    def __init__(self):
        self.goal_fields, self.heard = {}, set()

    def reset_batch(self, seeds):
        self.count = len(seeds)

    def act_batch(self, observations, goals):
        self.heard.update(observations.get("language_instruction", ()))
        return np.zeros((self.count, 1))


@pytest.mark.parametrize("text", ["left", "go left!"])
def test_an_instruction_reaches_the_policy_from_a_subprocess(text):
    options = {"instruction": text, "episodes": 1, "videos": 0, "subprocesses": True}
    config, policy = EvalConfig("Pendulum-v1", {"max_episode_steps": 2}, **options), Listener()
    list(Simulator(config, config, ["state"]).roll_out(policy))
    assert policy.heard == {text}


class Counter(gymnasium.Env):
    """It writes each observation and each frame over the last."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    observation_space = gymnasium.spaces.Dict(image=gymnasium.spaces.Box(0, 9, (4, 4, 3), np.uint8))

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.image, self.frame = np.zeros((2, 4, 4, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.image[:] = 0
        return {"image": self.image}, {}

    def step(self, action):
        self.image += 1
        return {"image": self.image}, 0.0, False, False, {}

    def render(self):
        return np.add(self.image, 100, out=self.frame)


def test_a_recording_keeps_each_step_of_a_reused_buffer_and_the_observed_image(
    tmp_path, monkeypatch
):
    spec = gymnasium.envs.registration.EnvSpec("Counter-v0", Counter, max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    config = EvalConfig(spec.id, episodes=1)
    (rollout,) = Simulator(config, config, ["image"]).roll_out(Listener(), True, True)
    with h5py.File(tmp_path / "out.hdf5", "w") as file:
        policy_recording._write(file, rollout)
        assert file["obs/image"][:, 0, 0, 0].tolist() == [0, 1, 2]
        assert file["obs/rendered_image"][:, 0, 0, 0].tolist() == [100, 101, 102]
