"""Every shipped preset is a valid config of its trainer, and the large ones fit their data."""

import importlib
import pickle

import jax
import numpy as np
import pytest
import zarr

import trackway
from examples import mirror_pusht
from tests.support import ROOT, demo, make_dataset, smooth_frames
from tests.support.training import CONFIG_CLASSES
from trackway.files import read_json
from trackway.flags import read_config
from train import bc
from train.common.cli import parse_command
from train.envs.registry import make_env

PRESETS = sorted(
    f"{t}/{path.name}" for t in CONFIG_CLASSES for path in (ROOT / "configs" / t).glob("*.py")
)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_parses_and_has_no_setting_that_its_trainer_refuses(preset, tmp_path):
    trainer = preset.split("/")[0]
    env = ["--config.env=Pendulum-v1"] if trainer in ("supe", "spirl") else []
    flags = ["--config", f"configs/{preset}", "--data", "some/where", *env]
    config, _ = parse_command(trainer, CONFIG_CLASSES[trainer], flags)
    assert {dataset.path for dataset in config.data.datasets.values()} == {"some/where"}
    # Settings are checked before the data, or a body's model, is looked for.
    with pytest.raises(trackway.TrackwayError, match=r"some/where does not exist|env\.model"):
        importlib.import_module(f"train.{trainer}").train(config, tmp_path / "run")


@pytest.mark.parametrize("preset", ["robomimic", "bridge", "mixture"])
@pytest.mark.long
def test_an_update_of_a_large_preset_fits_its_data(preset, tmp_path):
    def dataset(name, cameras, **fields):
        frames = dict.fromkeys(cameras, smooth_frames(4))
        observed = {
            name: np.random.default_rng(0).normal(size=(4, n)) for name, n in fields.items()
        }
        episode = demo(4, state=7, action=7, scale=0.2, **frames, **observed)
        return f"--data={name}={make_dataset(tmp_path / name, [episode])}"

    cameras = "agentview_image", "robot0_eye_in_hand_image"
    lift = dataset("lift", cameras, robot0_eef_pos=3, robot0_eef_quat=4, robot0_gripper_qpos=2)
    bridge = dataset("bridge", ["image_0"])
    flags = {"robomimic": [lift], "bridge": [bridge], "mixture": [lift, bridge]}[preset]
    flags += ["--config", f"configs/bc/{preset}.py", "--config.data.batch_size=2"]
    config, _ = parse_command("bc", bc.BCConfig, flags)
    data = trackway.load(config.data)
    learner = bc.BehaviourCloning(config, data)
    # Traced alone: networks of this size take minutes to compile.
    state, metrics = jax.eval_shape(
        lambda batch: learner.update(learner.initial_state(), batch), data.batch(0)
    )
    assert (
        metrics["loss"].shape == ()
        and sum(leaf.size for leaf in jax.tree.leaves(state.params)) > 2e7
    )


@pytest.mark.parametrize("preset", ["pusht", "pusht_pixels"])
@pytest.mark.long
def test_the_pusht_presets_fit_the_simulator(preset, tmp_path):
    episode = demo(20, state=5, scale=100, img=smooth_frames(20, (96, 96)))
    flags = [
        "--config",
        f"configs/bc/{preset}.py",
        "--data",
        make_dataset(tmp_path / "d", [episode]),
    ]
    small = [
        "steps=1",
        "data.batch_size=2",
        "network.head.denoiser.blocks=1",
        "optimizer.kind=adam",
    ]
    small += ["eval.episodes=2", "eval.env_options.max_episode_steps=9"]
    flags += ["--path", str(tmp_path), *(f"--config.{flag}" for flag in small)]
    bc.train(*parse_command("bc", bc.BCConfig, flags))
    result = read_json(tmp_path / "bc/eval.json")
    assert (result["length"], result["success"], result["files"]) == (9, 0, ["video.mp4"])


def test_pushts_mirror_image_is_a_symmetry_of_the_simulator():
    mirror = read_config("configs/bc/pusht.py")["data"]["datasets"]["mirrored"]["transform"]
    env = make_env("gym_pusht:gym_pusht/PushT-v0", {"obs_type": "state"})

    def play(trajectory):
        env.reset(seed=0)
        state, world = trajectory["observation"]["state"][0].tolist(), env.unwrapped
        world.agent.position, world.block.angle = state[:2], state[4]
        world.block.position = state[2:4]
        states, rewards = zip(*(env.step(a)[:2] for a in trajectory["action"]), strict=True)
        return trajectory | {"observation": {"state": np.array(states)}}, rewards

    start = {"observation": {"state": np.array([[150, 200, 240, 250, 0.4]])}}
    start["action"] = np.linspace([160, 210], [260, 290], 12)
    (played, rewards), (reflected, same) = play(start), play(mirror(start))
    assert np.ptp(rewards) > 0.05 and same == pytest.approx(rewards, abs=0.01)
    places = (own["observation"]["state"][:, :4] for own in (mirror(played), reflected))
    np.testing.assert_allclose(*places, atol=1)


def test_the_mirrored_demonstrations_are_what_the_simulator_shows(tmp_path, monkeypatch):
    world = make_env("gym_pusht:gym_pusht/PushT-v0", {"obs_type": "pixels"}).unwrapped

    def shown(state):
        world.reset(seed=0)
        world.agent.position, world.block.angle = state[:2].tolist(), state[4]
        world.block.position = state[2:4].tolist()
        return world.step(state[:2])[0]

    states = np.array([[100, 200, 300, 150, 0.4], [400, 90, 180, 330, 2.5]])
    steps = {"state": states, "action": states[:, :2], "img": np.float32(list(map(shown, states)))}
    source = zarr.open_group(tmp_path / "one.zarr", mode="w")
    for key, values in steps.items():
        source.create_array(f"data/{key}", data=values)
    source.create_array("meta/episode_ends", data=np.array([2]))
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "one.zarr"), str(tmp_path / "both.zarr")])
    mirror_pusht.main()
    both = zarr.open_group(tmp_path / "both.zarr", mode="r")
    assert both["meta/episode_ends"][:].tolist() == [2, 4]
    np.testing.assert_array_equal(both["data/action"][:], both["data/state"][:, :2])
    frames, expected = both["data/img"][:].astype(int), list(map(shown, both["data/state"][:]))
    assert np.abs(frames - expected).mean() < 0.2 * np.abs(frames[2:] - frames[:2]).mean()


def test_the_kitchen_preset_is_the_same_each_time_and_can_go_to_a_worker_process():
    path = str(ROOT / "configs/tseq/kitchen.py")
    assert pickle.loads(pickle.dumps(read_config(path))) == read_config(path)
