"""OGBench's goals: the sample's own state, a later one, or any; and a second goal for values."""

import jax
import numpy as np
import pytest
from scipy import stats

import trackway
from tests.support import assert_same, demo, make_dataset
from trackway import TrackwayError
from train.common.device_feed import DeviceFeed

LAST = 19
VALUE_GOAL = {"source": "mixed", "p_curgoal": 0.2, "p_randomgoal": 0.3, "discount": 0.8}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Step t of episode e has the state 100 e + t."""
    episodes = [
        demo(LAST + 1) | {"obs": {"state": np.float32(100 * number + np.arange(LAST + 1))}}
        for number in range(5)
    ]
    return make_dataset(tmp_path_factory.mktemp("goals") / "d", episodes, fps=10)


def load(path, goal="mixed", **settings):
    config = {"datasets": {"d": {"path": path}}, "normalize": "none", "batch_size": 20_000}
    return trackway.load(config | {"goal": goal} | settings)


def states(batch, part):
    return np.asarray(batch[part]["state"]).reshape(-1).astype(int)


def later_chances(step, discount):
    """Of each step of the episode."""
    ahead = np.arange(LAST + 1) - step
    if discount is None:
        return (ahead > 0) / (LAST - step)
    chances = stats.geom(1 - discount).pmf(ahead)
    return np.append(chances[:-1], 1 - chances[:-1].sum())


@pytest.mark.parametrize("goal", [VALUE_GOAL, {"source": "mixed", "p_randomgoal": 0.5}])
def test_goals_have_the_protocols_distribution(path, goal):
    data = load(path, goal, value_goal=goal, batch_size=100_000)
    batch, current, anywhere = data.batch(0), goal.get("p_curgoal", 0), goal["p_randomgoal"]
    expected = np.full((5, LAST + 1), anywhere / 100)
    expected[2] += (1 - current - anywhere) * later_chances(6, goal.get("discount"))
    expected[2, 6] += current
    for part in ("goal", "value_goal"):
        episodes, steps = np.divmod(states(batch, part)[states(batch, "observation") == 206], 100)
        counts = np.bincount(episodes * (LAST + 1) + steps, minlength=100)
        assert stats.chisquare(counts, expected.ravel() * counts.sum()).pvalue > 0.01


@pytest.mark.parametrize("feed", ["indexed", "stream"])
def test_a_value_goal_is_drawn_apart_from_the_goal(path, feed):
    goal = {"source": "mixed", "p_curgoal": 0.5, "discount": 0.5}
    batch = next(load(path, goal, value_goal=goal, feed=feed, batch_size=4000).batches())
    early = batch["step_id"] < 10
    first, second = (
        (batch[p]["step_id"] - batch["step_id"])[early] for p in ("goal", "value_goal")
    )
    assert [first.mean(), second.mean()] == pytest.approx([1, 1], abs=0.1)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06


def test_a_value_goal_is_reached_only_at_the_samples_own_step_of_its_own_episode(path):
    batch = load(path, value_goal=VALUE_GOAL, transitions=True).batch(0)
    goal, own = states(batch, "value_goal"), states(batch, "observation")
    assert ((goal % 100 == own % 100) & (goal != own)).any()
    np.testing.assert_array_equal(batch["value_goal"]["reached"], goal == own)
    assert batch["action_mask"].all()


def test_the_device_feed_draws_the_same_goals(path):
    data = load(
        path, {"source": "mixed", "p_randomgoal": 0.5}, value_goal=VALUE_GOAL, batch_size=64
    )
    assert_same(jax.device_get(DeviceFeed(data).batch(3)), data.batch(3))


def test_geometric_goals_count_the_models_steps_and_keep_to_the_horizon(path):
    batch = load(path, {"source": "mixed", "discount": 0.9, "horizon": 3}, fps=5).batch(0)
    ahead = (batch["goal"]["step_id"] - batch["step_id"])[batch["step_id"] < 10]
    assert np.bincount(ahead) / len(ahead) == pytest.approx([0, 0, 0.1, 0, 0.09, 0, 0.81], abs=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"goal": VALUE_GOAL | {"p_curgoal": 0.8}}, "add up to 1.1"),
        ({"goal": None, "value_goal": VALUE_GOAL}, "second relabelled goal"),
        ({"value_goal": VALUE_GOAL, "layout": "octo"}, "no place for what `value_goal`"),
    ],
)
def test_goals_that_make_no_sense_are_refused(path, settings, message):
    with pytest.raises(TrackwayError, match=message):
        load(path, **settings)
