"""`--help` answers without the slow imports, and the trainers agree on their flags."""

import re

import pytest

from pipelines.commands.programs import TRAINERS
from tests.support import assert_one_line_error, run
from tests.support.commands import trackway_prints
from tests.support.training import CONFIG_CLASSES
from trackway import TrackwayError
from trackway.flags import read_config

SLOW = {"jax", "tensorflow", "apache_beam", "numba", "cv2", "mujoco", "matplotlib"}


def help_of(module, *command):
    result = run("python", "-X", "importtime", "-m", module, *command, "--help")
    assert (
        not SLOW & set(re.findall(r"\| +(\w+)$", result.stderr, re.M))
        and "argparse" in result.stderr
    )
    return result.stdout


def test_every_trainer_has_the_same_flags_and_names_its_presets():
    texts = [help_of(f"train.{trainer}") for trainer in CONFIG_CLASSES]
    assert len({tuple(re.findall(r"^  (--[\w-]+)", text, re.M)) for text in texts}) == 1
    assert all("paper.py" in text and "--data" in text for text in texts)


@pytest.mark.parametrize(
    "command",
    [
        "train.evaluate",
        "train.record",
        *(f"pipelines.cli {c}" for c in ("convert", "index", "inspect", "view", "export")),
    ],
)
def test_help_of_the_other_commands_imports_nothing_slow(command):
    assert "usage:" in help_of(*command.split())


@pytest.mark.parametrize(
    ("absent", "command", "extra"),
    [
        ("optax", ["train.supe"], "train"),
        ("apache_beam", ["pipelines.cli", "convert", "a", "b"], "convert"),
    ],
)
def test_a_missing_extra_names_its_command(absent, command, extra):
    code = f"import runpy, sys; sys.modules['{absent}'] = None\n"
    code += "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    assert_one_line_error(
        run("python", "-c", code, *command, check=False), absent, "pip install", f"[{extra}]"
    )


def test_where_finds_what_is_shipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "datasets/d4rl_hdf5\n" in trackway_prints("where")
    assert read_config(trackway_prints("where", "configs/tseq/paper.py").strip())["steps"] == 20_000
    with pytest.raises(TrackwayError, match="ships no"):
        trackway_prints("where", "datasets/nope")


def test_trackway_runs_each_module_with_the_flags_of_its_python_form():
    assert set(TRAINERS) == set(CONFIG_CLASSES)
    assert all(trainer in help_of("pipelines.cli", "train") for trainer in ("bc", "ppo"))
    for module, command in (("bc", "train bc"), ("evaluate", "evaluate"), ("record", "record")):
        ours, python = help_of("pipelines.cli", *command.split()), help_of(f"train.{module}")
        assert ours.startswith(f"usage: trackway {command} ")
        assert ours.partition("\n\n")[2] == python.partition("\n\n")[2]
    assert_one_line_error(run("trackway", "train", "cb", check=False), "'cb'", "'bc'")
