"""Named dimensions in the loader: one column holds one joint, and a robot keeps its own order."""

import json

import numpy as np
import pytest

import trackway
from pipelines.mix import describe_mixture
from tests.support import make_dataset
from trackway import TrackwayError
from trackway.config import parse
from train import tseq

ANGLES = {"waist": 1, "elbow": 2, "wrist": 3, "knee": 4}
USUAL, TURNED = ["waist", "elbow", "wrist"], ["wrist", "waist", "elbow"]


def named(folder, state, action=None, unnamed=(), acts=True):
    """A joint stays near its own angle, and its command is 10 times that."""
    names = {"observation/state": state, "action": action or state}
    wobble = np.linspace(-0.1, 0.1, 6)[:, None]
    state, action = (np.float32([ANGLES[n] for n in joints] + wobble) for joints in names.values())
    names = {key: joints for key, joints in names.items() if key not in unnamed}
    make_dataset(
        folder, [{"obs": {"state": state}} | ({"actions": 10 * action} if acts else {})], fps=20
    )
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"names": names}))
    return {"path": str(folder)}


@pytest.fixture(scope="module")
def arms(tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    return {
        "a": named(root / "a", USUAL),
        "b": named(root / "b", TURNED),
        "crossed": named(root / "crossed", TURNED, USUAL),
        "half": named(root / "half", TURNED, unnamed=["action"]),
        "clips": named(root / "clips", USUAL, unnamed=["action"], acts=False),
        "longer": named(root / "longer", [*USUAL, "knee"]),
        "other": named(root / "other", ["elbow", "knee", "wrist"]),
    }


def load(datasets, **settings):
    return trackway.load({"datasets": datasets, "normalize": "none", "batch_size": 12} | settings)


@pytest.mark.parametrize("feed", ["indexed", "stream"])
def test_the_same_joints_in_another_order_are_aligned(arms, feed, caplog):
    data = load({name: arms[name] for name in "ab"}, feed=feed, scales=[1])
    batch = next(data.batches())
    assert set(batch["dataset_id"]) == {0, 1} and "joints" not in caplog.text
    assert (batch["observation"]["state"].round() == [1, 2, 3]).all()
    assert ((batch["action"] / 10).round() == [1, 2, 3]).all()
    assert data.statistics["b"]["action"]["mean"] == pytest.approx([10, 20, 30])
    assert "The action field 'action' of a, b: waist, elbow, wrist." in describe_mixture(data, None)


def test_a_robot_is_heard_and_commanded_in_its_own_order(arms, tmp_path):
    load({name: arms[name] for name in "ab"}).save_processor(tmp_path)
    processor = trackway.load_processor(tmp_path, "b")
    assert (processor.names, processor.fps) == ({"state": TURNED, "action": TURNED}, 20)
    assert processor.preprocess({"state": [3, 1, 2]})["state"].tolist() == [[1, 2, 3]]
    assert processor.postprocess([10, 20, 30]).tolist() == [30, 10, 20]


def test_a_relative_action_subtracts_its_own_joint(arms, tmp_path):
    action = {"action": {"relative_to": "state"}}
    data = load({"d": arms["crossed"]}, action=action)
    assert ((data.batch(0)["action"] / 9).round() == [1, 2, 3]).all()
    data.save_processor(tmp_path)
    processor = trackway.load_processor(tmp_path)
    processor.preprocess({"state": [3, 1, 2]})
    assert processor.postprocess([0, 0, 0]).tolist() == [1, 2, 3]
    halves = {"state": {"state": "state[0:2]"}, "action": {"action": "action[0:2]"}}
    with pytest.raises(
        TrackwayError, match="has waist, elbow, and cannot be relative to wrist, waist"
    ):
        load({"d": arms["crossed"] | halves}, action=action)


@pytest.mark.parametrize(
    ("name", "settings", "shown"),
    [
        ("other", {}, "elbow, knee, wrist"),
        ("b", {"state": {"state": "state[0:2]"}}, "wrist, waist"),
        ("longer", {}, None),
        ("b", {"state": {"state": "state[1,2,0]"}}, None),
    ],
)
def test_joints_that_cannot_be_aligned_are_reported(arms, caplog, name, settings, shown):
    load({"a": arms["a"], "z": arms[name] | settings})
    said = f"has waist, elbow, wrist in dataset 'a', and {shown} in 'z'"
    assert said in caplog.text if shown else "different joints" not in caplog.text


def test_columns_that_the_config_picks_set_the_order_for_the_rest(arms, caplog):
    picked = {"state": {"state": "state[2,1,0]"}}
    batch = load({"a": arms["a"], "b": arms["b"] | picked}).batch(0)
    assert (batch["observation"]["state"].round() == [2, 1, 3]).all()
    load({"a": arms["a"] | picked, "b": arms["b"] | picked})
    assert "wrist, elbow, waist in dataset 'a', and elbow, waist, wrist in 'b'" in caplog.text


def test_a_transform_may_have_moved_the_columns_so_they_are_only_reported(arms, caplog):
    mended = {"transform": lambda t: t | {"action": t["action"][:, [1, 2, 0]]}}
    batch = load({"a": arms["a"], "b": arms["b"] | mended}).batch(0)
    assert ((batch["action"] / 10).round() == [1, 2, 3]).all()
    assert "different joints" in caplog.text


def test_statistics_of_joints_in_another_order_are_refused(arms, tmp_path):
    load({"a": arms["a"]}).save_processor(tmp_path)
    with pytest.raises(
        TrackwayError, match="is waist, elbow, wrist, and the dataset's is wrist, waist"
    ):
        load({"b": arms["b"] | {"statistics": str(tmp_path)}}, normalize="gaussian")


def test_an_unnamed_action_keeps_its_own_origin_when_the_state_is_reordered(arms, caplog):
    data = load({"a": arms["a"], "z": arms["half"]}, action={"action": {"relative_to": "state"}})
    assert (data.sample("z", 0, 2)["action"] / 9).round().ravel().tolist() == [3, 1, 2]
    assert (
        "'z': observation/state is reordered by its joints' names, and action has no" in caplog.text
    )


def test_another_projects_statistics_are_not_laid_on_reordered_joints(arms, tmp_path, caplog):
    load({name: arms[name] for name in "ab"}).save_statistics(tmp_path, "octo", "b")
    assert "action is written in the batch's order (waist, elbow, wrist)" in caplog.text
    supplied = arms["b"] | {"statistics": str(tmp_path / "dataset_statistics.json")}
    with pytest.raises(TrackwayError, match="does not name its joints"):
        load({"a": arms["a"], "b": supplied}, normalize="gaussian")


def test_a_planner_and_its_actor_see_the_joints_in_one_order(arms):
    def stage_data(clips):
        data = {
            "datasets": {"clips": clips, "demos": arms["b"]},
            "scales": [1],
            "normalize": "none",
        }
        return tseq.open_stage_data(parse(tseq.TSeqConfig, {"data": data}), None)

    for data in stage_data(arms["clips"]):
        assert (data.batch(0)["observation"]["state"].round() == [3, 1, 2]).all()
    with pytest.raises(TrackwayError, match="'demos' has the joints of 'state' in another order"):
        stage_data(arms["clips"] | {"state": {"state": "state[2,1,0]"}})
