"""Starting from another run's weights, and freezing parts."""

import logging
import shutil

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

    def start(dataset="same_robot", data=None, init=None, sources=None, **settings):
        data = cameras("top", "wrist") | {"n_action": 2} | (data or {})
        settings = {"network": NETWORK, "steps": 1, "optimizer": STILL} | settings
        init = {"run": str(root / "old")} | (init or {})
        datasets = {"b": {"path": str(root / dataset)} | (sources or {})}
        return train(tmp_path / "new", datasets, data, init=init, **settings)

    return start


def differing(first, second):
    """The layers whose arrays are not the same."""
    first, second = flatten(first), flatten(second)
    return {
        k.rpartition("/")[0]
        for k in first
        if k not in second or not np.array_equal(first[k], second[k])
    }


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
    assert differing(start("other_robot"), old) == {"trunk/layer_0", "head/output"}
    assert f"Loaded from {root / 'old'}, checkpoint 5: encoder, trunk.layer_1." in caplog.messages
    assert "New, with random weights: head, trunk.layer_0." in caplog.messages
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
    assert "`freeze` keeps random weights in: head." in caplog.messages


@pytest.mark.parametrize("kind", ["adam", "muon"])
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


def test_a_head_of_another_kind_is_new_although_its_shapes_fit(root, tmp_path):
    datasets, head = {"a": str(root / "first")}, {"steps": 2, "denoiser": {"width": 4, "blocks": 1}}
    old = train(tmp_path / "old", datasets, network={"head": head | {"kind": "flow"}}, steps=1)
    settings = {"init": {"run": str(tmp_path / "old")}, "steps": 1, "optimizer": STILL}
    new = train(tmp_path / "new", datasets, network={"head": head | {"kind": "ddpm"}}, **settings)
    assert {layer.split("/")[0] for layer in differing(new, old)} == {"head"}


def test_other_fields_of_the_same_width_are_warned_of(start, caplog):
    start(
        data={"action": ["grip", "move"]},
        sources={"action": {"grip": "action[0]", "move": "action[1]"}},
    )
    assert "The action is {'grip': 1, 'move': 1} here and {'action': 2}" in caplog.text


def test_another_trainers_run_is_refused(root, tmp_path, start):
    config = configure(tseq.TSeqConfig, {"a": str(root / "first")}, {"scales": []}, steps=1)
    tseq.train(config, tmp_path / "planner")
    with pytest.raises(TrackwayError, match="has the network 'planner'"):
        start(init={"run": str(tmp_path / "planner")})
    with pytest.raises(TrackwayError, match=r"is trained by train\.tseq"):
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


def test_a_config_file_is_the_whole_model(root, old, tmp_path):
    (tmp_path / "mine.json").write_text('{"init": {"reset": ["head"]}}')
    flags = ["--init", str(root / "old"), "--config", str(tmp_path / "mine.json")]
    config = parse_command("bc", bc.BCConfig, flags)[0]
    assert (config.data.images, config.init.run, config.init.reset) == (
        {},
        str(root / "old"),
        ("head",),
    )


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
