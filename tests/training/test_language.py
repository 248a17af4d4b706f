"""Behaviour cloning that reads instructions, with a tiny text encoder."""

import dataclasses
import json
import shutil
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest

import trackway
from pipelines import cli
from tests.support import assert_same, demo, make_dataset
from tests.support.language import DIRECTIONS, WIDTH, instructed_dataset, write_bert
from tests.support.training import metric, train
from trackway import TrackwayError
from trackway.config import parse
from trackway.policies.networks.cloning import CloningNetwork, NetworkConfig
from trackway.policies.pretrained.text import TextEncoder
from train.common.device_feed import DeviceFeed
from train.envs.config import EvalConfig, RolloutConfig
from train.envs.policy_recording import record_policy

STATE = {"state": np.zeros(3)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("language")


@pytest.fixture(scope="module")
def data(root):
    return instructed_dataset(root / "data")


@pytest.fixture(scope="module")
def bert(root):
    return write_bert(root / "bert")


def train_with(bert, folder, datasets, data=None, **settings):
    data = {"language": True} | (data or {})
    return train(folder, datasets, data, text_encoder={"weights": bert}, **settings)


@pytest.fixture(scope="module")
def run(root, data):
    """Its text encoder's own folder is gone."""
    bert, fast = write_bert(root / "gone"), {"learning_rate": 1e-2}
    train_with(bert, root / "run", {"d": data}, steps=200, optimizer=fast, log_freq=0)
    shutil.rmtree(bert)
    return root / "run"


def test_a_policy_follows_its_instruction_with_nothing_but_its_checkpoint(run):
    policy = trackway.load_policy(run)
    for key, text in (("language_instruction", "go left"), ("prompt", b"go right")):
        expected = DIRECTIONS[text if isinstance(text, str) else text.decode()]
        np.testing.assert_allclose(policy.act(STATE | {key: text}), [expected], atol=0.1)
    assert np.isfinite(policy.act(STATE | {"prompt": "ouvre 引き出し \ud800" * 50})).all()


def test_each_episode_of_a_batch_has_its_own_instruction(run):
    policy = trackway.load_policy(run)
    policy.reset_batch([0, 1])
    actions = policy.act_batch({"state": np.zeros((2, 3)), "prompt": ("go right", "go left")})
    np.testing.assert_allclose(actions, [[1], [-1]], atol=0.1)


@pytest.mark.parametrize("stated", [{}, {"prompt": ""}, {"prompt": " \n\u200b"}, {"prompt": None}])
def test_a_policy_refuses_to_act_without_an_instruction(run, stated):
    policy = trackway.load_policy(run)
    with pytest.raises(TrackwayError, match=r"trained with instructions.*`language_instruction`"):
        policy.act(STATE | stated)


def test_an_instruction_holds_until_the_next_or_reset_and_a_refused_one_is_not_kept(run):
    policy = trackway.load_policy(run)
    left = policy.act(STATE | {"prompt": "go left"})
    with pytest.raises(TrackwayError, match="shape"):
        policy.act({"state": [0], "prompt": "go right"})
    with pytest.raises(TrackwayError, match="'prompt' is no text"):
        policy.act(STATE | {"prompt": 3})
    assert policy.act(STATE) == left
    policy.reset()
    with pytest.raises(TrackwayError, match="trained with instructions"):
        policy.act(STATE)


@pytest.mark.parametrize("head", ["l1", "l2", "discrete", "ddpm", "flow"])
def test_every_head_learns_from_the_instruction_and_none_from_a_blank_one(head):
    config = {
        "hidden_dims": [],
        "head": {"kind": head, "bins": 4, "denoiser": {"width": 4, "blocks": 1}},
    }
    network = CloningNetwork(parse(NetworkConfig, config), (1, 1))
    batch = {"observation": {"state": np.ones((2, 1, 1))}, "action": np.full((2, 1, 1), 0.3)}
    batch["action_mask"], key = np.ones((2, 1, 1), bool), jax.random.key(0)

    @jax.jit
    def gradient(embedding):
        def inputs(embedding):
            return batch | {"language": {"embedding": embedding, "mask": np.array([True, False])}}

        params = network.init(key, inputs(embedding), key, method="loss")
        return jax.grad(lambda e: network.apply(params, inputs(e), key, method="loss")[0])(
            embedding
        )

    spoken, blank = gradient(np.ones((2, WIDTH), np.float32))
    assert spoken.all() and not blank.any()


def test_noise_of_the_stated_size_reaches_the_embedding_in_training_alone():
    network = CloningNetwork(
        NetworkConfig(hidden_dims=(), language_width=4, language_noise=2), (1, 1)
    )
    language = {"embedding": np.full((5000, 4), 0.5), "mask": np.ones(5000, bool)}
    inputs = {"observation": {"state": np.zeros((5000, 1, 0))}, "language": language}
    params = {"params": {"language": {"kernel": np.eye(4), "bias": np.zeros(4)}}}
    acting, training = (
        network.apply(params, inputs, method="_features", rngs=rngs)
        for rngs in ({}, {"dropout": jax.random.key(0)})
    )
    assert (acting == 1).all() and (training - acting).std() == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize("feed", ["indexed", "device", "stream"])
@pytest.mark.long
def test_each_distinct_instruction_is_embedded_once(tmp_path, data, bert, feed, monkeypatch):
    texts, compute = [], TextEncoder._compute
    monkeypatch.setattr(
        TextEncoder, "_compute", lambda *both: texts.append(both[1]) or compute(*both)
    )
    datasets = {"d": {"path": data, "val_split": "train"}}
    train_with(bert, tmp_path / "run", datasets, {"feed": feed}, steps=4)
    assert [texts.count(text) for text in DIRECTIONS] == [1, 1, 1]
    assert metric(tmp_path / "run", "val/d/loss")


def test_the_device_feed_embeds_each_rows_instruction_in_a_mixture(tmp_path, data, bert):
    silent = make_dataset(tmp_path / "silent", [demo(9, action=1)])
    datasets = {"d": {"path": data}, "silent": {"path": silent}}
    datasets["told"] = {"path": silent, "language": {"constant": "go go"}}
    loader, encoder = (
        trackway.load({"datasets": datasets, "language": True, "batch_size": 48}),
        TextEncoder(bert),
    )
    texts = loader.batch(2)["language_instruction"]
    assert set(texts) == {*DIRECTIONS, "go go"}
    language = DeviceFeed(loader, text_encoder=encoder).batch(2)["language"]
    assert_same(language, encoder.embed(texts))
    assert (language["mask"] == (texts != "")).all()


def test_in_a_mixture_only_a_dataset_with_instructions_needs_one(tmp_path, data, bert):
    silent = make_dataset(tmp_path / "silent", [demo(9, action=1)])
    blank = {"path": silent, "language": {"constant": ""}}
    train_with(bert, tmp_path / "run", {"d": data, "silent": silent, "blank": blank}, steps=1)
    policies = [trackway.load_policy(tmp_path / "run", name) for name in ("d", "silent", "blank")]
    assert [policy.needs_instruction for policy in policies] == [True, False, False]
    assert policies[1].act(STATE) != policies[1].act(STATE | {"prompt": "go left"})


@pytest.mark.long
def test_a_run_resumes_exactly_without_the_text_encoders_source(tmp_path, data):
    bert, constant = write_bert(tmp_path / "bert"), {"schedule": "constant", "warmup_steps": 0}
    whole = train_with(bert, tmp_path / "whole", {"d": data}, steps=4, optimizer=constant)
    train_with(bert, tmp_path / "run", {"d": data}, steps=2, optimizer=constant)
    shutil.rmtree(bert)
    assert_same(train_with(bert, tmp_path / "run", {"d": data}, steps=4, optimizer=constant), whole)


def test_a_run_that_began_by_ignoring_language_resumes_as_it_was(tmp_path, data, caplog):
    train(tmp_path / "run", {"d": data}, steps=1)
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    saved = json.loads((checkpoint / "config.json").read_text())
    saved["data"]["language"] = True
    (checkpoint / "config.json").write_text(json.dumps(saved))
    (checkpoint / "checksums.json").unlink()
    assert "language" not in train(tmp_path / "run", {"d": data}, {"language": True}, steps=2)
    assert "`data.language` is ignored" in caplog.text


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_a_checkpoint_whose_text_encoder_is_damaged_is_refused(run, tmp_path, name):
    copy = Path(shutil.copytree(run / "checkpoints/200", tmp_path / "200"))
    (copy / "text_encoder" / name).write_bytes(b"{}")
    with pytest.raises(TrackwayError, match=f"{name} fails its checksum"):
        trackway.load_policy(copy)


@pytest.mark.long
def test_an_environment_is_given_an_instruction_and_a_recording_keeps_it(run, tmp_path):
    env = EvalConfig("Pendulum-v1", {"max_episode_steps": 3})
    rollouts = RolloutConfig(str(tmp_path / "out.hdf5"), episodes=2)
    with pytest.raises(TrackwayError, match="trained with instructions"):
        record_policy(run, env, rollouts)
    record_policy(run, dataclasses.replace(env, instruction="go left"), rollouts)
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert (file["data/demo_1/actions"][:] < -0.5).all()
    cli.run(["convert", str(tmp_path / "out.hdf5"), str(tmp_path / "out"), "--workers", "1"])
    config = {"datasets": {"out": {"path": tmp_path / "out"}}, "language": True}
    assert set(trackway.load(config).batch(0)["language_instruction"]) == {"go left"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"model_type": "mpnet"}', "is no BERT"),
        ("tokenizer.json", b"{", r"tokenizer\.json cannot be read"),
        ("model.safetensors", b"short", r"model\.safetensors cannot be read"),
        ("model.safetensors", b"\2\0\0\0\0\0\0\0{}", "lacks 'embeddings.word"),
        ("model.safetensors", None, r"has no model\.safetensors.*never read"),
    ],
)
def test_a_folder_that_holds_no_bert_is_refused(tmp_path, name, content, message):
    path = Path(write_bert(tmp_path / "bert")) / name
    path.write_bytes(content) if content else path.rename(path.with_name("pytorch_model.bin"))
    with pytest.raises(TrackwayError, match=message):
        TextEncoder(path.parent)
