"""DDIM and real-time chunking, against worked values."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trackway
from tests.support import demo, make_dataset
from tests.support.training import train
from trackway import TrackwayError
from trackway.policies.execution import overlap_weights
from trackway.policies.networks.denoisers import ResidualMLP
from trackway.policies.networks.heads import HEADS, HeadConfig, cosine_betas, guided_velocity
from trackway.policies.networks.layers import normal_by_row

KEYS = np.arange(2000, dtype=np.uint32)
SMALL = {"width": 16, "blocks": 1, "expansion": 1}


def sampled(kind, denoise, **options):
    """One-step chunks from a head whose denoiser is `denoise(noisy, time)`."""

    def replaced(call, args, kwargs, context):
        is_denoiser = isinstance(context.module, ResidualMLP) and context.method_name == "__call__"
        return denoise(args[1], args[2][:, None, None]) if is_denoiser else call(*args, **kwargs)

    with nn.intercept_methods(replaced):
        head = HEADS[kind](HeadConfig(kind), (1, 1))
        return np.ravel(head.apply({"params": {}}, np.zeros((len(KEYS), 1)), KEYS, **options))


@pytest.mark.parametrize(("steps", "tolerance"), [(100, 0.02), (25, 0.08)])
def test_ddim_carries_noise_to_a_gaussian_along_its_probability_flow(steps, tolerance):
    mean, deviation, levels = 0.2, 0.2, jnp.array(np.cumprod(1 - cosine_betas(100)))

    def best_guess_of_noise(noisy, time):
        kept = levels[jnp.rint(100 * time).astype(int)]
        return (1 - kept) ** 0.5 * (noisy - kept**0.5 * mean) / (kept * deviation**2 + 1 - kept)

    noise, actions = (
        np.ravel(normal_by_row(KEYS, (1, 1))),
        sampled("ddpm", best_guess_of_noise, steps=steps),
    )
    is_usual = abs(noise) < 2
    np.testing.assert_allclose(
        actions[is_usual], mean + deviation * noise[is_usual], atol=tolerance
    )


def test_ddim_visits_evenly_spaced_levels_from_the_noisiest_and_stays_in_bounds():
    times = []

    def denoise(noisy, time):
        jax.debug.callback(lambda time: times.append(round(100 * float(time))), time.ravel()[0])
        return -noisy

    assert abs(sampled("ddpm", denoise, steps=4)).max() == 1
    assert times == [99, 74, 49, 24]


def test_flow_takes_as_many_euler_steps_as_it_is_told():
    noise = np.ravel(normal_by_row(KEYS, (1, 1)))
    np.testing.assert_allclose(sampled("flow", lambda x, _: x, steps=2), 1.5**2 * noise, 1e-5)


@pytest.mark.parametrize(
    ("elapsed", "delay", "expected"),
    [(4, 2, [1, 1, 0.571, 0.287, 0.114, 0.026]), (8, 5, [1, 1]), (10, 2, []), (99, 0, [])],
)
def test_the_soft_mask_is_the_papers(elapsed, delay, expected):
    padded = np.pad(expected, (0, 10 - len(expected)))
    np.testing.assert_allclose(overlap_weights(10, elapsed, delay), padded, atol=5e-4)


@pytest.mark.parametrize(
    ("time", "expected"),
    # With v = (2 x₁, 0) at x = (1, 3), and u = 1 - time: f = (1 + 6 u, 3). The error (10 - f) (1, ½) is
    # pulled back to (e₀, 2 u e₀ + e₁), and added to v = (6, 0) with a gain of 5, 2 and 10 / 3.
    [(0.0, [21, 47.5]), (0.5, [18, 19]), (0.75, [31, 7.25 * 10 / 3])],
)
def test_the_guided_velocity_by_hand(time, expected):
    def velocity(chunk):
        return jnp.array([2 * chunk[1], 0])

    guided = guided_velocity(
        velocity, jnp.array([1.0, 3]), jnp.float32(time), 10, np.array([1, 0.5])
    )
    np.testing.assert_allclose(guided, expected, 1e-6)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("sampling")
    datasets = {"d": make_dataset(root / "data", [demo(200, state=2)])}
    data = {"n_action": 8, "action": {"action": {"relative_to": "state"}}}
    for kind in ("flow", "ddpm", "l2"):
        head = {"kind": kind} | ({"denoiser": SMALL} if kind != "l2" else {})
        train(root / kind, datasets, data, network={"head": head}, steps=20, log_freq=0)
    return root


def chunk_at(policy, state, **options):
    policy.observe({"state": state})
    return policy.chunk(**options)


@pytest.mark.parametrize("kind", ["flow", "l2"])
def test_a_chunk_holds_the_actions_that_act_gives(runs, kind):
    policy = trackway.load_policy(runs / kind, execution={"steps": 8})
    actions = [policy.act({"state": [0.3, step]}) for step in range(8)]
    policy.reset(seed=0)
    assert np.array_equal(chunk_at(policy, [0.3, 0]), actions)


def test_a_real_time_chunk_goes_on_from_the_last_in_absolute_terms(runs):
    """The robot has moved, so agreeing in relative terms would be a jump of 1."""
    policy, gaps = trackway.load_policy(runs / "flow"), {}
    for name, options in (("guided", {"elapsed": 3, "delay": 2}), ("free", {})):
        policy.reset_batch(range(50))
        policy.observe_batch({"state": np.zeros((50, 2))})
        first = policy.chunk_batch()
        policy.observe_batch({"state": np.ones((50, 2))})
        gaps[name] = abs(policy.chunk_batch(**options)[:, :2] - first[:, 3:5]).mean()
    assert gaps["guided"] < 0.2 and gaps["free"] > 1


def test_with_no_overlap_a_real_time_chunk_is_a_plain_one(runs):
    policy, chunks = trackway.load_policy(runs / "flow"), []
    for options in ({"elapsed": 8, "delay": 3}, {}):
        policy.reset(seed=0)
        chunk_at(policy, [0, 0])
        chunks.append(chunk_at(policy, [1, 1], **options))
    np.testing.assert_allclose(*chunks, atol=1e-5)


def test_a_trained_run_can_sample_in_fewer_steps(runs):
    plain, quick = (
        trackway.load_policy(runs / "ddpm", execution=e) for e in (None, {"denoising_steps": 5})
    )
    assert not np.allclose(chunk_at(plain, [0, 0]), chunk_at(quick, [0, 0]))


@pytest.mark.parametrize(
    ("kind", "execution", "options", "message"),
    [
        ("l2", {"denoising_steps": 5}, {}, "Only the `ddpm` and `flow` heads"),
        ("ddpm", {"denoising_steps": 101}, {}, "Use at most 100"),
        ("l2", None, {"elapsed": 1}, "needs the `flow` head"),
        ("flow", None, {"elapsed": 1}, "no earlier chunk"),
    ],
)
def test_sampling_that_a_policy_cannot_do_is_refused(runs, kind, execution, options, message):
    with pytest.raises(TrackwayError, match=message):
        chunk_at(trackway.load_policy(runs / kind, execution=execution), [0, 0], **options)
