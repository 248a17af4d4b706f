"""Skill rewards, the replay buffer and SAC's losses, against values worked out by hand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import trackway
from tests.support.corridor import COUNTER
from trackway.policies.networks.layers import Normal
from train import spirl, supe
from train.envs.config import EnvConfig
from train.online.execution import Windows, open_execution
from train.online.replay import Replay, Transitions
from train.online.sac import SAC, SACConfig

KEY = jax.random.key(0)


@pytest.fixture(params=[False, True])
def counters(pretrain, request):
    policy = trackway.load_policy(pretrain("opal"))
    with open_execution(EnvConfig(COUNTER), 5, request.param, policy) as envs:
        for process in getattr(envs._envs, "processes", ()):
            process.terminate()  # A scheduler's SIGTERM reaches the workers too.
        yield policy, envs


def test_skill_rewards_and_masks_at_termination_and_truncation(counters):
    """Skills have 4 steps and the time limit is 6. The episodes end at steps 2, 4, 5, 6 and never."""
    policy, envs = counters

    def run(seeds):
        windows, choice, _ = envs.run(lambda states: np.zeros((5, 2), np.float32), seeds)
        rows = windows.as_transitions(choice, discount=0.5, scale=2, shift=-1)
        places = (
            policy.codec.unnormalize_state(own)["state"].round().ravel()
            for own in (rows.state, rows.next_state)
        )
        return [
            np.asarray(column).tolist()
            for column in (windows.length, rows.reward, rows.mask, *places)
        ]

    whole = 1 + 3 / 2 + 5 / 4 + 7 / 8
    assert run([2, 4, 5, 6, 99]) == [
        [2, 4, 4, 4, 4],
        [1 + 3 / 2, whole, whole, whole, whole],
        [0, 0, 1, 1, 1],
        [0, 0, 0, 0, 0],
        [2, 4, 4, 4, 4],
    ]
    # The first two start again, and end at steps 1 and never. No reward is counted twice.
    assert run([1, 99, 0, 0, 0]) == [
        [1, 4, 1, 2, 2],
        [1, whole, 9, 9 + 11 / 2, 9 + 11 / 2],
        [0, 1, 0, 0, 1],
        [0, 0, 4, 4, 4],
        [1, 4, 5, 6, 6],
    ]
    assert envs.recent_results()["train/return"] == np.mean([3, 10, 1, 15, 21, 21])


def test_interpolated_windows_straddle_two_skills_and_stop_with_the_episode():
    def windows(first, length, terminated):
        steps = first + np.minimum(np.arange(5.0), length)[None]
        return Windows(
            steps[..., None],
            steps[:, :4, None],
            10 * steps[:, :4],
            np.array([length]),
            np.array([terminated]),
        )

    between, are_whole = supe.straddling(windows(0, 4, False), windows(4, 2, True))
    assert are_whole.tolist() == [[True, True, False]]
    assert between.states[:2, :, 0].tolist() == [[1, 2, 3, 4, 5], [2, 3, 4, 5, 6]]
    rows = between.as_transitions(None, 1.0, 1, 0)
    assert (rows.reward[:2].tolist(), rows.mask[:2].tolist()) == ([100, 140], [1, 0])


def numbered(*rewards):
    column = np.array(rewards, float)
    return Transitions(column[:, None], column[:, None], column, column, column[:, None])


def test_the_replay_buffer_skips_unwanted_rows_and_replaces_the_oldest():
    replay = Replay.empty(4, 1, 1).add(numbered(1, 2, 3), np.array([True, False, True]))
    assert set(replay.sample(KEY, (50,)).reward.tolist()) == {1, 3}
    replay = replay.add(numbered(4, 5, 6))
    assert set(replay.sample(KEY, (50,)).reward.tolist()) == {3, 4, 5, 6}


def linear_agent(**settings):
    """Critic i is (i + 1) (state + choice), and its target is 1 less. The temperature is 0.5."""
    sac = SAC(
        SACConfig(
            (), learning_rate=0.1, discount=0.9, tau=0.25, initial_temperature=0.5, **settings
        )
    )
    agent = sac.init(KEY, jnp.float32(3), numbered(0))
    slopes = jnp.ones((settings.get("critics", 2), 2, 1)).cumsum(0)

    def critics(bias):
        return {"params": {"output": {"kernel": slopes, "bias": jnp.full((len(slopes), 1), bias)}}}

    return sac, agent._replace(critic=sac.optimizer.init(critics(0.0)), target=critics(-1.0))


def constant(actor, state, key):
    """Always chooses the actor's one weight, 3, at a penalty of 4."""
    return jnp.full_like(state, actor), jnp.full(len(state), actor + 1), {}


# From state 1 by choice 1 to state 2, for a reward of 1. The second row terminates.
BATCH = Transitions(
    np.ones((2, 1)), np.ones((2, 1)), np.ones(2), np.array([1.0, 0]), np.full((2, 1), 2.0)
)


@pytest.mark.parametrize(
    ("settings", "target", "scale"),
    [
        ({"backup_entropy": False}, 1 + 0.9 * 4, 1),
        ({"critic_loss_scale": 0.5}, 1 + 0.9 * (4 - 0.5 * 4), 0.5),
    ],
)
def test_the_critic_loss_and_the_target_update_by_hand(settings, target, scale):
    sac, agent = linear_agent(**settings)
    updated, metrics = sac.update_critic(agent, BATCH, constant, KEY)
    errors = [2 - target, 4 - target, 2 - 1, 4 - 1]
    assert metrics["critic_loss"] == pytest.approx(scale * np.square(errors).mean())
    bias = updated.critic.params["params"]["output"]["bias"]
    np.testing.assert_allclose(
        updated.target["params"]["output"]["bias"], -0.75 + 0.25 * bias, 1e-6
    )


def test_a_target_is_the_least_of_a_random_subset_of_the_critics():
    sac, agent = linear_agent(critics=3, target_critics=2, backup_entropy=False)
    update = jax.vmap(
        lambda key: sac.update_critic(agent, BATCH.take(np.arange(1)), constant, key)[1]
    )
    losses = np.unique(update(jax.random.split(KEY, 30))["critic_loss"])
    # Any two of 4, 9 and 14 have 4 or 9 as their least.
    assert losses == pytest.approx(
        [np.square(np.array([2, 4, 6]) - 1 - 0.9 * q).mean() for q in (4, 9)]
    )


@pytest.mark.parametrize(
    ("combine", "value", "target", "turn"), [("mean", 6, 1, 1), ("min", 4, 5, -1)]
)
def test_the_actor_and_temperature_updates_by_hand(combine, value, target, turn):
    sac, agent = linear_agent(actor_value=combine)
    updated, metrics = sac.update_actor(agent, BATCH.state, constant, KEY, target)
    assert metrics["actor_loss"] == pytest.approx(0.5 * 4 - value)
    assert metrics["actor_gradient_norm"] == pytest.approx(value / 4 - 0.5)
    assert metrics["temperature_loss"] == pytest.approx(0.5 * (target - 4))
    # Adam's first step is the learning rate. The temperature rises if the penalty is too high.
    assert updated.log_temperature.params == pytest.approx(math.log(0.5) + 0.1 * turn, 1e-5)
    assert updated.actor.params == pytest.approx(3.1, 1e-5)


def test_the_squashed_density_is_the_slope_of_its_distribution_function():
    def below(choice):
        return stats.norm(0.3, 2).cdf(np.arctanh(choice))

    density = np.exp(supe.squashed_log_density(np.arctanh([0.8]), 0.3, np.log(2)))
    assert density == pytest.approx((below(0.8001) - below(0.7999)) / 0.0002, 1e-4)
    assert np.isfinite(supe.squashed_log_density(np.array([-200.0]), 0.0, 0.0))


def test_the_divergence_from_the_prior_its_clipping_and_its_schedule():
    policy, prior = Normal(np.ones((5000, 2)), np.zeros((5000, 2))), Normal(0.0, np.log(2))
    exact = 2 * (math.log(2) + 2 / 8 - 0.5)
    assert spirl.divergence(policy, prior, None)[0] == pytest.approx(exact)
    estimates = spirl.divergence(policy, prior, KEY)
    assert estimates.mean() == pytest.approx(exact, abs=0.01) and estimates.std() > 0.1
    assert spirl.divergence(policy, Normal(50.0, 0.0), None)[0] == 100
    config = spirl.SPiRLConfig(env=EnvConfig("x"), target_divergence=5, final_target_divergence=1)
    assert [config.target_at(step) for step in (0, 25_000, 10**6)] == [5, 4, 1]
