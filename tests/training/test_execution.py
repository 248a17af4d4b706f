"""Which action a policy takes of the chunks that it has planned."""

import numpy as np
import pytest

import trackway
from tests.support import demo, make_dataset
from tests.support.training import outputs, train
from trackway import TrackwayError
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.storage.schema import Field

DATA = {"n_action": 3, "normalize": "none", "action": {"action": {"relative_to": "place"}}}
EPISODE = demo(6, state=4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The run, and the absolute chunk [3, 2] that its network plans at each step."""
    root = tmp_path_factory.mktemp("execution")
    datasets = {"d": {"path": make_dataset(root / "d", [EPISODE]), "state": {"place": "state[2:]"}}}
    train(root / "run", datasets, DATA, steps=1)
    policy, data = trackway.load_policy(root / "run"), trackway.load({"datasets": datasets, **DATA})
    relative = [outputs(policy, data.sample("d", 0, step))["action"][0] for step in range(6)]
    return root / "run", np.array(relative) + EPISODE["obs"]["state"][:, None, 2:]


def actions(run, **execution):
    policy = trackway.load_policy(run, execution=execution)
    return [policy.act({"state": state}) for state in EPISODE["obs"]["state"]]


def test_whole_chunks_can_be_executed(trained):
    run, chunks = trained
    np.testing.assert_allclose(actions(run, steps=3), [*chunks[0], *chunks[3]], atol=1e-5)
    with pytest.raises(TrackwayError, match="at most 3"):
        actions(run, steps=4)


def test_ensembling_averages_absolute_commands_and_favours_the_oldest(trained):
    run, c = trained
    expected = [
        c[0, 0],
        (2 * c[0, 1] + c[1, 0]) / 3,
        (4 * c[0, 2] + 2 * c[1, 1] + c[2, 0]) / 7,
        (4 * c[1, 2] + 2 * c[2, 1] + c[3, 0]) / 7,
    ]
    np.testing.assert_allclose(
        actions(run, ensemble=True, ensemble_decay=np.log(2))[:4], expected, atol=1e-5
    )


def test_angles_and_rotations_are_averaged_the_short_way():
    yaw = FieldSpec("action", Field((1,), "float32", "none"), kind="angle")
    mean = yaw.average(np.radians([[178.0], [-176]]), np.array([0.5, 0.5]))
    assert np.degrees(mean) % 360 == pytest.approx([181])
    turn = FieldSpec("action", Field((4,), "float32", "none"), kind="quaternion")
    quaternions = np.array([[0, 0, 0, -1], [0, 0, np.sin(0.4), np.cos(0.4)]])
    mean = turn.average(quaternions, np.array([0.5, 0.5]))
    assert np.abs(mean) == pytest.approx([0, 0, np.sin(0.2), np.cos(0.2)])


def test_a_field_can_be_given_by_its_declared_name_without_the_unused_columns(trained):
    run, chunks = trained
    action = trackway.load_policy(run).act({"place": EPISODE["obs"]["state"][0, 2:]})
    np.testing.assert_allclose(action, chunks[0, 0], atol=1e-5)
