import flax.linen as nn
import jax
import numpy as np
import pytest

import trackway
from tests.support import assert_same, demo, make_dataset, read_episodes, smooth_frames
from tests.support.training import outputs, train
from trackway import TrackwayError
from trackway.policies.networks.encoders import (
    EncoderConfig,
    ImageEncoder,
    spatial_softmax,
)
from trackway.policies.networks.layers import convolved


def shapes(**settings):
    encoder, frames = ImageEncoder(EncoderConfig(**settings)), np.zeros((2, 224, 224, 3), np.uint8)
    features, variables = jax.eval_shape(encoder.init_with_output, jax.random.key(0), frames)
    return features.shape[1], variables["params"]


def count(params):
    return sum(leaf.size for leaf in jax.tree.leaves(params))


# The published totals, less the 1000-way classifier.
@pytest.mark.parametrize(
    ("kind", "total", "width", "keypoints"),
    [
        ("resnet18", 11_689_512, 512, 64),
        ("resnet34", 21_797_672, 512, 96),
        ("resnet50", 25_557_032, 2048, 128),
    ],
)
def test_resnets_have_the_published_sizes(kind, total, width, keypoints):
    features, params = shapes(kind=kind, pooling="mean")
    assert (features, count(params)) == (width, total - 1000 * (width + 1))
    assert shapes(kind=kind)[0] == 2 * keypoints


def test_the_vit_has_twelve_layers_over_a_token_for_each_16_pixels():
    features, params = shapes(kind="vit", width=384)
    layers = {
        name: own for name, own in params["vit"].items() if name.startswith(("attention", "mlp"))
    }
    assert (features, params["vit"]["positions"].shape) == (384, (1 + 14 * 14, 384))
    assert count(layers) == 12 * (12 * 384**2 + 13 * 384)


def test_the_tiles_encoder_equals_a_stack_of_convolutions():
    frames = np.random.default_rng(0).integers(0, 256, (2, 24, 32, 3), np.uint8)
    encoder = ImageEncoder(EncoderConfig("tiles", (5, 6, 7), pooling="flatten"))
    features, variables = jax.jit(encoder.init_with_output)(jax.random.key(0), frames)
    maps = frames / np.float32(127.5) - 1
    for layer, (side, stride) in enumerate([(4, 4), (2, 2), (2, 1)]):
        kernel = variables["params"][f"layer_{layer}"]["kernel"]
        kernel = kernel.reshape(side, side, maps.shape[-1], -1)
        maps = jax.lax.conv_general_dilated(
            maps, kernel, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        ).clip(0)
    assert maps.shape == (2, 2, 3, 7) and maps.any()
    np.testing.assert_allclose(features, maps.reshape(2, -1), atol=1e-5)


@pytest.mark.parametrize("size", [(24, 28), (8, 24)])
def test_frames_that_tiles_cannot_divide_are_refused(size):
    with pytest.raises(TrackwayError, match="multiples of 8, and 16 or more"):
        ImageEncoder(EncoderConfig("tiles")).init(jax.random.key(0), np.zeros((1, *size, 3)))


def test_spatial_softmax_over_one_pixel_is_refused():
    encoder = ImageEncoder(EncoderConfig("resnet18"))
    with pytest.raises(TrackwayError, match=r"\[32, 32\] to one pixel"):
        jax.eval_shape(encoder.init, jax.random.key(0), np.zeros((1, 32, 32, 3)))


def test_spatial_softmax_finds_each_channels_peak():
    maps = np.zeros((1, 5, 9, 2))
    maps[0, 0, 6, 0] = maps[0, 3, 0, 1] = 100
    np.testing.assert_allclose(spatial_softmax(maps), [[-1, 0.5, 0.5, -1]], atol=1e-6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    cameras = {
        name: smooth_frames(12, (32, 32), seed) for seed, name in enumerate(("top", "wrist"))
    }
    path = tmp_path_factory.mktemp("cameras") / "d"
    return make_dataset(path, [demo(12, **cameras)], images={"*": {"encoding": "png"}})


@pytest.mark.parametrize(
    "network",
    [
        {
            "encoder": {"kind": "resnet18", "width": 4, "coordinates": True, "pooling": "mean"},
            "image_history": False,
        },
        {"encoder": {"kind": "vit", "width": 16, "depth": 1}, "dense": 8, "state_history": False},
    ],
)
@pytest.mark.long
def test_a_goal_conditioned_policy_sees_what_the_loader_gave(folder, tmp_path, network):
    data = {"n_obs": 2, "images": {"wrist": [16, 32]}, "goal": {}, "batch_size": 4}
    data["images"] |= {} if "resnet18" in str(network) else {"top": [16, 16]}
    train(tmp_path / "run", {"d": folder}, data, steps=1, network=network)
    policy, episode = trackway.load_policy(tmp_path / "run"), read_episodes(folder)[0]
    batch = trackway.load({"datasets": {"d": {"path": folder}}, **data}).sample("d", 0, 3)

    def raw(step):
        return {name: episode[f"observation/{name}"][step] for name in policy.observation_fields}

    with pytest.raises(TrackwayError, match=r"needs a goal.*state, .*wrist"):
        policy.act(raw(2))
    policy.observe(raw(2), goal=raw(batch["goal"].pop("step_id")[0]))
    policy.observe(raw(3))
    assert_same(
        policy.network_input(), {part: batch[part] for part in ("observation", "goal")}, 1e-6
    )

    def depends_on(array):
        before = array.copy()
        array[...] = 7
        changed = outputs(policy, batch)["action"]
        array[...] = before
        return (changed != original).any()

    original, observation = outputs(policy, batch)["action"], batch["observation"]
    assert depends_on(batch["goal"]["image"]["wrist"]) and depends_on(batch["goal"]["state"])
    assert depends_on(observation["image"]["wrist"][:, 0]) == network.get("image_history", True)
    assert depends_on(observation["state"][:, 0]) == network.get("state_history", True)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_map_smaller_than_its_kernel_is_convolved_as_any_other(stride):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, maps):
            return convolved(maps, 3, 3, stride, [(1, 1), (0, 1)], np.float32)

    maps = np.random.default_rng(0).normal(size=(1, 2, 4, 2)).astype(np.float32)
    result, variables = Layer().init_with_output(jax.random.key(0), maps)
    plain = nn.Conv(3, (3, 3), stride, [(1, 1), (0, 1)], use_bias=False)
    expected = plain.apply({"params": variables["params"]["conv"]}, maps)
    np.testing.assert_allclose(result, expected, atol=1e-6)
