"""Messages of one topic, and recordings of one folder, that disagree."""

import pytest

from pipelines.conversion.source import Rejected
from tests.support import convert, read_episodes
from tests.support.bags import joints, read_bag, write_bag

TIMES = 0, 0.1, 0.2
STATES = [joints(time, hip=time) for time in TIMES]


def array(time, *values):
    return "/grip", time, "std_msgs/Float64MultiArray", {"data": list(values)}


def converted(folder, recordings, action):
    for name, messages in zip("ab", recordings, strict=True):
        write_bag(folder / "raw" / name, "mcap", sorted(STATES + messages, key=lambda m: m[1]))
    settings = {"fps": 10, "observation": ["/joint_states"], "action": action}
    return convert(folder / "raw", folder / "out", **settings)


def test_each_part_of_a_joined_action_is_aligned_by_its_own_names(tmp_path):
    def commands(order):
        sides = {"/left": {"hip": 1, "toe": 2}, "/right": {"hip": 3, "toe": 4}}
        arms = [
            joints(t, side, **{j: at[j] for j in order})
            for t in TIMES
            for side, at in sides.items()
        ]
        return arms + [array(time, 5, 6) for time in TIMES]

    recordings = commands(["hip", "toe"]), commands(["toe", "hip"])
    manifest = converted(tmp_path, recordings, ["/left", "/right", "/grip"])
    assert [e["action"][0].tolist() for e in read_episodes(tmp_path / "out")] == [
        [1, 2, 3, 4, 5, 6]
    ] * 2
    assert manifest["names"]["action"][1:5] == ["/left/toe", "/right/hip", "/right/toe", "/grip[0]"]


def test_velocities_beside_positions_are_reported(tmp_path, caplog):
    recordings = [
        [
            ("/arm", time, "sensor_msgs/JointState", {"name": ["hip"], part: [value]})
            for time in TIMES
        ]
        for part, value in (("position", 1), ("velocity", 2))
    ]
    converted(tmp_path, recordings, ["/arm"])
    assert "quantity in /arm is velocity, and the first episode's is position" in caplog.text


def test_unnamed_joints_of_two_publishers_are_not_merged(tmp_path):
    messages = [
        ("/arm", time, "sensor_msgs/JointState", {"position": values})
        for time, values in zip(TIMES, ([1, 2, 3], [9], [1, 2, 3]), strict=True)
    ]
    with pytest.raises(Rejected, match="/arm/position changes its length"):
        read_bag(write_bag(tmp_path / "bag", "mcap", messages), ["/arm"])


def test_an_empty_first_array_is_not_yet_a_value(tmp_path):
    messages = [array(0), array(0.1, 1, 2), array(0.2, 3, 4)]
    [episode], _ = read_bag(write_bag(tmp_path / "bag", "mcap", messages), ["/grip"])
    assert episode.columns["observation/grip"].tolist() == [[1, 2], [3, 4]]
