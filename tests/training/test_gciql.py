"""Goal-conditioned IQL."""

import jax
import numpy as np
import pytest
from scipy import stats

import trackway
from tests.support import demo, make_dataset
from tests.support.training import configure, metric
from trackway import TrackwayError
from trackway.config import parse
from trackway.policies.networks.gciql import GeluMLP
from train import gciql


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    """A point on a line that moves right far more often than left, whatever lies ahead."""

    def episode(seed):
        actions = np.random.default_rng(seed).choice([-1.0, 1.0], (40, 1), p=[0.3, 0.7])
        places = [seed % 6]
        for action in actions[:-1, 0]:
            places.append(np.clip(places[-1] + action, 0, 5))
        return {"obs": {"state": np.float32(places)[:, None]}, "actions": np.float32(actions)}

    return make_dataset(tmp_path_factory.mktemp("gciql") / "d", [episode(n) for n in range(60)])


def learn(folder, path, data=None, **settings):
    network = {"actor_dims": [32], "value_dims": [32, 32]}
    config = configure(gciql.GCIQLConfig, {"d": path}, data, network=network, **settings)
    return jax.device_get(gciql.train(config, folder))


@pytest.fixture(scope="module")
def linear(line):
    """V = s + g, and Q = V + a or 2 more. The targets are 1 lower. The actor's mean is V / 4."""
    settings = {"discount": 0.5, "alpha": 0.1, "network": {"actor_dims": [], "value_dims": []}}
    config = configure(gciql.GCIQLConfig, {"d": line}, **settings)

    def layer(inputs, weight=1.0, bias=0.0):
        return {"output": {"kernel": np.full((inputs, 1), weight), "bias": np.float32([bias])}}

    def critics(bias):
        return {f"q{n}": {"params": layer(3, bias=bias + 2 * n)} for n in (0, 1)}

    params = {
        "actor": {"mlp": layer(2, 0.25)},
        "value": {"params": layer(2)},
        "critics": critics(0),
    }
    rows = np.array([[1, 2, 3, 2, 0.5], [2, 1, 2, 6, 2], [9, 9, 9, 9, np.nan]])
    state, following, value_goal, goal, action = rows.T[:, :, None]
    batch = {
        "observation": {"state": state[:, None]},
        "next_observation": {"state": following[:, None]},
        "value_goal": {"state": value_goal, "reached": np.array([False, True, False])},
        "goal": {"state": goal},
        "action": action[:, None],
        "action_mask": np.isfinite(action[:, None]),
    }
    learner = gciql.GCIQL(config, trackway.load(config.data))
    return params, lambda params: learner.losses(params, critics(-1), batch)[0]


def test_the_three_losses_by_hand(linear):
    params, losses = linear
    # The least target is V + a - 1. The targets of Q are -1 + 5 / 2, and 0 at the goal.
    value = (0.1 * 0.5**2 + 0.9 * 1**2) / 2
    critic = (3**2 + 5**2 + 6**2 + 8**2) / 2
    # The means are 0.75 and 2, which Q sees clipped, and Q is positive: -q / |q| is -1.
    cloning = -(stats.norm(0.75).logpdf(0.5) + stats.norm(2).logpdf(2)) / 2
    expected = {"value_loss": value, "critic_loss": critic, "actor_loss": -1 + 0.1 * cloning}
    assert jax.tree.map(float, losses(params)) == pytest.approx(expected)


def test_each_loss_trains_its_own_network_alone(linear):
    params, losses = linear
    gradients = jax.jit(jax.jacrev(losses))(params)
    trained = {
        loss: [name for name, part in parts.items() if any(map(np.any, jax.tree.leaves(part)))]
        for loss, parts in gradients.items()
    }
    assert trained == {"value_loss": ["value"], "critic_loss": ["critics"], "actor_loss": ["actor"]}
    # Q's slope over its mean size in the row that is not clipped, and the pull of the recorded action.
    slope = -(1 / 2) / ((3.75 + 9) / 2) + 0.1 * 0.25 / 2
    assert gradients["actor_loss"]["actor"]["mlp"]["output"]["bias"] == pytest.approx([slope])


@pytest.mark.long
def test_gciql_learns_to_go_against_the_datas_drift_and_resumes_exactly(line, tmp_path):
    settings = {"log_freq": 500, "discount": 0.9, "tau": 0.05, "alpha": 0.003}
    settings |= {"optimizer": {"learning_rate": 3e-3, "warmup_steps": 0}}
    whole = learn(tmp_path / "whole", line, {"batch_size": 128}, steps=1500, **settings)
    policy = trackway.load_policy(tmp_path / "whole")
    for place, goal in ((4, 1), (5, 0), (2, 1), (1, 4), (3, 5)):
        assert policy.act([place], goal=[goal]) * np.sign(goal - place) > 0.5
    assert -10 < metric(tmp_path / "whole", "value")[-1][1] < -0.5
    for steps in (500, 1500):
        resumed = learn(tmp_path / "resumed", line, {"batch_size": 128}, steps=steps, **settings)
    jax.tree.map(np.testing.assert_array_equal, whole, resumed)


def test_value_goals_default_to_the_protocols_and_follow_the_discount():
    goal = parse(gciql.GCIQLConfig, {"discount": 0.9}).data.value_goal
    assert (goal.p_curgoal, goal.p_randomgoal, goal.discount) == (0.2, 0.3, 0.9)
    other = parse(gciql.GCIQLConfig, {"data": {"value_goal": {"source": "onward"}}})
    assert other.data.value_goal.source == "onward"
    with pytest.raises(TrackwayError, match="discount") as refusal:
        parse(gciql.GCIQLConfig, {"discount": 1.5})
    assert "value_goal" not in str(refusal.value)


def test_actions_beyond_the_actors_reach_are_refused(tmp_path):
    path = make_dataset(tmp_path / "d", [demo(9, scale=5)])
    with pytest.raises(TrackwayError, match=r"GCIQL's actor gives actions within ±1.*=bounds"):
        learn(tmp_path / "run", path, {"normalize": "none"})


def test_fourier_features_are_of_the_state_and_the_goal_but_not_the_action():
    state, goal, action = np.array([[[0.1]], [[0.2]], [[0.3]]])
    params = {"output": {"kernel": np.eye(7), "bias": np.zeros(7)}}
    features = GeluMLP((), 7, frequencies=[5]).apply({"params": params}, state, goal, action)
    expected = [0.1, 0.2, 0.3, np.sin(0.5), np.sin(1), np.cos(0.5), np.cos(1)]
    np.testing.assert_allclose(features[0], expected, 1e-6)
