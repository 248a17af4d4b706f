"""The grid that a recording is sampled on, and where its episodes begin and end."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pipelines.conversion.source import Rejected
from tests.support.bags import (
    CONTAINERS,
    arm_messages,
    at,
    header,
    joints,
    number,
    read_bag,
    write_bag,
)

ARM = ("/joint_states", "/command")


def spans(episodes):
    return [tuple(episode.columns["timestamp"][[0, -1]].round(6)) for episode in episodes]


def without(messages, topic, start, stop):
    return [m for m in messages if m[0] != topic or not start < m[1] < stop]


@pytest.mark.parametrize("container", CONTAINERS)
def test_each_step_holds_the_latest_message_from_the_first_command_to_the_last(tmp_path, container):
    states = [
        number("/state", time, n) for n, time in enumerate((0, 0.1, 0.25, 0.350000001, 0.5, 0.9))
    ]
    commands = [number("/command", time, n) for n, time in enumerate((0.15, 0.3, 0.34, 0.56))]
    [episode], warnings = read_bag(
        write_bag(tmp_path / "a", container, states + commands), "/state", "/command"
    )
    assert episode.columns["timestamp"].tolist() == [0.15, 0.25, 0.35, 0.45, 0.55]
    assert episode.columns["observation/state"].ravel().tolist() == [1, 2, 2, 3, 4]
    assert episode.columns["action"].ravel().tolist() == [0, 0, 2, 2, 2]
    assert episode.metadata["episode_metadata/start_time_ns"][1] == at(0.15)
    assert episode.fps == 10 and not episode.terminated and not warnings


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_long_shuffled_recording_matches_a_plain_loop(tmp_path, container):
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.integers(1, 9, 2600)) / 1000
    heard = [
        (t, str(rng.choice(["a", "b"])), rng.normal() if rng.random() < 0.8 else np.nan)
        for t in times
    ]
    messages = [joints(time, **{joint: value}) for time, joint, value in heard]
    messages += [number("/command", time, time) for time in times[::9]]
    # Written far out of order, so that chunks overlap.
    order = np.argsort([m[1] + rng.uniform(0, 1) for m in messages])
    path = write_bag(tmp_path / "a", container, [messages[n] for n in order])
    episodes, _ = read_bag(
        path, "/joint_states/a,/joint_states/b", "/command", fps=7, max_seconds=10
    )
    assert [episode.length for episode in episodes] == [70, 14]
    for episode in episodes:
        for step, seconds in enumerate(episode.columns["timestamp"] + times[0] + 1e-10):
            for name in "ab":
                values = [v for t, joint, v in heard if joint == name and t <= seconds and v == v]
                assert episode.columns[f"observation/joint_states_{name}"][step] == values[-1]
            assert episode.columns["action"][step] == max(t for t in times[::9] if t <= seconds)


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_dropout_ends_the_episode_and_is_reported(tmp_path, container):
    path = write_bag(
        tmp_path / "a", container, without(arm_messages(0, 4), "/joint_states", 1, 3.04)
    )
    episodes, warnings = read_bag(path, *ARM)
    assert spans(episodes) == [(0, 1.5), (3.04, 3.84)]
    assert episodes[0].columns["observation/joint_states"][-6:, 0].tolist() == [1] * 6
    assert "/joint_states is silent for 2.04 s from 1.00 s" in warnings
    assert spans(read_bag(path, *ARM, max_age=0.25)[0]) == [(0, 1.2), (3.04, 3.84)]
    episodes, warnings = read_bag(path, *ARM, max_age={"/joint_states": 3})
    assert spans(episodes) == [(0, 3.9)] and not warnings


def test_commands_may_pause_for_a_second_and_slow_topics_for_three_intervals(tmp_path):
    messages = without(arm_messages(0, 6), "/command", 0, 1.1) + [
        number("/slow", t, t) for t in (0, 2, 4)
    ]
    path = write_bag(tmp_path / "a", "ros1", without(messages, "/command", 2, 4))
    episodes, warnings = read_bag(path, "/joint_states,/slow", "/command")
    assert spans(episodes) == [(0, 3.5), (4, 5.9)]
    assert (
        "/command is silent for 2 s from 2.00 s" in warnings and "repeated for 20 steps" in warnings
    )


def test_one_joint_that_falls_silent_ends_the_episode_only_if_it_is_chosen(tmp_path):
    path = write_bag(
        tmp_path / "a", "mcap", arm_messages(0, 3) + [joints(n / 10, grip=1) for n in range(11)]
    )
    episodes, warnings = read_bag(path, *ARM)
    assert spans(episodes) == [(0, 1.5)]
    assert "/joint_states (grip) is silent for 1.9 s from 1.00 s to the end" in warnings
    assert spans(read_bag(path, *ARM, exclude="/joint_states/grip")[0]) == [(0, 2.9)]


def test_joints_that_come_and_go_late_in_a_long_recording_keep_their_own_times(tmp_path):
    def present(n):
        return {
            name: n
            for name, is_there in (("a", True), ("leaves", n < 2500), ("joins", n >= 2200))
            if is_there
        }

    messages = [joints(n / 100, **present(n)) for n in range(3000)]
    path = write_bag(tmp_path / "a", "mcap", messages)
    assert spans(read_bag(path, "/joint_states/a")[0]) == [(0, 29.9)]
    [episode], _ = read_bag(path, "/joint_states")
    steps = range(2200, 2550, 10)
    assert episode.columns["observation/joint_states"].tolist() == [
        [n, min(n, 2499), n] for n in steps
    ]


def test_topics_that_never_meet_are_refused_with_their_spans(tmp_path):
    path = write_bag(tmp_path / "a", "ros1", [*arm_messages(), number("/late", 5, 0)])
    with pytest.raises(Rejected, match=r"never all fresh.*/late from 5.00 s"):
        read_bag(path, "/late", "/command")


def test_a_gap_in_the_commands_splits_episodes_without_a_warning(tmp_path):
    messages = without(without(arm_messages(0, 9), "/command", 1, 3), "/command", 4, 8)
    episodes, warnings = read_bag(write_bag(tmp_path / "a", "ros1", messages), *ARM, gap=2.5)
    assert spans(episodes) == [(0, 4), (8, 8.9)] and not warnings


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("Bool", [True, True, False, True], [(0.2, 1.1), (1.7, 1.9)]),
        ("String", ["start", "pick", "STOP", "done"], [(0.2, 0.6), (0.7, 1.1)]),
        ("Int32", [0, 0, 1, 1], [(0.2, 1.1), (1.2, 1.9)]),
        ("Bool", [True] * 4, [(0.2, 0.6), (0.7, 1.1), (1.2, 1.6), (1.7, 1.9)]),
        ("Empty", [None] * 4, [(0.2, 0.6), (0.7, 1.1), (1.2, 1.6), (1.7, 1.9)]),
    ],
)
def test_a_marker_topic_begins_and_ends_episodes(tmp_path, kind, values, expected):
    marks = [
        ("/mark", 0.2 + n / 2, f"std_msgs/{kind}", {} if value is None else {"data": value})
        for n, value in enumerate(values)
    ]
    path = write_bag(tmp_path / "a", "mcap", arm_messages(0, 2) + marks)
    assert spans(read_bag(path, *ARM, marker="/mark")[0]) == expected


def test_action_lead_takes_the_action_from_later(tmp_path):
    path = write_bag(tmp_path / "a", "ros1", arm_messages())
    assert "stand still" in read_bag(path, "/joint_states", "/joint_states")[1]
    [episode], warnings = read_bag(path, "/joint_states", "/joint_states", action_lead=0.1)
    assert_allclose(episode.columns["observation/joint_states"][:, 0], np.arange(9) / 10)
    assert_allclose(episode.columns["action"][:, 0], np.arange(1, 10) / 10)
    assert not warnings


def stamped(topic, stamp_of):
    """Measured every 0.1 s, and received in bunches of two."""
    return [
        (
            topic,
            (n | 1) / 10 + n / 1e6,
            "geometry_msgs/PointStamped",
            {"header": header(stamp_of(n)), "point": {"x": n}},
        )
        for n in range(20)
    ]


@pytest.mark.parametrize("container", CONTAINERS)
def test_header_stamps_undo_bunching_even_in_simulated_time(tmp_path, container):
    def simulated(n):
        return (500 + n) * 10**8

    path = write_bag(tmp_path / "a", container, stamped("/a", simulated) + stamped("/b", simulated))
    episodes, warnings = read_bag(path, "/a/point/x", "/b/point/x", clock="header", max_seconds=1)
    assert [e.columns["action"].ravel().tolist() for e in episodes] == [
        [*range(10)],
        [*range(10, 20)],
    ]
    assert episodes[0].metadata["episode_metadata/clock"][1] == [b"header"] and not warnings
    [received], _ = read_bag(path, "/a/point/x")
    assert received.columns["observation/a_point_x"][:4, 0].tolist() == [0, 1, 1, 3]


@pytest.mark.parametrize(
    ("topics", "error"),
    [
        ("/simulated,/command", "/command has no header stamps.*different clocks"),
        ("/simulated,/true", "stamps of /simulated are .* behind those of /true"),
        ("/zero", "No chosen topic has a header with a stamp"),
        ("/some_zero", "Some header stamps of /some_zero are zero"),
        ("/reset", "/reset run backwards by 1.4 s"),
        ("/true,/zero,/command", None),
    ],
)
def test_header_stamps_are_compared_before_they_are_aligned(tmp_path, topics, error):
    clocks = {
        "/true": lambda n: at(n / 10),
        "/simulated": lambda n: (500 + n) * 10**8,
        "/zero": lambda n: 0,
        "/some_zero": lambda n: at(n / 10) * (n != 5),
        "/reset": lambda n: at(n % 15 / 10),
    }
    messages = [
        m for topic in topics.split(",") if topic in clocks for m in stamped(topic, clocks[topic])
    ]
    path = write_bag(
        tmp_path / "a", "ros1", messages + [number("/command", n / 10, 0) for n in range(20)]
    )
    if error:
        with pytest.raises(Rejected, match=error):
            read_bag(path, topics, clock="header")
    else:
        assert (
            "/zero has no header stamps and goes by its receive"
            in read_bag(path, topics, clock="header")[1]
        )
