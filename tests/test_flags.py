import json

import pytest

from trackway import TrackwayError, flags
from train.bc import BCConfig
from train.common.cli import parse_command


def parse(*arguments):
    return parse_command("bc", BCConfig, arguments)[0]


def test_datasets_are_named_after_their_folder_without_the_version():
    config = parse("--data", "x/bridge/1.0.0/", "--data", "mine=y/z", "--data", "a/lr=3/push.v2")
    assert {name: d.path for name, d in config.data.datasets.items()} == {
        "bridge": "x/bridge/1.0.0/",
        "mine": "y/z",
        "push.v2": "a/lr=3/push.v2",
    }


def test_overrides_take_the_type_of_their_setting():
    config = parse(
        *("--data", "push.v2", "--config.data.datasets.push.v2.weight=3", "--config.seed", "7"),
        *("--config.data.weight_by_size=False", "--config.network.hidden_dims=8,4"),
        *("--config.data.normalize.action=bounds", "--config.optimizer.learning_rate=1e-4"),
    )
    assert config.data.datasets["push.v2"].weight == 3
    assert (config.seed, config.data.seed, config.data.weight_by_size) == (7, 7, False)
    assert (config.network.hidden_dims, config.optimizer.learning_rate) == ((8, 4), 1e-4)
    assert config.data.normalize == {"action": "bounds"}


def test_a_list_of_one_needs_no_brackets():
    config = parse(
        *("--data", "x", "--config.data.datasets.x.exclude=3", "--config.network.hidden_dims=8"),
        *("--config.data.goal.fields=infos/goal", "--config.data.state=qpos,qvel"),
    )
    assert (config.data.datasets["x"].exclude, config.network.hidden_dims) == ((3,), (8,))
    assert (config.data.goal.fields, list(config.data.state)) == (("infos/goal",), ["qpos", "qvel"])


def test_data_replaces_a_presets_data_and_its_recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The shipped preset is found from any folder.
    assert parse("--config", "configs/bc/pointmaze.py").record
    config = parse("--config", "configs/bc/pointmaze.py", "--data", "mine")
    assert (list(config.data.datasets), config.record) == (["mine"], {})
    assert config.eval.env == "pointmaze-large-v0"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "a/x", "--data", "b/x"], "Two datasets are named 'x'"),
        (["--data", "x", "--config.steps=-1"], "'steps' cannot be -1"),
        (["--data", "x", "--config.steps"], "has no value"),
        (["--data", "x", "--config.data.normalize=gauss"], "'gaussian'"),
        (["--data", "x", "--config.data.datasets.x.weight=nan"], "finite"),
        (
            ["--data", "x", "--config.data.augment.hew=0.1"],
            "'data.augment.hew'. Did you mean 'hue'",
        ),
        (["--data", "x", "--config.data.images.top=96"], "'data.images.top' has too few values"),
        (["--config", "absent.py"], "does not exist"),
        (["--config.batch_size=3"], "Did you mean 'data.batch_size'"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(TrackwayError, match=message):
        parse(*arguments)


def test_an_unknown_key_in_a_config_file_fails(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"optimizer": {"lr": 1}}))
    with pytest.raises(TrackwayError, match=r"Unknown config key 'optimizer\.lr'.*learning_rate"):
        parse("--config", str(tmp_path / "c.json"), "--data", "x")


def test_a_one_word_setting_and_a_part_of_it_both_hold_in_either_order():
    given = {"network.head": "ddpm", "network.head.steps": 5, "data.normalize.action": "bounds"}
    for overrides in (given, dict(reversed(given.items()))):
        assert flags.override({"data": {"normalize": "none"}}, overrides) == {
            "network": {"head": {"kind": "ddpm", "steps": 5}},
            "data": {"normalize": {"default": "none", "action": "bounds"}},
        }
    with pytest.raises(TrackwayError, match="'steps' is 3"):
        flags.override({"steps": 3}, {"steps.more": 1})
