"""Recording and evaluating in real simulators."""

import json

import gymnasium
import h5py
import numpy as np
import pytest
from PIL import Image

import trackway
from tests.support import convert, demo, make_dataset, write_hdf5
from tests.support.training import metric, train
from trackway import TrackwayError
from train import bc, evaluate, record
from train.common.cli import parse_command
from train.envs.config import EvalConfig
from train.envs.evaluation import Simulator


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


def test_the_oracle_scores_every_task(tmp_path):
    simulator = Simulator(EvalConfig("pointmaze-large-v0", episodes=5))

    class Oracle:
        def reset(self, seed):
            pass

        def act(self, observation):
            return simulator._env.oracle_direction()

    result = simulator.evaluate(Oracle(), tmp_path, None)
    assert (result["success"], result["return"]) == (1, 1) and result["length"] < 500
    assert simulator.evaluate(Oracle(), tmp_path, None) == result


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
        pendulum_return(trackway.load_policy(tmp_path / "run"), [7, 8])
    )
    assert "success" not in result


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
