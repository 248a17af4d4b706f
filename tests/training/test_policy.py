"""A checkpoint alone makes a policy that acts in the dataset's own units."""

import json
import shutil

import numpy as np
import pytest

import trackway
from tests.support import convert, demo, make_dataset, read_episodes, run, smooth_frames, solid
from tests.support.aloha import write_aloha
from tests.support.commands import inspect, page_content, pixels
from tests.support.training import outputs, train
from trackway import TrackwayError


def linear(scale, seed):
    episode = demo(200, seed, state=2, scale=scale)
    return episode | {"actions": episode["obs"]["state"] * [1, -2] + 3 * scale}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """One checkpoint of a run on scales 1 and 100, copied away. The data and the run are gone."""
    root, elsewhere = tmp_path_factory.mktemp("policy"), tmp_path_factory.mktemp("elsewhere")
    datasets = {
        name: make_dataset(root / name, [linear(s, s)])
        for name, s in {"small": 1, "large": 100}.items()
    }
    train(root / "run", datasets, steps=600, optimizer={"learning_rate": 0.02}, log_freq=100)
    shutil.copytree(root / "run/checkpoints/600", elsewhere / "model")
    shutil.rmtree(root)
    return elsewhere / "model"


@pytest.fixture(scope="module")
def other_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("other")
    datasets = {name: make_dataset(root / name, [linear(5, 0)]) for name in ("small", "large")}
    train(root / "run", datasets, steps=2)
    return root / "run/checkpoints/2"


def test_each_robot_gets_its_own_units_and_an_ambiguous_choice_raises(mixture):
    for name, scale in {"small": 1, "large": 100}.items():
        action = trackway.load_policy(mixture, dataset=name).act(
            {"state": np.array([0.5, 1.0]) * scale}
        )
        np.testing.assert_allclose(action, np.array([3.5, 1.0]) * scale, atol=0.15 * scale)
    for name in (None, "medium"):
        with pytest.raises(TrackwayError, match="one of: large, small"):
            trackway.load_policy(mixture, name)


@pytest.mark.long
def test_a_policy_acts_the_same_where_tensorflow_cannot_be_imported(mixture):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "tensorflow_datasets", "apache_beam", "pipelines", "train"]))
import trackway
policy = trackway.load_policy({str(mixture)!r}, "large")
policy.reset(seed=0)
print(policy.act({{"state": [30, -70]}}).tolist())
"""
    result = run("python", "-c", code, cwd=mixture.parent)
    assert (
        json.loads(result.stdout)
        == trackway.load_policy(mixture, "large").act({"state": [30, -70]}).tolist()
    )
    assert not result.stderr


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def rename_key(content):
    content["datasets"]["small"]["actions"] = content["datasets"]["small"].pop("action")


def insert_nan(content):
    content["datasets"]["small"]["action"]["std"][0] = float("nan")


def replace(folder, other, name):
    shutil.rmtree(folder / name)
    shutil.copytree(other / name, folder / name)


STATISTICS = "dataset_statistics.json"
TAMPERING = {
    "renamed key": (lambda folder, _: edit(folder / STATISTICS, rename_key), STATISTICS),
    "deleted file": (
        lambda folder, _: (folder / STATISTICS).unlink(),
        f"{STATISTICS} is missing",
    ),
    "another run's": (lambda folder, other: shutil.copy(other / STATISTICS, folder), STATISTICS),
    "nan": (lambda folder, _: edit(folder / STATISTICS, insert_nan), STATISTICS),
    "another run's weights": (
        lambda folder, other: replace(folder, other, "params"),
        "no longer gives the action",
    ),
    "no weights": (lambda folder, _: shutil.rmtree(folder / "params"), "cannot be read"),
    "no probe": (lambda folder, _: (folder / "probe.npz").write_bytes(b""), "probe.npz"),
    "edited spec": (
        lambda folder, _: edit(folder / "policy.json", lambda c: c["spec"].update(n_obs=2)),
        "edited",
    ),
    "newer format": (
        lambda folder, _: edit(folder / "policy.json", lambda c: c.update(format_version=99)),
        "Upgrade",
    ),
}


@pytest.mark.parametrize("case", TAMPERING)
def test_a_damaged_checkpoint_fails_at_load(mixture, other_run, tmp_path, case):
    tamper, message = TAMPERING[case]
    folder = shutil.copytree(mixture, tmp_path / "model")
    tamper(folder, other_run)
    with pytest.raises(TrackwayError, match=message):
        trackway.load_policy(folder, "small")


def test_loading_notices_preprocessing_that_has_drifted(mixture, monkeypatch):
    monkeypatch.setattr(
        "trackway.data.fields.field_spec.FieldSpec.encode", lambda self, plain, xp: plain * 1.1
    )
    with pytest.raises(TrackwayError, match="preprocessing"):
        trackway.load_policy(mixture, "small")


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"qpos": [0, 0]}, "lacks 'state'"),
        ({"state": [0, 0, 0]}, r"shape \[3\].*\[2\]"),
        ({"state": [0, np.nan]}, "not finite"),
    ],
)
def test_a_wrong_observation_is_named(mixture, observation, message):
    with pytest.raises(TrackwayError, match=message):
        trackway.load_policy(mixture, "small").act(observation)


def test_history_chunks_and_relative_actions_follow_the_loader(tmp_path):
    episode = demo(8, action=3, speed=np.arange(8.0))
    state = episode["obs"]["state"]
    dataset = {
        "path": make_dataset(tmp_path / "d", [episode]),
        "state": {"place": "state[:2]", "speed": "speed"},
    }
    dataset["action"] = {"move": "action[1:]", "grip": {"key": "action[0]", "gripper": [1, -1]}}
    data = {"n_obs": 3, "n_action": 4, "action": {"move": {"relative_to": "place"}, "grip": {}}}
    train(tmp_path / "run", {"d": dataset}, data, steps=2)
    policy, loader = (
        trackway.load_policy(tmp_path / "run"),
        trackway.load({"datasets": {"d": dataset}, **data}),
    )
    grip, move = (loader.statistics["d"][f"action/{name}"] for name in ("grip", "move"))
    for _ in range(2):
        policy.reset(seed=0)
        for step in range(7):
            planned_at = step - step % 2  # Half of each chunk is executed.
            output = outputs(policy, loader.sample("d", 0, planned_at))["action"][0, step % 2]
            closed = output[:1] * grip["std"] + grip["mean"]
            expected = [
                *(1 - 2 * closed),
                *(output[1:] * move["std"] + move["mean"] + state[planned_at, :2]),
            ]
            action = policy.act({"state": state[step], "speed": step, "unused": 0})
            np.testing.assert_allclose(action, expected, atol=1e-5)
            assert action.dtype == np.float32


@pytest.mark.long
@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_red_stays_red_in_the_dataset_the_report_the_batch_and_the_policy_input(tmp_path, order):
    frames = solid((128, 128, 128), 3, (48, 48))
    frames[:, 16:32, 16:32] = (255, 0, 0)
    write_aloha(tmp_path / "episode_0.hdf5", frames, order)
    convert(tmp_path / "episode_0.hdf5", tmp_path / "d", images={"*": {"color_order": order}})
    data = {"images": {"top": [48, 48]}}
    train(tmp_path / "run", {"d": tmp_path / "d"}, data, steps=1)
    policy = trackway.load_policy(tmp_path / "run")
    policy.observe({"qpos": np.zeros(14), "top": frames[0]})
    inspect(tmp_path / "d", "--html", tmp_path / "d.html")
    for frame in (
        read_episodes(tmp_path / "d")[0]["observation/top"][0],
        trackway.load({"datasets": {"d": {"path": tmp_path / "d"}}, **data}).batch(0)[
            "observation"
        ]["image"]["top"][0, 0],
        policy.network_input()["observation"]["image"]["top"][0, 0],
    ):
        np.testing.assert_allclose(frame[24, 24], (255, 0, 0), atol=10)
    thumbnail = pixels(page_content(tmp_path / "d.html")["episodes"][0]["cameras"][0][1][0])
    np.testing.assert_allclose(thumbnail[24, 24], (255, 0, 0), atol=15)  # JPEG a second time


def test_a_raw_frame_gives_the_network_what_the_loader_gave(tmp_path):
    frames = smooth_frames(2, (480, 640))
    folder = make_dataset(
        tmp_path / "d",
        [demo(2, cam=frames)],
        images={"cam": {"size": [120, 160], "encoding": "png"}},
    )
    data = {"images": {"cam": [64, 64]}, "augment": {"scale_range": [0.6, 1]}}
    train(tmp_path / "run", {"d": folder}, data, steps=1)
    policy = trackway.load_policy(tmp_path / "run")
    policy.observe({"state": np.zeros(3), "cam": frames[1]})
    loaded = next(
        trackway.load(
            {"datasets": {"d": {"path": folder, "val_split": "train"}}, **data}
        ).validation("d")
    )
    expected = loaded["observation"]["image"]["cam"][loaded["step_id"] == 1][0]
    np.testing.assert_array_equal(
        policy.network_input()["observation"]["image"]["cam"][0], expected
    )


def test_a_policy_says_when_its_data_went_through_code_that_it_lacks(tmp_path, caplog):
    dataset = {
        "path": make_dataset(tmp_path / "d", [demo(9)]),
        "transform": lambda t: t | {"action": 2 * t["action"]},
    }
    train(tmp_path / "run", {"d": dataset}, steps=1)
    caplog.clear()
    trackway.load_policy(tmp_path / "run")
    assert "as they were after it" in caplog.text
