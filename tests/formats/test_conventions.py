"""Loggers that put an action beside the wrong observation, or hide where an episode ends."""

import numpy as np
import pytest

from tests.support import write_hdf5
from tests.support.arrays import read_source
from tests.support.samples import ROWS, flags
from trackway import TrackwayError


@pytest.fixture
def saved(tmp_path):
    def save(arrays, options=None, **settings):
        np.savez(tmp_path / "a.npz", **arrays)
        return read_source(tmp_path / "a.npz", options=options or {}, **settings)

    return save


def dreamer(**more):
    actions = np.float32([0, 1, 2, 3])[:, None]
    arrays = {"position": actions.cumsum(axis=0), "action": actions, "reward": [0.0, 5, 6, 7]}
    return arrays | more


DREAMER_FLAGS = {"is_first": flags(0, size=4), "is_last": flags(3, size=4)}
DREAMER_FLAGS["is_terminal"] = flags(3, size=4)


@pytest.mark.parametrize("more", [DREAMER_FLAGS, {"discount": [1.0, 1, 1, 0]}], ids=["v2", "drq"])
def test_dreamer_actions_and_rewards_move_to_the_observation_before(saved, more):
    read = saved(dreamer(**more))
    assert read.column("observation/position") == [[0, 1, 3, 6]]
    assert (read.column("action"), read.column("reward")) == ([[1, 2, 3, 0]], [[5, 6, 7, 0]])
    assert read.column("discount") == [[1, 1, 0, 0]] and read.terminated == [True]
    assert read.first.has_filler and "observation/discount" not in read.first.columns
    assert saved(dreamer(**more), {"observed_after_action": False}).column("action") == [
        [0, 1, 2, 3]
    ]


def test_every_chosen_part_of_a_late_action_is_moved(saved):
    read = saved(dreamer(**DREAMER_FLAGS, grip=[0.0, 10, 20, 30]), action=["action", "grip"])
    assert read.column("action") == [[1, 10, 2, 20, 3, 30, 0, 0]]
    assert "observation/grip" not in read.first.columns


def test_a_cut_is_not_taken_for_a_reset(saved):
    options = {"autoreset": "next_step", "max_episode_steps": 3}
    with pytest.raises(TrackwayError, match="Drop one of the two"):
        saved({"obs": ROWS, "actions": ROWS, "dones": flags(8)}, options)


def test_dreamer_v3_has_only_its_rewards_late(saved):
    read = saved(dreamer(**DREAMER_FLAGS, action=np.float32([1, 2, 3, 0]), stepid=np.ones((4, 20))))
    assert (read.column("action"), read.column("reward")) == ([[1, 2, 3, 0]], [[5, 6, 7, 0]])
    assert read.first.has_filler and read.first.unused == ["stepid"]


def test_rlds_rows_end_on_a_filler(saved):
    read = saved(dreamer(**DREAMER_FLAGS, action=np.float32([1, 2, 3, 0]), reward=[5.0, 6, 7, 0]))
    assert read.column("reward") == [[5, 6, 7, 0]] and read.first.has_filler


def test_zero_first_actions_warn_unless_the_operator_is_only_slow(saved):
    arrays = {"obs": ROWS, "actions": ROWS % 3, "dones": flags(2, 5, 8)}
    read = saved(arrays)
    assert "observed_after_action" in read.warnings and read.column("action") == [[0, 1, 2]] * 3
    read = saved(arrays, {"observed_after_action": True})
    assert not read.warnings and read.column("action") == [[1, 2, 0]] * 3
    assert not saved(arrays | {"actions": np.float32(ROWS % 3 == 2)}).warnings


def vector_log(mode, pays=1.0):
    """Four episodes that walk from 10 n to 10 n + 3, as a vector environment gives them."""
    rows = []
    for start in (0, 10, 20, 30):
        for at in range(start, start + 3):
            is_end = at == start + 2
            following = start + 10 if is_end and mode == "same_step" else at + 1
            rows.append((at, at + 0.5, pays, following, is_end))
        if mode == "next_step":
            rows.append((start + 3, -1, 0, start + 10, False))
    names = "obs", "actions", "rewards", "next_obs", "terminations"
    return dict(zip(names, np.float32(rows).T, strict=True))


WALKS = [list(range(start, start + 4)) for start in (0, 10, 20, 30)]


def test_reset_rows_are_left_out(saved):
    read = saved(vector_log("next_step"))
    assert read.column("observation/state") == WALKS and "only resets" in read.warnings
    assert read.column("reward") == [[1, 1, 1, 0]] * 4 and all(read.terminated)
    assert len(saved(vector_log("next_step"), {"autoreset": "disabled"}).episodes) == 5


@pytest.mark.parametrize(("pays", "dropped"), [(1, "next_obs"), (0, "next_obs"), (0, "")])
def test_likely_reset_rows_warn_and_the_option_settles_them(saved, pays, dropped):
    arrays = {k: v for k, v in vector_log("next_step", pays).items() if k != dropped}
    assert "options.autoreset=next_step" in saved(arrays).warnings
    read = saved(arrays, {"autoreset": "next_step"})
    assert read.column("observation/state") == WALKS and "autoreset" not in read.warnings


def test_final_observations_from_after_the_reset_warn(saved):
    assert "options.autoreset=same_step" in saved(vector_log("same_step")).warnings
    read = saved(vector_log("same_step"), {"autoreset": "same_step"})
    assert read.column("observation/state") == [walk[:3] for walk in WALKS]


@pytest.mark.parametrize("pays", [0, 1])
def test_sound_logs_and_one_continuous_trajectory_give_no_warning(saved, pays):
    arrays = vector_log("disabled", pays)
    assert not saved(arrays).warnings
    assert not saved({k: v for k, v in arrays.items() if k != "next_obs"}).warnings
    read = saved(arrays | {"obs": np.arange(12.0), "next_obs": np.arange(12.0) + 1})
    assert not read.warnings and [episode.length for episode in read.episodes] == [4] * 4


def test_next_observations_end_an_episode_where_they_jump(tmp_path):
    states = np.float32([*range(700), *range(1000, 1003), *range(2000, 2002)])
    arrays = {"observations": states, "next_observations": states + 1, "actions": states + 0.5}
    raw = write_hdf5(tmp_path / "a.h5", arrays | {"terminals": flags(704, size=705)})
    read = read_source(raw)
    expected = [list(range(701)), [1000, 1001, 1002, 1003], [2000, 2001, 2002]]
    assert read.column("observation/state") == expected and read.terminated == [False, False, True]
    assert read.entries == ["0", "0.700", "0.703"] and "next_observations" in read.warnings
    assert read_source(raw, options={"split_at_jumps": False}).entries == ["0"]


def test_next_observations_may_be_rounded_otherwise(saved):
    states = np.linspace(0, 1, 10)
    assert not saved({"obs": np.float32(states[:-1]), "next_obs": states[1:], "act": ROWS}).warnings


def test_shuffled_transitions_warn_and_can_be_kept_apart(saved):
    arrays = {"obs": 5 * ROWS, "next_obs": 5 * ROWS + 1, "actions": ROWS}
    assert "split_at_jumps=true" in saved(arrays).warnings
    read = saved(arrays, {"split_at_jumps": True})
    assert read.column("observation/state") == [[5 * n, 5 * n + 1] for n in range(9)]


def test_next_fields_of_a_clip_are_not_observed(saved):
    read = saved({"qpos": ROWS[:3], "next_qpos": ROWS[1:4], "actions": ROWS[1:4]})
    assert read.column("observation/qpos") == [[0, 1, 2, 3]]
    assert "observation/next_qpos" not in read.first.columns


@pytest.mark.parametrize(
    "options",
    [{"split_at_jumps": True}, {"autoreset": "same_step"}, {"observed_after_action": True}],
)
def test_options_that_cannot_apply_are_refused(saved, options):
    with pytest.raises(TrackwayError, match=f"options.{next(iter(options))}"):
        saved({"obs": ROWS, "actions": ROWS[:8]}, options)


def test_final_rows_are_observed_under_any_name(saved):
    arrays = {"qpos": ROWS, "actions": ROWS[:7] + 1, "dones": flags(2, 6, size=7)}
    read = saved(arrays)
    assert read.column("observation/qpos") == [[0, 1, 2, 3], [4, 5, 6, 7, 8]]
    read = saved(arrays | {"force": ROWS[:7]})
    assert read.column("observation/qpos") == [[0, 1, 2], [4, 5, 6, 7]]
    assert read.column("observation/force") == [[0, 1, 2], [3, 4, 5, 6]]
    read = saved(arrays | {"obs": -ROWS}, observation="qpos")
    assert read.column("observation/qpos") == [[0, 1, 2, 3], [4, 5, 6, 7, 8]]
    with pytest.raises(TrackwayError, match="qpos has 8"):
        saved(arrays | {"qpos": ROWS[:8]})


@pytest.mark.parametrize(
    "boundaries",
    [{"episode_lengths": [4, 5]}, {"traj_id": [3] * 4 + [1] * 5}, {"episode_ends": flags(3, 8)}],
    ids=lambda boundaries: next(iter(boundaries)),
)
def test_boundaries_in_other_spellings(saved, boundaries):
    read = saved({"obs": ROWS, "actions": ROWS, **boundaries})
    assert read.column("action") == [[0, 1, 2, 3], [4, 5, 6, 7, 8]]


def test_environments_that_take_turns_are_refused(saved):
    with pytest.raises(TrackwayError, match="take turns"):
        saved({"obs": ROWS, "actions": ROWS, "episode_id": np.arange(9) % 2})


def test_a_group_of_actions_is_joined(saved):
    read = saved({"qpos": ROWS[:3], "actions/arm": ROWS[1:3], "actions/hand": -ROWS[1:3]})
    assert read.column("action") == [[1, -1, 2, -2, 0, 0]]


def test_a_batch_of_one_environment_is_read_as_steps(saved):
    read = saved({"obs": ROWS[:, None], "actions": ROWS[:, None], "dones": flags(3, 8)[:, None]})
    assert read.column("action") == [[0, 1, 2, 3], [4, 5, 6, 7, 8]]
