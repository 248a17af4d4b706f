import json
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.commands import trackway_prints
from trackway import TrackwayError, flags
from trackway.config import describe, to_json_data
from trackway.data.storage.schema import read_schema
from train.bc import BCConfig
from train.common.cli import parse_command
from train.supe import SUPEConfig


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


@pytest.mark.parametrize(
    "text",
    ["1.10", "2024_01_15", "1e3", "0x10", "007", "True", "null", "[1]", "1,2", "--x", "{}"],
)
def test_a_text_setting_keeps_its_characters(text):
    config = parse(
        "--data", "a.b=x", f"--config.notes={text}", f"--config.data.datasets.a.b.path={text}"
    )
    assert config.notes == config.data.datasets["a.b"].path == text


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("project=null", None),
        ("project='null'", "null"),
        ("project=1.10", "1.10"),
        ("data.normalize='none'", "none"),
        ("steps=10_000", 10_000),
        ("data.delta_fields=1.10,007", ["1.10", "007"]),
        ("data.delta_fields=[1.10, 'a,b']", ["1.10", "a,b"]),
        ("data.delta_fields=[]", []),
        ("data.datasets.x.exclude=1,2", [1, 2]),
        ("data.datasets.x.exclude=2024_01", "2024_01"),
        ("data.datasets.x.images.top=0.10", "0.10"),
        ("data.datasets.x.state.a.key=1_0", "1_0"),
        ("eval.fields.a=1.50", "1.50"),
        ("eval.env_options.scale=1.50", 1.5),
    ],
)
def test_a_flag_is_read_by_the_type_of_its_setting(flag, value):
    values = to_json_data(parse("--data", "x", f"--config.{flag}"))
    for key in flag.partition("=")[0].split("."):
        values = values[key]
    assert values == value


def test_text_is_kept_in_settings_that_are_parsed_later():
    words = [
        "--config.env=Pendulum-v1",
        "--config.pretrain.notes=1.10",
        "--config.pretrain.steps=3",
    ]
    assert parse_command("supe", SUPEConfig, words)[0].pretrain == {"notes": "1.10", "steps": 3}


def test_convert_and_mix_keep_text_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text("1.10,1.1,x,action\n0,0,1,2\n0,0,3,4\n1,0,5,6\n1,0,7,8\n")
    words = ["--config.options.episode_column=1.10", "--config.rename.x=2.50"]
    assert "2 episodes" in trackway_prints("convert", "log.csv", "1.20", *words)
    assert "observation/2.50" in read_schema(Path("1.20")).steps
    assert "100.0%" in trackway_prints("mix", "--data", "a=x", "--config.datasets.a.path=1.20")


def test_a_folder_with_an_equals_sign_is_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lr=3/demos").mkdir(parents=True)
    assert parse("--data", "lr=3/demos").data.datasets["demos"].path == "lr=3/demos"


def test_shipped_presets_ignore_a_users_configs_folder(tmp_path, monkeypatch):
    every = sorted((ROOT / "configs").glob("*/*.py"))
    presets = [path for path in every if "trackway.open_x(" not in path.read_text()]  # need data
    before = [describe(flags.read_config(str(path))) for path in presets]
    for path in presets:
        mine = tmp_path / path.relative_to(ROOT)
        mine.parent.mkdir(parents=True, exist_ok=True)
        mine.write_text("def get_config():\n    return {'seed': 7}\n")
    monkeypatch.chdir(tmp_path)
    assert [describe(flags.read_config(str(path))) for path in presets] == before
    assert flags.read_config("configs/bc/pusht.py") == {"seed": 7}


def test_only_the_listed_settings_may_change_on_resuming():
    config = parse("--data", "a[1]=x")
    assert config.may_change("log_freq") and config.may_change("data.datasets.a[1].path")
    assert not config.may_change("env.env_options.control_freq")
    assert not config.may_change("data.datasets.a[1].images.path")
