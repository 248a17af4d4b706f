"""The published models. The long tests download them.

The expected values are those of timm 1.0.32 and transformers 4.57.6.
"""

import functools
import shutil
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
import safetensors.numpy

import trackway
from tests.support import assert_same, demo, make_dataset, run, smooth_frames
from tests.support.training import configure
from trackway import TrackwayError
from trackway.config import parse
from trackway.policies.networks.cloning import NetworkConfig
from trackway.policies.networks.pretrained_encoders import (
    DINOv2,
    PretrainedConfig,
    PretrainedEncoder,
    ResNet18,
)
from trackway.policies.pretrained import hub
from trackway.policies.pretrained.images import published_backbone
from trackway.policies.pretrained.text import TextEncoder
from train import bc

PICTURE = np.sin(0.01 * np.arange(150528)).reshape(1, 224, 224, 3).astype(np.float32)


def weights_file(model):
    return hub.fetch(model, None, [hub.WEIGHTS_FILE], "weights")[hub.WEIGHTS_FILE]


def shapes_of(module, pictures):
    return jax.eval_shape(module.init, jax.random.key(0), pictures)["params"]


def applied(module, kind, pictures):
    params = published_backbone(PretrainedConfig(kind), shapes_of(module, pictures))
    return jax.jit(module.apply)({"params": params}, pictures)


@pytest.mark.long
def test_resnet18_gives_timms_logits():
    maps, weights = (
        applied(ResNet18(), "resnet18_imagenet", PICTURE),
        hub.read_weights(weights_file(hub.RESNET18)),
    )
    logits = maps.mean(axis=(0, 1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]
    assert maps.shape == (1, 7, 7, 512) and "torch" not in sys.modules
    np.testing.assert_allclose(logits[:3], [-9.3117, -9.6136, -8.6990], atol=2e-4)


@pytest.mark.long
def test_dinov2_gives_transformers_class_token():
    class_token, maps = applied(DINOv2(), "dinov2_small", PICTURE)
    assert maps.shape == (1, 16, 16, 384)
    np.testing.assert_allclose(class_token[0, :3], [-0.2068, 1.4281, 0.0566], atol=2e-4)


@pytest.mark.long
def test_minilm_gives_sentence_transformers_embedding_also_once_saved(tmp_path, caplog):
    encoder = TextEncoder()
    texts = ["pick up the red block", "Pick up the RED block", "move left", "move right"]
    block, shouted, left, right = encoder.embed(texts)["embedding"]
    np.testing.assert_allclose(block[:3], [-0.0509, 0.0067, -0.0588], atol=1e-4)
    assert (block == shouted).all() and round(float(left @ right), 2) == 0.86
    encoder.save(tmp_path / "copy")
    copy = TextEncoder(tmp_path / "copy")
    assert_same(copy.embed(texts), encoder.embed(texts))
    # Its tokenizer's file says 128, and the model reads 256.
    ends = copy.embed(["a " * count + word for count in (200, 300) for word in ("left", "right")])
    assert [(a == b).all() for a, b in ends["embedding"].reshape(2, 2, -1)] == [False, True]
    assert "Only the first 256 tokens" in caplog.text


def trained(folder, data, encoder, size=32, **settings):
    network = {"hidden_dims": [8], "encoder": encoder}
    images = {"images": {"top": [size, size]}, "batch_size": 4}
    config = configure(
        bc.BCConfig, {"d": data}, images, **{"steps": 1, "network": network} | settings
    )
    return jax.device_get(bc.train(config, folder).inference_params)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("cameras") / "d", [demo(8, top=smooth_frames(8))])


@pytest.mark.long
@pytest.mark.parametrize("rate", [0, 1e-5])
@pytest.mark.parametrize(
    ("kind", "model", "size"),
    [("resnet18_imagenet", hub.RESNET18, 16), ("dinov2_small", hub.DINOV2_SMALL, 28)],
)
def test_a_backbone_is_frozen_or_has_its_own_rate_and_a_checkpoint_holds_it(
    tmp_path, monkeypatch, data, kind, model, size, rate
):
    """Two stages or two blocks hold every kind of layer. The tests above run the whole models."""
    shallow = functools.partial(DINOv2, depth=2)
    monkeypatch.setattr("trackway.policies.networks.pretrained_encoders.DINOv2", shallow)
    (folder := tmp_path / "weights").mkdir()
    shutil.copy(weights_file(model), folder)
    encoder = {"kind": kind, "weights": str(folder), "learning_rate": rate}
    encoder |= {"stages": 2} if model == hub.RESNET18 else {}
    optimizer = {"learning_rate": 1e-2, "weight_decay": 0, "schedule": "constant"}
    params = trained(tmp_path / "run", data, encoder, size, optimizer=optimizer)["encoder_0"]
    published = published_backbone(PretrainedConfig(kind), params["backbone"])
    moved = jax.tree.map(lambda a, b: np.median(abs(a - b)), params["backbone"], published)
    # Adam's first step moves each weight by the learning rate.
    assert np.median(jax.tree.leaves(moved)) == pytest.approx(rate, rel=0.05, abs=0)
    assert abs(params["norm"]["scale"] - 1).max() == pytest.approx(1e-2, rel=0.05)
    shutil.rmtree(folder)
    action = trackway.load_policy(tmp_path / "run").act(
        {"state": np.zeros(3), "top": smooth_frames(1)[0]}
    )
    assert np.isfinite(action).all()
    trained(tmp_path / "run", data, encoder, size, optimizer=optimizer, steps=2)
    trained(tmp_path / "next", data, encoder, size, init={"run": str(tmp_path / "run")})


@pytest.mark.parametrize(
    ("kind", "pooling", "channels", "width"),
    [
        ("resnet18_imagenet", "spatial_softmax", 3, 128),
        ("resnet18_imagenet", "mean", 6, 1024),
        ("resnet18_imagenet", "flatten", 2, 2 * 3 * 512),
        ("dinov2_small", "class_token", 4, 768),
        ("dinov2_small", "flatten", 3, 4 * 5 * 384),
    ],
)
def test_an_encoder_takes_colour_or_depth_with_or_without_a_goal(kind, pooling, channels, width):
    encoder = PretrainedEncoder(PretrainedConfig(kind, pooling=pooling), np.float32)
    frames = np.zeros((5, 56, 70, channels), np.uint8)
    assert jax.eval_shape(encoder.init_with_output, jax.random.key(0), frames)[0].shape == (
        5,
        width,
    )


def test_the_backbone_sees_imagenets_units_and_the_goal_apart():
    seen = []

    def look(call, args, kwargs, context):
        if isinstance(context.module, ResNet18):
            seen.append(args[0])
            return args[0]
        return call(*args, **kwargs)

    frames = np.tile(np.uint8([255, 0, 51, 0, 255, 102]), (1, 2, 2, 1))
    with nn.intercept_methods(look):
        PretrainedEncoder(PretrainedConfig(), np.float32).init(jax.random.key(0), frames)
    expected = [
        [0.515 / 0.229, -0.456 / 0.224, -0.206 / 0.225],
        [-0.485 / 0.229, 0.544 / 0.224, -0.006 / 0.225],
    ]
    np.testing.assert_allclose(seen[0][:, 0, 0], expected, atol=1e-5)


def test_settings_that_a_model_cannot_follow_are_refused():
    with pytest.raises(TrackwayError, match="multiples of 14"):
        shapes_of(DINOv2(), np.zeros((1, 96, 96, 3)))
    with pytest.raises(TrackwayError, match="no class token"):
        parse(NetworkConfig, {"encoder": {"kind": "resnet18_imagenet", "pooling": "class_token"}})


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("/no/such/folder", "neither a folder nor a model"),
        ("owner/model", r"give its commit as `network\.encoder\.revision`"),
        ("other", "holds no resnet18_imagenet: it lacks"),
    ],
)
def test_weights_that_are_not_the_encoders_are_refused(tmp_path, monkeypatch, weights, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    safetensors.numpy.save_file({"kernel": np.zeros(1)}, "other/model.safetensors")
    with pytest.raises(TrackwayError, match=message):
        published_backbone(PretrainedConfig(weights=weights), shapes_of(ResNet18(1), PICTURE))


def test_offline_the_message_says_what_to_download(tmp_path):
    code = "from trackway.policies.pretrained.text import TextEncoder; TextEncoder()"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    message = run("python", "-c", code, env=offline, check=False).stderr.splitlines()[-1]
    files = "config.json tokenizer.json model.safetensors"
    assert f"`hf download {hub.MINILM} {files} --revision 1110a243" in message
    assert "set `text_encoder.weights` to it" in message
