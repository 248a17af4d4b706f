"""The processor gives a model what the loader gave it, and undoes what the loader did to actions."""

import json
import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import trackway
from tests.support import assert_same, demo, make_dataset, run, smooth_frames
from tests.support.training import train
from trackway import TrackwayError
from trackway.trees import map_leaves

STEPS = 6
RNG = np.random.default_rng(0)


def poses():
    turns = Rotation.random(STEPS, rng=RNG).as_quat(canonical=True)
    return np.float32(np.hstack([RNG.normal(size=(STEPS, 3)), turns]))


OBSERVED = {
    "pose": poses(),
    "yaw": np.float32(RNG.uniform(-180, 180, (STEPS, 1))),
    "far": 5e6 + RNG.normal(size=(STEPS, 2)),
    "goal": np.float32(RNG.normal(size=(STEPS, 2))),
    "top": smooth_frames(STEPS),
}
ACTIONS = np.float32(np.hstack([poses(), RNG.uniform(45, 65, (STEPS, 1))]))
DECLARED = {
    "state": {
        "position": {},
        "xy": {"heading": "yaw"},
        "far": {},
        "goal": {},
        "turn": {"encoding": "rot6d"},
        "yaw": {"encoding": "sincos"},
    },
    "action": {
        "position": {"relative_to": "position"},
        "turn": {"encoding": "axis_angle", "relative_to": "turn"},
        "gripper": {},
    },
    "images": {"scene": [20, 24]},
    "augment": {"scale_range": [0.7, 0.9]},
    "normalize": {"gripper": "bounds"},
    "n_obs": 3,
    "n_action": 2,
}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root, episode = tmp_path_factory.mktemp("processor"), {"obs": OBSERVED, "actions": ACTIONS}
    arm = {
        "path": make_dataset(root / "arm", [episode], images={"*": {"encoding": "png"}}),
        "state": {
            "position": "pose[0:3]",
            "xy": "pose[0:2]",
            "far": "far",
            "goal": "goal",
            "turn": {"key": "pose[3:7]", "kind": "quaternion"},
            "yaw": {"key": "yaw", "kind": "angle", "degrees": True},
        },
        "action": {
            "position": "action[0:3]",
            "turn": {"key": "action[3:7]", "kind": "quaternion"},
            "gripper": {"key": "action[7]", "gripper": [65, 45]},
        },
        "images": {"scene": "top"},
    }
    mapping = {"state": {"position": "state"}, "action": {"gripper": "action"}}
    return {
        "arm": arm,
        "cart": {"path": make_dataset(root / "cart", [demo(9, action=1)]), **mapping},
    }


def raw(step):
    return {name: values[step] for name, values in OBSERVED.items()}


@pytest.mark.parametrize("names", [["arm"], ["arm", "cart"]])
@pytest.mark.parametrize(
    "goal", [None, {"source": "recorded"}, {"source": "final", "fields": ["far"]}]
)
def test_preprocess_is_a_row_of_the_batch_and_postprocess_its_stored_actions(
    datasets, tmp_path, names, goal
):
    data = trackway.load(DECLARED | {"datasets": {n: datasets[n] for n in names}, "goal": goal})
    data.save_processor(tmp_path)
    processor = trackway.load_processor(tmp_path, dataset="arm")
    for steps in (3, STEPS - 1):
        processor.reset()
        for step in range(steps):
            row = map_leaves(lambda leaf: leaf[0], data.sample("arm", 0, step))
            final = raw(-1) if processor.goal_fields and step == 0 else None
            if goal:
                del row["goal"]["step_id"]
                row["observation"]["goal"] = row["goal"]
            assert_same(processor.preprocess(raw(step), final), row["observation"])
            commands, is_real = processor.postprocess(row["action"]), row["action_mask"].any(axis=1)
            assert commands.dtype == np.float32 and is_real[0]
            np.testing.assert_allclose(commands[is_real], ACTIONS[step:][:2][is_real], atol=2e-5)


def test_a_processor_is_json_and_needs_no_jax_tensorflow_or_data(tmp_path):
    episode = {"obs": {"state": np.float32([[1], [3]])}, "actions": np.float32([[10], [30]])}
    datasets = {"d": {"path": make_dataset(tmp_path / "d", [episode])}}
    trackway.load({"datasets": datasets, "feed": "stream"}).save_processor(tmp_path / "model")
    train(tmp_path / "run", datasets, steps=1)
    (tmp_path / "d").rename(tmp_path / "gone")
    assert [path.name for path in (tmp_path / "model").iterdir()] == ["processor.json"]
    code = """
import sys; sys.modules.update(jax=None, flax=None, orbax=None, tensorflow=None)
import trackway
for path in ("model", "run", "run/checkpoints/1"):
    processor = trackway.load_processor(path)
    print(processor.preprocess({"state": [4]})["state"], processor.postprocess([-0.5]))
"""
    assert run("python", "-c", code, cwd=tmp_path).stdout == "[[2.]] [15.]\n" * 3


def test_mistakes_are_named(datasets, tmp_path):
    trackway.load(DECLARED | {"datasets": datasets}).save_processor(f"memory://{tmp_path.name}[1]")
    with pytest.raises(TrackwayError, match=r"mixture.*arm, cart"):
        trackway.load_processor(f"memory://{tmp_path.name}[1]")
    processor = trackway.load_processor(f"memory://{tmp_path.name}[1]", "arm")
    for call, message in [
        (lambda: processor.postprocess(np.zeros((2, 7))), "Call `preprocess` first"),
        (lambda: processor.postprocess(np.zeros((1, 2, 7))), r"where \[2, 7\] belongs"),
        (lambda: processor.postprocess(np.full((2, 7), np.nan)), "not finite"),
        (lambda: processor.preprocess({"pose": OBSERVED["pose"][0]}), "lacks 'far'"),
        (lambda: processor.preprocess(raw(0) | {"far": "north"}), "not an array of numbers"),
        (lambda: trackway.load_processor(tmp_path), "no processor.json and no checkpoint"),
    ]:
        with pytest.raises(TrackwayError, match=message):
            call()


def test_an_edited_processor_is_refused_and_a_transform_is_warned_of(datasets, tmp_path, caplog):
    data = trackway.load({"datasets": {"d": datasets["cart"] | {"transform": dict}}})
    data.save_processor(tmp_path)
    caplog.clear()
    trackway.load_processor(tmp_path)
    assert "code and is not saved" in caplog.text
    content = json.loads((path := tmp_path / "processor.json").read_text())
    content["statistics"]["d"]["action/gripper"]["std"] = [2.0]
    path.write_text(json.dumps(content))
    with pytest.raises(TrackwayError, match="edited or damaged"):
        trackway.load_processor(tmp_path)


@pytest.mark.parametrize(
    ("state", "declared", "words"),
    [
        ("state", {}, r"'angles'\[0\] is 34.38, far outside"),
        ({"key": "state", "kind": "angle"}, {"encoding": "sincos"}, "-40.11, over two turns"),
    ],
)
def test_degrees_for_radians_get_one_warning_for_the_state_and_one_for_the_goal(
    tmp_path, caplog, state, declared, words
):
    path = make_dataset(tmp_path / "d", [demo(50, seed, scale=0.4) for seed in range(2)])
    config = {"datasets": {"d": {"path": path, "state": {"angles": state}}}, "goal": {}}
    trackway.load(config | {"state": {"angles": declared}}).save_processor(tmp_path)
    processor, radians = trackway.load_processor(tmp_path), np.array([0.6, -0.7, 0.5])
    processor.preprocess(radians, goal=radians)
    assert not caplog.messages
    for goal in (radians, np.degrees(radians), np.degrees(radians)):
        processor.reset()
        processor.preprocess(np.degrees(radians), goal)
    of_state, of_goal = caplog.messages
    assert re.search(words, of_state) and of_goal == f"The goal's {of_state}"


def processor_of(tmp_path, observed, dataset=None, **settings):
    episode = {"obs": observed, "actions": ACTIONS}
    path = make_dataset(tmp_path / "d", [episode])
    config = {"datasets": {"d": {"path": path} | (dataset or {})}, "normalize": "none"}
    trackway.load(config | settings).save_processor(tmp_path)
    return trackway.load_processor(tmp_path)


def test_an_unread_entry_with_a_declared_name_does_not_replace_a_derived_field(tmp_path):
    observed = {"state": OBSERVED["goal"], "grip": OBSERVED["yaw"]}
    declared = {"state": {"grip": {"key": "state[1]", "ops": ["invert"]}}}
    processor = processor_of(tmp_path, observed, declared)
    assert processor.preprocess({"state": [0, 0.25], "grip": [0.5]})["state"].item() == 0.75
    assert processor.preprocess({"grip": [0.5]})["state"].item() == 0.5


def test_a_transposed_field_is_refused_and_a_flat_one_is_not(tmp_path):
    points = np.float32(np.arange(STEPS * 6).reshape(STEPS, 2, 3))
    processor = processor_of(tmp_path, {"points": points})
    for given in (points[0], points[0].ravel(), points[:1]):
        assert processor.preprocess({"points": given})["state"].tolist() == [list(range(6))]
    with pytest.raises(TrackwayError, match=r"has shape \[3, 2\].*trained on \[2, 3\]"):
        processor.preprocess({"points": points[0].T})


def test_the_rows_of_one_frame_are_not_taken_for_the_frames_of_several_episodes(tmp_path):
    processor = processor_of(tmp_path, {"top": OBSERVED["top"]}, images={"top": [8, 8]})
    with pytest.raises(TrackwayError, match="one frame for each of the 2 episodes"):
        processor.add({"top": OBSERVED["top"][0]}, None, 2)
