"""The skill VAE."""

import math

import jax
import numpy as np
import pytest

import trackway
from tests.support.training import metric
from trackway.policies.networks.layers import Normal
from train.skills import loss_terms

HALF_LOG_TAU = 0.5 * math.log(math.tau)
ACTIONS = np.array([[[1.0, 0], [0, 3]]])  # two steps of two dimensions


def normal(mean, std):
    return Normal(np.array([mean], float), np.log([std]))


def test_opals_loss_by_hand():
    outputs = (
        normal([1, 0], [1, 2]),
        normal([0, 0], [2, 2]),
        None,
        normal([[0, 0], [0, 1]], [[1, 1], [1, 2]]),
    )
    terms = loss_terms("opal", ACTIONS, np.ones((1, 2, 2), bool), outputs)
    assert terms["reconstruction"] == pytest.approx(
        (0.5 + 0.5 + math.log(2)) / 2 + 2 * HALF_LOG_TAU
    )
    assert terms["kl"] == pytest.approx(math.log(2) + (1 + 1) / 8 - 0.5)


def test_spirls_loss_by_hand_and_its_prior_does_not_pull_on_the_skill():
    def terms(skill):
        outputs = (
            normal([1, 0], [1, 2]),
            normal([0, 0], [2, 1]),
            skill,
            normal([[0, 0], [0, 1]], np.ones((2, 2))),
        )
        return loss_terms("spirl_open", ACTIONS, np.ones((1, 2, 2), bool), outputs)

    skill = np.array([[2.0, 1]])
    assert terms(skill)["reconstruction"] == pytest.approx((0.5 + 2) / 4)
    assert terms(skill)["kl"] == pytest.approx((0.5 + 1.5 - math.log(2)) / 2)
    assert terms(skill)["prior"] == pytest.approx(0.5 + math.log(2) + 0.5 + 2 * HALF_LOG_TAU)
    assert not jax.grad(lambda skill: terms(skill)["prior"].sum())(skill).any()


@pytest.mark.parametrize("form", ["opal", "spirl_open", "spirl_closed"])
@pytest.mark.long
def test_each_form_reconstructs_and_its_policy_holds_a_skill_for_four_steps(pretrain, form):
    # Guessing the mean would miss by 0.73.
    assert metric(pretrain(form), "val/d/action_rmse")[-1][1] < 0.25
    policy = trackway.load_policy(pretrain(form))
    policy.reset_batch(range(200))
    actions = np.hstack([policy.act_batch(np.full((200, 1), 5.0)) for _ in range(8)])
    likeness = np.corrcoef(actions.T)
    assert likeness[1, 3] > 0.8 and likeness[5, 7] > 0.8 and abs(likeness[3, 5]) < 0.25
    assert 0.3 < (actions > 0).mean() < 0.7 and np.abs(actions).max() <= 1


@pytest.mark.long
def test_beta_rises_while_the_kl_is_above_its_target_and_batch_norm_keeps_moments(
    pretrain, wandering
):
    betas = [beta for _, beta in metric(pretrain("spirl_open"), "beta")]
    assert (
        0.01 < betas[0] < betas[-1]
        and min(kl for _, kl in metric(pretrain("spirl_open"), "kl")) > 0.01
    )
    assert [beta for _, beta in metric(pretrain("spirl_closed"), "beta")] == pytest.approx(
        [0.01] * 4
    )
    prior = trackway.load_policy(pretrain("spirl_closed")).params["vae"]["prior"]
    starts = trackway.load(
        {"datasets": {"d": {"path": wandering}}, "n_action": 4, "sequences": True}
    )
    features = starts.batch(0)["observation"]["state"][:, 0] @ prior["layer_0"]["kernel"]
    np.testing.assert_allclose(prior["norm_0"]["variance"], features.var(axis=0), 0.25)
