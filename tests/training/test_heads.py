"""Each head's loss against hand-worked values, and what it learns of a known target."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

from tests.support import assert_same, demo, make_dataset
from tests.support.training import train
from trackway import TrackwayError
from trackway.config import parse
from trackway.policies.networks.cloning import CloningNetwork, NetworkConfig
from trackway.policies.networks.heads import HEADS, HeadConfig, bin_edges, cosine_betas

MLP = {"width": 32, "blocks": 2, "expansion": 2}
UNET = {"kind": "unet", "channels": [16, 16]}
KINDS = {
    "l1": {"kind": "l1"},
    "l2": {"kind": "l2"},
    "discrete": {"kind": "discrete", "bins": 20},
    "ddpm": {"kind": "ddpm", "steps": 20, "denoiser": MLP},
    "ddpm unet": {"kind": "ddpm", "steps": 20, "variance": "fixed_large", "denoiser": UNET},
    "flow": {"kind": "flow", "denoiser": MLP},
}
KEYS = np.arange(600, dtype=np.uint32)


def network(kind, shape):
    config = parse(NetworkConfig, {"hidden_dims": [16], "head": KINDS[kind]})
    built = CloningNetwork(config, shape)
    return built, jax.jit(built.init)(jax.random.key(0), observed(np.zeros(1)), KEYS[:1])


def observed(values):
    return {"observation": {"state": values.reshape(-1, 1, 1)}}


def with_bias(kind, shape, bias, **settings):
    """A head whose output layer gives `bias`, whatever the features."""
    head = HEADS[kind](HeadConfig(kind, **settings), shape)
    params = {"output": {"kernel": np.zeros((1, len(bias))), "bias": np.array(bias, float)}}
    return head.bind({"params": params})


@pytest.mark.parametrize(("kind", "expected"), [("l2", [1, 4, 4, 0]), ("l1", [1, 2, 2, 0])])
def test_regression_losses_by_hand(kind, expected):
    mask = np.array([[[True, True], [True, False]]])
    head = with_bias(kind, (2, 2), [1, 2, 3, 4])
    losses = head.losses(np.zeros((1, 1)), np.array([[[0.0, 0], [1, 9]]]), mask, None)
    assert losses.ravel().tolist() == expected


def test_both_ends_of_the_range_fall_in_a_bin_and_bins_decode_to_their_centres():
    probs = np.array([0.1, 0.2, 0.3, 0.4])
    actions = np.array([-1, -0.4, 0.2, 1.0]).reshape(4, 1, 1)
    head = with_bias("discrete", (1, 1), np.log(probs), bins=4, temperature=0)
    losses = head.losses(np.zeros((4, 1)), actions, True, None)
    np.testing.assert_allclose(losses.ravel(), -np.log(probs), 1e-6)
    assert head(np.zeros((1, 1)), KEYS[:1]).item() == 0.75
    cool = with_bias("discrete", (1, 1), np.log(probs), bins=4, temperature=0.5)
    values, counts = np.unique(cool(np.zeros((600, 1)), KEYS), return_counts=True)
    assert values.tolist() == [-0.75, -0.25, 0.25, 0.75]
    assert stats.chisquare(counts, 600 * probs**2 / (probs**2).sum()).pvalue > 0.01


def test_gaussian_bins_and_the_cosine_schedule():
    edges = bin_edges(HeadConfig(bins=9, binning="gaussian"))
    np.testing.assert_allclose(stats.norm(0, 2).cdf(edges), np.arange(10) * 0.11 + 0.005, 1e-5)
    # cos²(0.508 / 1.008 · π/2) / cos²(0.008 / 1.008 · π/2) of the signal is left half way.
    betas = cosine_betas(100)
    assert (np.prod(1 - betas[:50]), betas[-1]) == pytest.approx((0.493844, 0.999), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
def test_each_head_learns_a_known_target_and_generative_ones_keep_both_modes(kind):
    """At input -1 the action is 0.25. At +1 it is -0.65 or 0.65, unless the head regresses."""
    model, variables = network(kind, (3, 1))
    has_modes, steps = kind not in ("l1", "l2"), 800
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    def update(variables, state, key):
        inputs, sides = jax.random.rademacher(key, (2, 64), float)
        actions = jnp.where(inputs < 0, 0.25, 0.65 * (sides if has_modes else 1))
        actions = jnp.broadcast_to(actions[:, None, None], (64, 3, 1))
        batch = observed(inputs) | {"action": actions, "action_mask": actions < 1}
        gradient = jax.grad(lambda v: model.apply(v, batch, key, method="loss")[0])(variables)
        changes, state = optimizer.update(gradient, state)
        return optax.apply_updates(variables, changes), state

    # The U-Net's gradients are slow in a compiled loop, and in the tests' unoptimised code.
    update = jax.jit(update, compiler_options={"xla_backend_optimization_level": 2})
    state = optimizer.init(variables)
    for key in np.asarray(jax.random.split(jax.random.PRNGKey(1), steps)):
        variables, state = update(variables, state, key)
    sampled = jax.jit(model.apply)(variables, observed(np.repeat([-1.0, 1], 300)), KEYS)["action"]
    single, double = np.split(np.asarray(sampled), 2)
    assert (np.abs(single - 0.25) < 0.1).mean() > 0.9
    shares = [(np.abs(double - mode) < 0.15).mean() for mode in (-0.65, 0.65)]
    assert sum(shares) > 0.9 and (min(shares) > 0.35 if has_modes else shares[0] == 0)


@pytest.mark.parametrize("kind", ["l2", "discrete", "ddpm", "flow"])
def test_padding_changes_no_loss_or_gradient(kind):
    model, variables = network(kind, (4, 2))
    rng = np.random.default_rng(0)
    mask = (np.arange(4) < np.array([[1], [3], [4]]))[..., None] & [
        [[True, True]],
        [[True, False]],
        [[True, True]],
    ]
    actions = rng.uniform(-1, 1, mask.shape)

    @jax.jit
    def loss_and_gradient(padding):
        batch = observed(np.arange(3.0)) | {"action_mask": mask}
        batch["action"] = jnp.where(mask, actions, padding)
        (total, count), gradient = jax.value_and_grad(model.apply, has_aux=True)(
            variables, batch, jax.random.key(0), method="loss"
        )
        return {"total": total, "count": count, "gradient": gradient}

    expected = loss_and_gradient(0.0)
    assert expected["count"] == 8 and expected["total"] > 0
    for padding in (1e9, np.nan):
        assert_same(loss_and_gradient(padding), expected)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["ddpm", "flow"])
def test_more_draws_give_each_row_the_same_loss_with_less_noise(kind):
    actions = np.repeat([0.0, 0.9], 2000).reshape(-1, 1, 1)
    mask = np.ones_like(actions, bool)

    def losses(draws):
        head = HEADS[kind](parse(HeadConfig, KINDS[kind] | {"draws": draws}), (1, 1))
        key, arguments = jax.random.key(0), (actions[:, 0], actions, mask)
        run = jax.jit(lambda: head.init_with_output(key, *arguments, key, method="losses")[0])
        return run().reshape(2, -1)

    once, often = losses(1), losses(16)
    np.testing.assert_allclose(often.mean(axis=1), once.mean(axis=1), rtol=0.12)
    np.testing.assert_allclose(often.std(axis=1), once.std(axis=1) / 4, rtol=0.2)


@pytest.mark.parametrize("kind", ["ddpm", "flow"])
def test_sampling_does_not_read_the_columns_that_a_robot_lacks(kind):
    model, variables = network(kind, (2, 2))
    inputs = observed(np.zeros(1)) | {"action_mask": np.array([[[True, False]]])}
    act = jax.jit(lambda variables: model.apply(variables, inputs, KEYS[:1])["action"])
    before, output = act(variables), variables["params"]["head"]["denoiser"]["output"]
    output["bias"] += np.array([0, 5, 0, 5], np.float32)
    assert (act(variables) == before).all(axis=1).tolist() == [[True, False]]


def test_heads_that_stop_at_one_default_to_bounds_and_refuse_wider_actions(tmp_path):
    datasets = {"d": make_dataset(tmp_path / "d", [demo(20, scale=5)])}
    for mode in ("gaussian", "none"):
        with pytest.raises(TrackwayError, match=rf"ddpm head.*'{mode}'.*normalize.action=bounds"):
            train(tmp_path / "run", datasets, {"normalize": mode}, network={"head": "ddpm"})
    train(tmp_path / "run", datasets, steps=1, network={"head": "discrete"})
    assert '"mode": "bounds"' in (tmp_path / "run/checkpoints/1/policy.json").read_text()
