"""Faults of motion are told from what only looks like them, at any rate. Each test plants its own."""

import numpy as np
import pytest

from tests.inspection.robots import arm, checked, joined, reach, seen, waiting, with_gripper

# Ten seconds at 5 Hz, at 50 Hz and at 1 kHz.
RATES = pytest.mark.parametrize("steps", [50, 500, pytest.param(10_000, marks=pytest.mark.long)])
NOISES = pytest.mark.parametrize("noise", [0, 1e-3])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("closing", [(1,), (0.5, 1), (0.1, 0.9, 1), (0.8, 0.96, 0.99, 1)])
@pytest.mark.parametrize(
    ("steps", "joints", "fingers", "noise", "used"),
    [
        (50, 6, 1, 0, 10),
        (200, 6, 2, 1e-4, 9),
        (200, 2, 16, 1e-3, 1),
        pytest.param(3000, 7, 3, 4e-4, 2, marks=pytest.mark.long),
    ],
)
def test_a_reset_is_told_from_a_gripper(rng, closing, steps, joints, fingers, noise, used):
    episodes = [
        with_gripper(rng, arm(rng, steps, joints), fingers, closing, noise) for _ in range(11)
    ]
    for episode in episodes[used:]:
        episode["state"][:, joints:] = rng.normal(0.04, noise, (steps, fingers))
        episode["action"][:, -1] = 0
    episodes[4] = joined(episodes[4], episodes.pop())
    assert seen(episodes) == {(4, "jump"): steps}


@RATES
@NOISES
@pytest.mark.parametrize("joints", [1, 30])
def test_resets_are_found_also_where_every_episode_has_one(rng, steps, noise, joints):
    for count in (1, 3):
        halves = [[arm(rng, steps // 2, joints, noise) for _ in range(2)] for _ in range(count)]
        for first, second in halves:  # so that no lone joint happens to start where it was
            for column in second.values():
                column += first["state"][-1] - second["state"][0] + 1.5
        found = seen([joined(*pair) for pair in halves])
        assert found == {(number, "jump"): steps // 2 for number in range(count)}


@pytest.mark.parametrize(("resets", "reported"), [(3, 3), (14, 10)])
def test_an_episodes_later_resets_are_reported_too_up_to_ten(rng, resets, reported):
    episodes = [joined(*(arm(rng) for _ in range(resets + 1))), *(arm(rng) for _ in range(7))]
    steps = [own.step for own in checked(episodes)[1][0] if own.kind == "jump"]
    assert steps == [200 * (number + 1) for number in range(reported)]


def test_a_reset_of_the_object_alone_is_found_when_the_arm_goes_home(rng):
    def episode():
        there_and_back = np.sin(np.linspace(0, np.pi, 100))[:, None] * rng.uniform(0.5, 1, 7)
        return {"state": np.c_[there_and_back, reach(rng, 100, 3)]}

    assert seen([joined(episode(), episode()), *(episode() for _ in range(9))]) == {
        (0, "jump"): 100
    }


def test_resets_are_found_where_a_swing_is_faster_than_many_a_reset(rng):
    def swing_up():
        """A pendulum goes from anywhere to upright, at up to half a radian in a step."""
        time = np.arange(200)
        angle = (
            rng.choice([-1, 1])
            * rng.uniform(0.5, 3)
            * np.exp(-((time / 30) ** 2))
            * np.cos(time / 5)
        )
        return {"state": np.c_[np.cos(angle), np.sin(angle), 20 * np.gradient(angle)]}

    episodes = [joined(swing_up(), swing_up()) if n < 5 else swing_up() for n in range(30)]
    found = {key: step for key, step in seen(episodes).items() if key[1] != "idle_end"}
    assert found == {(number, "jump"): 200 for number in range(5)}


def test_a_stale_first_step_is_a_jump_and_braking_in_it_is_not(rng):
    episodes = [{"state": reach(rng, 400)} for _ in range(6)]
    episodes[0]["state"][0] = episodes[1]["state"][-1]
    episodes[2]["state"][0] -= 0.15
    assert seen(episodes) == {(0, "jump"): 1}


def switching_goal(rng, steps, happens):
    position = reach(rng, steps, 2)
    goal = rng.uniform(-1, 1, (4, 2))[np.arange(steps) * 4 // steps * happens]
    return np.c_[position, goal + rng.normal(0, 1e-4, goal.shape), goal - position]


def bouncing(rng, steps, happens):
    """A puck between walls, with its velocity."""
    free = rng.uniform(0.1, 0.4, 2) + np.linspace(0, 1, steps)[:, None] * (3.3 if happens else 0.5)
    return np.c_[1 - np.abs(free % 2 - 1), np.where(free % 2 < 1, 1, -1) * (free[-1] - free[0])]


def pressing(rng, steps, happens):
    forces = (np.arange(steps) > steps // 2)[:, None] * happens * rng.uniform(5, 20, 6)
    return np.c_[reach(rng, steps, 3), forces + rng.normal(0, 0.1, (steps, 6))]


def wrapping(rng, steps, happens):
    angles = np.linspace(0, 9 if happens else 1, steps)[:, None] + rng.uniform(-2, 2) + [0, 1]
    return ((angles + np.pi) % (2 * np.pi) - np.pi) * [1, 180 / np.pi]


def changing_sign(rng, steps, happens):
    quaternion = reach(rng, steps, 4) + np.array([0, 0, 0, 2])
    quaternion[steps // 2 :] *= -1 if happens else 1
    return quaternion / np.linalg.norm(quaternion, axis=1, keepdims=True)


def turning_past_half(rng, steps, happens):
    """A rotation vector, which changes sign at an angle of pi."""
    angle = np.pi - 0.5 + np.linspace(0, 1 if happens else 0.4, steps)[:, None]
    axis = 0.2 * reach(rng, steps, 3) + [1, 1, 1]
    return (
        axis / np.linalg.norm(axis, axis=1, keepdims=True) * (angle - 2 * np.pi * (angle > np.pi))
    )


def darting(rng, steps, happens):
    share = np.interp(np.arange(steps) - steps // 2, range(4), [0, 0.21, 0.79, 1])
    return reach(rng, steps) + happens * share[:, None] * rng.uniform(1, 2, 6)


@pytest.mark.parametrize("steps", [50, pytest.param(2000, marks=pytest.mark.long)])
@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize(
    "motion",
    [switching_goal, bouncing, pressing, wrapping, changing_sign, turning_past_half, darting],
)
def test_sudden_but_sound_motion_is_no_jump(rng, motion, count, steps):
    found = seen([{"state": motion(rng, steps, number < count)} for number in range(8)])
    assert {kind for _, kind in found} <= {"outlier"}


CLOCKS = {
    "jittery seconds": lambda rng, ticks: 0.02 * (ticks + rng.uniform(-0.1, 0.1, len(ticks))),
    "float32 after two hours": lambda rng, ticks: np.float32(7000 + 0.005 * ticks),
    "Unix nanoseconds": lambda rng, ticks: 1_700_000_000_000_000_000 + 1_000_000 * ticks,
    "whole milliseconds": lambda rng, ticks: np.uint32(ticks * 1000 / 30),
}


@pytest.mark.parametrize("key", ["timestamp", "stamp_ms"])
@pytest.mark.parametrize("clock", CLOCKS)
def test_timestamps_that_skip_repeat_or_run_backwards_are_found(rng, clock, key):
    ticks = [np.arange(100) for _ in range(7)]
    ticks[1][60:] += 100
    ticks[2][30:] += 2
    ticks[3][50:] -= 20
    times = [CLOCKS[clock](rng, 20 + own) for own in ticks]
    times[4][70:90] = times[4][69]
    found = seen([arm(rng, 100) | {key: own} for own in times])
    assert found == {(n, "timestamp_gap"): step for n, step in ((1, 60), (2, 30), (3, 50), (4, 70))}


def test_one_dropped_step_is_a_gap_and_one_late_stamp_is_not(rng):
    dropped, late = np.delete(np.arange(101) / 50, 40), np.arange(100) / 50
    late[40] += 0.018
    assert seen([arm(rng, 100) | {"timestamp": own} for own in (dropped, late)]) == {
        (0, "timestamp_gap"): 40
    }


@pytest.mark.parametrize(
    "clock",
    [
        lambda rng, time: time + rng.uniform(0, 0.009, len(time)),
        lambda rng, time: time + rng.exponential(0.001, len(time)).clip(0, 0.0095),
        lambda rng, time: np.float32(1.7e9 + 60 + time),
        lambda rng, time: np.float64(np.float32(1e5 + time)),
        lambda rng, time: np.floor(time),
        lambda rng, time: np.where(time < 19.985, time, np.nan),
    ],
)
def test_jitter_and_rounding_of_timestamps_are_sound(rng, clock):
    times = [clock(rng, np.arange(2000) / 100) for _ in range(3)]
    found = seen([arm(rng, 2000, 1) | {"timestamp": own} for own in times])
    assert "timestamp_gap" not in {kind for _, kind in found}


@RATES
@NOISES
@pytest.mark.parametrize("columns", [slice(None), slice(2, 4)])
def test_an_action_that_equals_the_state_is_told_from_the_next_state(rng, steps, noise, columns):
    episodes = [arm(rng, steps, noise=noise) for _ in range(4)]
    for episode in episodes:
        episode |= {"a": reach(rng, steps, 3), "joints": episode["state"]}
        episode["state"] = reach(rng, steps, 2)
    copied = episodes[2]["joints"] + rng.normal(0, noise, (steps, 6))
    episodes[2]["action"][:, columns] = copied[:, columns]
    assert seen(episodes) == {(2, "action_equals_state"): None}


def test_a_state_that_holds_the_previous_action_is_no_copy(rng):
    actions = [rng.normal(size=(101, 3)) for _ in range(4)]
    assert seen([{"state": own[:-1], "action": own[1:]} for own in actions]) == {}


@RATES
@NOISES
@pytest.mark.parametrize("command", ["position", "rate"])
def test_a_stream_that_sticks_is_found_at_its_first_stale_step(rng, steps, noise, command):
    episodes = [with_gripper(rng, arm(rng, steps, noise=noise, command=command)) for _ in range(10)]
    start, stop = 2 * steps // 5, 3 * steps // 5
    for number, key, columns, end in (
        (0, "state", slice(None), stop),
        (1, "state", slice(1, 3), stop),
        (2, "state", slice(None), None),
        (3, "action", slice(None), stop),
        (4, "action", slice(None), None),
    ):
        episodes[number][key][start:end, columns] = episodes[number][key][start, columns]
    assert seen(episodes) == {(number, "stuck"): start for number in range(5)}


def test_a_stuck_sensor_is_found_in_a_lone_episode_and_in_a_wide_field(rng):
    episode = arm(rng) | {"scan": reach(rng, 200, 360)}
    episode["scan"][50:90], episode["state"][120:160] = episode["scan"][50], episode["state"][120]
    assert {(own.kind, own.field, own.step) for own in checked([episode])[1][0]} == {
        ("stuck", "observation/scan", 50),
        ("stuck", "observation/state", 120),
    }


def pausing(rng, happens, noise=0):
    """One of two arms stops dead, and goes on later."""
    left, right = arm(rng, 200, 3), arm(rng, 200, 3)
    rows = np.arange(200) - happens * (np.arange(200) - 80).clip(0, 50)
    path = left["state"][rows]
    return {
        "left": path[:-1] + rng.normal(0, noise, (199, 3)),
        "right": right["state"][:-1],
        "action": np.c_[path[1:], right["action"][:-1]],
    }


def pausing_noisily(rng, happens):
    return pausing(rng, happens, 1e-3)


def saturating(rng, happens):
    action = (reach(rng, 200, 2) * (3 if happens else 0.8)).clip(-1, 1)
    return {"state": 0.02 * (action.cumsum(axis=0) - action), "action": action}


def choosing(rng, happens):
    action = rng.integers(1, 6, 200)
    action[80 : 80 + 40 * happens] = 3
    return {"state": reach(rng, 200), "action": action}


def blocked(rng, happens):
    """A joint meets an obstacle, which is elsewhere each time, while its command goes on."""
    episode = arm(rng)
    obstacle = np.quantile(episode["state"][:, 0], 0.5 if happens else 0.75)
    episode["state"][:, 0] = episode["state"][:, 0].clip(max=obstacle)
    return episode


def pushing(rng, happens):
    """An object moves only while it is touched."""
    is_touched = (np.arange(200) // 40 % 2 == 1) * happens
    return arm(rng) | {
        "block": 1 + (np.gradient(reach(rng, 200, 2), axis=0) * is_touched[:, None]).cumsum(0)
    }


def sampled_slowly(rng, happens):
    return arm(rng) | {
        "slow": reach(rng, 200, 3)[np.arange(200) // 10 * 10],
        "goal": np.tile(rng.normal(size=2), (200, 1)),
    }


def counting_ticks(rng, happens):
    return {key: (40 * column).round() for key, column in arm(rng, 600).items()}


@pytest.mark.parametrize("count", [1, 10])
@pytest.mark.parametrize(
    "robot",
    [
        pausing,
        pausing_noisily,
        saturating,
        choosing,
        blocked,
        pushing,
        sampled_slowly,
        counting_ticks,
    ],
)
def test_what_holds_for_a_reason_is_not_stuck(rng, robot, count):
    assert seen([robot(rng, number < count) for number in range(10)]) == {}


@pytest.mark.parametrize("command", ["position", "rate"])
@pytest.mark.parametrize(
    ("fps", "usual", "odd", "noise"),
    [(5, 1, 3, 0), (50, 3, 8, 1e-3), pytest.param(1000, 40, 120, 1e-3, marks=pytest.mark.long)],
)
def test_the_usual_lag_is_measured_and_other_lags_are_found(rng, command, fps, usual, odd, noise):
    lags = [usual] * 6 + [odd, -odd]
    episodes = [with_gripper(rng, arm(rng, 8 * fps, 4, noise, lag, command)) for lag in lags]
    checks, sightings = checked(episodes, fps)
    assert checks.lag["steps"] == pytest.approx(usual, rel=0.05)
    assert checks.lag["seconds"] == pytest.approx(usual / fps, rel=0.05)
    pairs = {tuple(pair.values()) for pair in checks.lag["pairs"]}
    assert pairs and pairs <= {
        (f"action[{n}]", f"observation/state[{n}]", command) for n in range(4)
    }
    assert [[own.kind for own in some] for some in sightings] == [[]] * 6 + [["lag"]] * 2
    assert ["leads" in some[0].note for some in sightings[6:]] == [False, True]


@pytest.mark.parametrize(("command", "lag"), [("position", -1), ("position", -5), ("rate", 0)])
@pytest.mark.parametrize("count", [1, 6])
def test_a_state_that_always_leads_its_command_is_found(rng, command, lag, count):
    episodes = [arm(rng, lag=lag, command=command) for _ in range(count)]
    assert seen(episodes) == {(number, "lag"): None for number in range(count)}


@pytest.mark.parametrize("count", [2, 12])
def test_actions_that_the_state_does_not_follow_have_no_lag(rng, count):
    checks, sightings = checked(
        [{"state": reach(rng, 200), "action": reach(rng, 200)} for _ in range(count)]
    )
    assert checks.lag is None and not any(sightings)


def test_a_controller_that_reacts_to_the_state_does_not_lead(rng):
    def episode():
        state = rng.normal(size=3) * 0.97 ** np.arange(60)[:, None]
        return {"state": state, "action": -0.03 * state}

    assert seen([episode() for _ in range(6)]) == {}


@RATES
@NOISES
def test_idle_ends_are_found_at_their_first_idle_step(rng, steps, noise):
    episodes, wait = [arm(rng, steps) for _ in range(6)], 2 * steps // 5
    episodes[1], episodes[2] = waiting(episodes[1], after=wait), waiting(episodes[2], wait, wait)
    for episode in episodes:
        episode["state"] += rng.normal(0, noise, episode["state"].shape)
    last, slack = steps - 1, steps / 100 + 1
    assert seen(episodes) == {
        (1, "idle_end"): pytest.approx(last, abs=slack),
        (2, "idle_start"): pytest.approx(wait, abs=slack),
        (2, "idle_end"): pytest.approx(wait + last, abs=slack),
    }


@RATES
@NOISES
def test_a_gentle_start_and_stop_are_not_idle(rng, steps, noise):
    time = np.linspace(0, 1, steps)[:, None]
    share = 10 * time**3 - 15 * time**4 + 6 * time**5
    states = [share * rng.uniform(1, 2, 6) + rng.normal(0, noise, (steps, 6)) for _ in range(5)]
    assert seen([{"state": state} for state in states]) == {}


def test_a_state_that_stops_for_good_is_idle_while_only_noise_goes_on(rng):
    episodes = [
        {"state": reach(rng, 100, noise=0.05), "action": rng.normal(size=(100, 2))}
        for _ in range(6)
    ]
    episodes[0]["state"][70:] = episodes[0]["state"][70]
    assert seen(episodes) == {(0, "idle_end"): 70}


def test_an_unused_joint_that_settles_is_no_outlier(rng):
    episodes = [arm(rng, 400) for _ in range(5)]
    for episode in episodes:
        episode["state"][:, 0] = np.r_[0.003, 0, np.linspace(-0.003, -0.0029, 398)]
    episodes[3]["state"][200, 0] = 1
    assert seen(episodes) == {(3, "outlier"): 200}


def test_an_outlier_is_found_in_any_column_of_a_scan_and_a_far_wall_is_none(rng):
    episodes = [{"scan": 2 + reach(rng, 50, 360)} for _ in range(12)]
    for episode in episodes:
        episode["scan"][:, :20] = rng.normal(0.2, 1e-3, (50, 20))  # close to a wall
    episodes[0]["scan"][:, :20] = 6
    episodes[1]["scan"][30, 101], episodes[2]["scan"][7, 359] = 65535, -9999
    episodes[2]["scan"][3, 5] = np.inf
    episodes[3]["scan"] *= 1000
    episodes[4]["scan"][:] = np.nan
    found = {number: step for (number, kind), step in seen(episodes).items() if kind == "outlier"}
    assert found.keys() == {1, 2, 3} and (found[1], found[2]) == (30, 7)


def test_heavy_tailed_embeddings_and_a_seldom_touched_pad_have_no_outliers(rng):
    episodes = [
        {"embedding": rng.standard_t(5, (50, 512)), "pad": np.zeros((50, 400))} for _ in range(20)
    ]
    for episode in episodes:
        episode["embedding"][:, 77] *= 100
    episodes[0]["pad"][20:30, :9] = 255
    assert "outlier" not in {kind for _, kind in seen(episodes)}


def test_jerky_motion_is_not_idle_until_the_gripper_closes(rng):
    walks = [rng.normal(size=(60, 3)).cumsum(axis=0) for _ in range(10)]
    assert seen([with_gripper(rng, {"state": own[:-1], "action": own[1:]}) for own in walks]) == {}


def test_a_gripper_that_opens_at_rest_is_not_idle(rng):
    episodes = [waiting(arm(rng, 100), after=60) for _ in range(4)]
    for episode, opens in zip(episodes, (155, 155, 155, 120), strict=True):
        episode["action"] = np.c_[episode["action"], np.arange(160) >= opens]
    assert seen(episodes) == {(3, "idle_end"): 120}


def test_a_rewarded_hold_is_sound_where_it_is_the_task(rng):
    episodes = [waiting(arm(rng, 50), after=150) for _ in range(4)]
    for episode in episodes:
        episode["reward"] = -np.abs(episode["state"] - episode["state"][-1]).sum(axis=1)
    episodes[3]["reward"][40:] = -9  # It has come to rest in the wrong place.
    assert seen(episodes) == {(3, "idle_end"): 49}


def test_resets_in_half_of_the_episodes_do_not_move_the_usual_lag(rng):
    episodes = [joined(arm(rng, 100), arm(rng, 100)) if n < 6 else arm(rng, 100) for n in range(11)]
    assert seen(episodes) == {(number, "jump"): 100 for number in range(6)}


@pytest.mark.parametrize(("steps", "size"), [(1000, 0.05), (50, 0.3)])
def test_modest_resets_are_found_in_half_of_the_episodes(rng, steps, size):
    states = [reach(rng, steps) for _ in range(10)]
    for state in states[:5]:
        state[steps // 2 :] += size
    found = seen([{"state": state} for state in states])
    assert found == {(number, "jump"): steps // 2 for number in range(5)}


def test_frequent_gaps_are_not_taken_for_jitter(rng):
    ticks = np.arange(100)
    times = [(ticks + lost * (ticks // 5)) / 50 for lost in (3, 0)]
    assert seen([arm(rng, 100) | {"timestamp": own} for own in times]).keys() == {
        (0, "timestamp_gap")
    }


def test_a_clock_that_wanders_by_a_fifth_of_a_step_is_sound(rng):
    times = [rng.lognormal(0, 0.2, 300).cumsum() for _ in range(10)]
    assert seen([arm(rng, 300, 2) | {"timestamp": own} for own in times]) == {}


def test_a_seldom_used_gripper_with_units_of_its_own_is_no_outlier(rng):
    states = [np.c_[reach(rng, 100), rng.normal(255, 0.5, 100)] for _ in range(10)]
    states[0][30:60, 6] -= 230
    states[1][30, 6] = 9999
    assert seen([{"state": state} for state in states]) == {(1, "outlier"): 30}


@pytest.mark.parametrize("columns", [slice(None), slice(1)])
def test_a_sensor_that_drops_to_zero_is_stuck_and_no_reset(rng, columns):
    episodes = [arm(rng) for _ in range(6)]
    episodes[2]["state"] += 2
    episodes[2]["state"][80:120, columns] = 0
    assert seen(episodes) == {(2, "stuck"): 80}


def test_jittery_commands_that_stick_are_found_in_every_episode(rng):
    episodes = [{"state": reach(rng, 100), "action": rng.normal(size=(100, 3))} for _ in range(5)]
    for episode in episodes:
        episode["action"][40:70] = episode["action"][40]
    assert seen(episodes) == {(number, "stuck"): 40 for number in range(5)}


def test_a_goal_that_switches_in_quick_succession_is_not_stuck_afterwards(rng):
    goals = np.array([0.1, 0.2, 0.25, 0.9])
    switches = [(10, 20, 150), *[(80, 160, 180)] * 5]
    states = [np.c_[reach(rng, 200), goals[np.searchsorted(at, range(200))]] for at in switches]
    assert seen([{"state": state} for state in states]) == {}


def test_brief_idle_ends_are_found_through_much_noise(rng):
    states = [waiting({"state": reach(rng, 100)}, 20, 20)["state"] for _ in range(5)]
    found = seen([{"state": own + rng.normal(0, 0.01, own.shape)} for own in states])
    assert found.keys() == {(n, kind) for n in range(5) for kind in ("idle_start", "idle_end")}
