"""Starting from another run's weights, and freezing parts."""

import json
import logging
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import trackway
from tests.support import assert_same, demo, make_dataset, smooth_frames
from tests.support.language import instructed_dataset, write_bert
from tests.support.training import configure, train
from trackway import TrackwayError
from trackway.trees import flatten
from train import bc, tseq
from train.common.cli import parse_command

NETWORK = {"hidden_dims": [8, 8], "encoder": {"channels": [4], "keypoints": 2}}
STILL = {
    "learning_rate": 1e-30,
    "weight_decay": 0,
}  # The run ends on the weights that it began with.


def cameras(*names):
    return {"images": {name: [8, 8] for name in names}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("init")
    frames = {name: smooth_frames(10, (8, 8), n) for n, name in enumerate(("arm", "top", "wrist"))}
    make_dataset(root / "first", [demo(10, 0, **frames)])
    make_dataset(root / "same_robot", [demo(10, 1, scale=5, **frames)])
    make_dataset(root / "other_robot", [demo(10, 2, state=5, action=4, scale=100, **frames)])
    return root


@pytest.fixture(scope="module")
def old(root):
    data = cameras("top", "wrist") | {"n_action": 2}
    return train(root / "old", {"a": str(root / "first")}, data, network=NETWORK, steps=5, seed=1)


@pytest.fixture
def start(root, old, tmp_path, caplog):
    caplog.set_level(logging.INFO, "trackway")

    def start(dataset="same_robot", data=None, init=None, **settings):
        data = cameras("top", "wrist") | {"n_action": 2} | (data or {})
        settings = {"network": NETWORK, "steps": 1, "optimizer": STILL} | settings
        init = {"run": str(root / "old")} | (init or {})
        datasets = {"b": {"path": str(root / dataset)}}
        return train(tmp_path / "new", datasets, data, init=init, **settings)

    return start


def differing(first, second):
    """The layers whose arrays are not the same, but for what `STILL` adds to a zero."""
    first, second = flatten(first), flatten(second)

    def is_same(key):
        return (
            first[key].shape == np.shape(second.get(key))
            and abs(first[key] - second[key]).max() < 1e-20
        )

    return {key.rpartition("/")[0] for key in first if not is_same(key)}


@pytest.mark.long
def test_with_the_old_statistics_the_same_robot_acts_as_it_did(root, tmp_path, start, caplog):
    start(init={"statistics": "old"})
    observation = {"state": [1, 2, 3], **dict.fromkeys(("top", "wrist"), smooth_frames(1)[0])}
    actions = [
        trackway.load_policy(run).act(observation) for run in (root / "old", tmp_path / "new")
    ]
    assert_same(*({"action": action} for action in actions))
    assert f"Statistics of 'b': the old ones, from {root / 'old'}." in caplog.messages
    assert "New, with random weights: nothing." in caplog.messages


def test_another_robot_gets_new_statistics_and_new_ends_and_the_log_says_so(
    root, old, tmp_path, start, caplog
):
    new = start("other_robot")
    assert differing(new, old) == {"trunk/layer_0", "head/output"}
    kernel, old_kernel = (params["trunk"]["layer_0"]["kernel"] for params in (new, old))
    np.testing.assert_allclose(kernel, [*np.zeros((5, 8)), *old_kernel[3:]], atol=1e-20)
    assert f"Loaded from {root / 'old'}, checkpoint 5: encoder, trunk.layer_1." in caplog.messages
    assert "Loaded in part, with new inputs or outputs: trunk.layer_0." in caplog.messages
    assert "New, with random weights: head." in caplog.messages
    assert "Statistics of 'b': new ones" in caplog.text
    states = demo(10, 2, state=5, scale=100)["obs"]["state"]
    statistics = trackway.load_policy(tmp_path / "new").statistics
    np.testing.assert_allclose(statistics["observation/state"]["mean"], states.mean(0), 1e-5)


def test_another_robot_cannot_take_the_old_statistics(start):
    with pytest.raises(TrackwayError, match="cannot take its statistics"):
        start("other_robot", init={"statistics": "old"})


def test_an_encoder_follows_its_camera_whatever_its_number(old, start, caplog):
    new = start(data=cameras("arm", "top"))
    assert_same([new["encoder_0"], new["encoder_1"]], [old["encoder_1"], old["encoder_0"]])
    assert "Camera 'arm' starts from the encoder of 'wrist'." in caplog.messages


def test_reset_parts_start_anew_and_freezing_one_is_warned_of(old, start, caplog):
    new = start(init={"reset": ["encoder.wrist.keypoints", "head"]}, freeze=["head"])
    assert differing(new, old) == {"encoder_1/keypoints", "head/output"}
    assert "`freeze` keeps new weights untrained in: head." in caplog.messages


@pytest.mark.parametrize("kind", ["adam", "muon"])
@pytest.mark.long
def test_frozen_parts_keep_every_bit_also_when_averaged_and_resumed(tmp_path, old, start, kind):
    optimizer = {"kind": kind, "weight_decay": 0.1, "ema_decay": 0.9}
    for steps in (2, 4):
        start(freeze=["encoder.top", "trunk"], optimizer=optimizer, steps=steps)
    new = trackway.load_policy(tmp_path / "new").params
    assert differing(new, old) == {"encoder_1/keypoints", "encoder_1/layer_0", "head/output"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": ["trun"]}, r"`freeze` names 'trun'.*encoder\.top\.layer_0.*trunk\.layer_1"),
        ({"init": {"reset": ["arm"]}}, r"`init\.reset` names 'arm'"),
        ({"freeze": ["encoder", "trunk", "head"]}, "Every part is frozen"),
        ({"network": {"hidden_dims": [5], "encoder": {"channels": [3]}}}, "No part of .* fits"),
        ({"init": {"run": "nowhere"}}, "nowhere does not exist"),
        ({"init": {"run": None, "statistics": "old"}}, "need a run to start from"),
    ],
)
def test_a_start_that_cannot_work_is_refused_and_leaves_no_run(tmp_path, start, settings, message):
    with pytest.raises(TrackwayError, match=message):
        start(**settings)
    assert not (tmp_path / "new").exists()


@pytest.mark.long
def test_a_head_of_another_kind_is_new_although_its_shapes_fit(root, tmp_path):
    datasets, head = {"a": str(root / "first")}, {"steps": 2, "denoiser": {"width": 4, "blocks": 1}}
    old = train(tmp_path / "old", datasets, network={"head": head | {"kind": "flow"}}, steps=1)
    settings = {"init": {"run": str(tmp_path / "old")}, "steps": 1, "optimizer": STILL}
    new = train(tmp_path / "new", datasets, network={"head": head | {"kind": "ddpm"}}, **settings)
    assert {layer.split("/")[0] for layer in differing(new, old)} == {"head"}


def test_outputs_that_merely_have_the_same_number_are_new(start, caplog):
    start("other_robot", {"n_action": 1})  # 1 step of 4 columns, where the old run has 2 of 2
    assert "New, with random weights: head." in caplog.messages


FLOW = {"kind": "flow", "steps": 2, "denoiser": {"width": 4, "blocks": 1, "expansion": 1}}


@pytest.mark.parametrize(
    "network",
    [
        {"dense": 3, "magnify": [2, 5], "head": {"kind": "discrete", "bins": 5, "temperature": 0}},
        {"hidden_dims": [], "image_history": False, "head": FLOW},
    ],
    ids=["dense", "flow"],
)
@pytest.mark.long
def test_a_mixtures_robot_acts_as_it_did_with_a_renamed_camera_and_a_longer_history(
    root, tmp_path, network
):
    datasets = {"a": str(root / "first"), "wide": str(root / "other_robot")}
    settings = {"network": NETWORK | network, "steps": 3, "optimizer": {"learning_rate": 0.1}}
    data = {"n_action": 2, "goal": {"images": False}}
    train(tmp_path / "old", datasets, data | cameras("top", "wrist") | {"n_obs": 2}, **settings)
    settings |= {"optimizer": STILL, "init": {"run": str(tmp_path / "old"), "statistics": "old"}}
    renamed = {"a": {"path": datasets["a"], "images": {"hand": "wrist"}}}  # It now sorts first.
    train(tmp_path / "new", renamed, data | cameras("top", "hand") | {"n_obs": 3}, **settings)
    old, new = (trackway.load_policy(tmp_path / name, "a") for name in ("old", "new"))
    for step in range(3):
        frames = dict(zip(("top", "wrist"), smooth_frames(2, (8, 8), step), strict=True))
        for policy in (old, new):
            policy.observe(frames | {"state": [step / 3, -1, 0.5]}, goal=np.ones(3))

    def output(policy, width):
        """Of the last layer, which for `flow` gets the same noisy chunk in both."""
        noisy = np.pad(np.float32([[[0.1, 0.2], [0.3, 0.4]]]), ((0, 0), (0, 0), (0, width - 2)))

        def last_layer(module, inputs):
            features = module._features(inputs)
            if network["head"] is FLOW:
                return module.head.denoiser(features, noisy, np.float32([0.5]))
            return module.head._logits(features)

        return policy.network.apply(
            {"params": policy.params}, policy.network_input(), method=last_layer
        )

    np.testing.assert_allclose(output(new, 2), output(old, 4)[:, :, :2], atol=1e-5)


def test_another_trainers_run_is_refused(root, tmp_path, start):
    config = configure(tseq.TSeqConfig, {"a": str(root / "first")}, {"scales": []}, steps=1)
    tseq.train(config, tmp_path / "planner")
    with pytest.raises(TrackwayError, match="has the network 'planner'"):
        start(init={"run": str(tmp_path / "planner")})
    with pytest.raises(TrackwayError, match=r"not trained by train\.bc"):
        parse_command(
            "bc", bc.BCConfig, ["--init", str(tmp_path / "planner"), "--path", str(tmp_path)]
        )


def test_the_flag_takes_over_the_model_and_resumes_once_the_old_run_is_gone(root, old, tmp_path):
    copy = shutil.copytree(root / "old", tmp_path / "old")
    flags = ["--init", str(copy), "--data", str(root / "same_robot"), "--path", str(tmp_path)]
    flags += ["--config.init.statistics=old", "--config.data.batch_size=4", "--config.curves=false"]
    config, folder = parse_command("bc", bc.BCConfig, [*flags, "--config.steps=1"])
    assert (config.network.hidden_dims, config.data.n_action, config.seed) == ((8, 8), 2, 0)
    assert jax.tree.map(np.shape, bc.train(config, folder).params) == jax.tree.map(np.shape, old)
    shutil.rmtree(copy)
    assert bc.train(*parse_command("bc", bc.BCConfig, [*flags, "--config.steps=2"])).step == 2


def test_the_flag_keeps_a_datasets_sources_but_no_default_and_never_its_own_run(root, tmp_path):
    datasets = {"first": {"path": str(root / "first"), "state": {"x": "state[0]"}}}
    train(tmp_path / "bc", datasets, {"state": ["x"]}, steps=1)
    flags = [
        f"--config.init.run={tmp_path / 'bc'}",
        "--path",
        str(tmp_path),
        "--config.network.head=ddpm",
    ]
    flags += ["--data", str(root / "first"), "--data", str(root / "same_robot")]
    with pytest.raises(TrackwayError, match="Choose another --name"):
        parse_command("bc", bc.BCConfig, flags)
    data = parse_command("bc", bc.BCConfig, [*flags, "--name", "next"])[0].data
    assert (data.datasets["first"].state["x"].key, data.datasets["same_robot"].state) == (
        "state[0]",
        {},
    )
    assert list(data.state) == ["x"] and data.normalize["action"] == "bounds"


def test_the_flag_keeps_the_rate_the_order_of_fields_and_the_decoding(root, tmp_path):
    sources = {"y": "state[1]", "x": "state[0]"}
    datasets = {"first": {"path": str(root / "first"), "state": sources, "fps": 20}}
    kept = {"fps": 10, "field_order": "declared", "reduced_decoding": False}
    train(tmp_path / "old", datasets, kept | cameras("top"), steps=1)
    flags = ["--init", str(tmp_path / "old"), "--data", str(root / "first")]
    data = parse_command("bc", bc.BCConfig, [*flags, "--path", str(tmp_path)])[0].data
    assert {key: getattr(data, key) for key in kept} == kept
    assert list(data.datasets["first"].state) == ["y", "x"]


@pytest.mark.long
@pytest.mark.parametrize("encoding", [None, "sincos"])
def test_weights_follow_their_joint_to_another_column(tmp_path, encoding):
    episode, order, joints = demo(10, action=3), [2, 0, 1], np.array(["waist", "elbow", "wrist"])
    state, actions = np.float32([0.1, -0.7, 0.4]), {}
    for name, columns in {"old": [0, 1, 2], "new": order}.items():
        steps = {"obs": {"state": episode["obs"]["state"][:, columns]}}
        steps["actions"] = episode["actions"][:, columns]
        manifest = Path(path := make_dataset(tmp_path / f"{name}-data", [steps]), "manifest.json")
        names = dict.fromkeys(("observation/state", "action"), joints[columns].tolist())
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"names": names}))
        datasets = {"d": {"path": path, "state": {"state": {"key": "state", "kind": "angle"}}}}
        settings = {"steps": 1, "optimizer": STILL}
        if name == "new":
            settings["init"] = {"run": str(tmp_path / "old")}
        train(tmp_path / name, datasets, {"state": {"state": {"encoding": encoding}}}, **settings)
        actions[name] = trackway.load_policy(tmp_path / name).act(state[columns])
    np.testing.assert_allclose(actions["new"], actions["old"][order], atol=1e-5)


def test_the_other_trainers_refuse_the_flag(capsys):
    with pytest.raises(SystemExit):
        parse_command("tseq", tseq.TSeqConfig, ["--init", "runs/first"])
    assert "only bc takes --init" in capsys.readouterr().err


def test_a_config_file_is_the_whole_model(root, old, tmp_path):
    (tmp_path / "mine.json").write_text('{"init": {"reset": ["head"]}}')
    flags = ["--init", str(root / "old"), "--config", str(tmp_path / "mine.json")]
    config = parse_command("bc", bc.BCConfig, flags)[0]
    assert (config.data.images, config.init.run, config.init.reset) == (
        {},
        str(root / "old"),
        ("head",),
    )


@pytest.mark.long
def test_the_text_encoder_comes_from_the_old_run_and_another_needs_a_new_projection(tmp_path):
    datasets, data = {"d": instructed_dataset(tmp_path / "data")}, {"language": True}
    first, second = ({"weights": write_bert(tmp_path / f"bert{n}", n)} for n in range(2))
    old = train(tmp_path / "old", datasets, data, text_encoder=first, steps=1)
    shutil.rmtree(first["weights"])
    settings = {"init": {"run": str(tmp_path / "old")}, "steps": 1, "optimizer": STILL}
    for name, encoder, expected in (("same", first, set()), ("other", second, {"language"})):
        assert (
            differing(train(tmp_path / name, datasets, data, text_encoder=encoder, **settings), old)
            == expected
        )


@pytest.mark.long
def test_a_run_in_a_bucket_is_a_start_with_its_statistics_and_its_text_encoder(tmp_path, bucket):
    datasets, data = {"d": instructed_dataset(tmp_path / "data")}, {"language": True}
    settings = {"text_encoder": {"weights": write_bert(tmp_path / "bert")}, "steps": 1}
    old = train(tmp_path / "old", datasets, data, **settings)
    bucket.upload(tmp_path / "old", "s3://lab/old")
    for name in ("old", "bert"):
        shutil.rmtree(tmp_path / name)
    init = {"run": "s3://lab/old", "statistics": "old"}
    assert not differing(
        train(tmp_path / "new", datasets, data, init=init, optimizer=STILL, **settings), old
    )
