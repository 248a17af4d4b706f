"""Every command in the docs, given to the parser of its own program and stopped there."""

import argparse
import contextlib
import importlib.util
import itertools
import re
import runpy
import sys
import tomllib
from unittest import mock

import pytest
from packaging.requirements import Requirement

import trackway
from benchmarks import tracking_brax
from pipelines import cli
from tests.support import ROOT, run
from tests.support.pages import PAGES, blocks, words_of
from tests.support.training import CONFIG_CLASSES
from train.common.cli import parse_command, parse_flags

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# By test_docs.py, and by tests/pytorch in an environment that has PyTorch.
RUN_ELSEWHERE = re.compile(r"^(ls|cat) |examples/\w+_torch.py")


class Parsed(BaseException):
    """Ends a program once it has accepted its arguments."""


@contextlib.contextmanager
def until_parsed():
    """The program must reach `parse_args`, which exits on any mistake."""
    parse_args = argparse.ArgumentParser.parse_args

    def stop(*args, **kwargs):
        raise Parsed(parse_args(*args, **kwargs))

    stopping = mock.patch.object(argparse.ArgumentParser, "parse_args", stop)
    with stopping, pytest.raises((Parsed, SystemExit)) as ended:
        yield
    assert ended.type is Parsed or ended.value.code == 0


def with_numbers(words):
    return ["1" if word == "N" else word for word in words]


def check_trackway(words):
    if words[0] != "train":
        with until_parsed():
            cli.run(with_numbers(words))
    elif {"my_parts.py", "--init"} & set(words):  # Only the tests that run the page make these.
        parse_flags(words[1], words[2:])
    else:
        parse_command(words[1], CONFIG_CLASSES[words[1]], words[2:])


def check_python(words):
    if words[0] == "-c":
        run("python", *words)
    elif words[0] != "-m":
        check_script(words)
    elif (name := words[1].removeprefix("train.")) in CONFIG_CLASSES:
        check_trackway(["train", name, *words[2:]])
    elif words[1] == "benchmarks.tracking":
        check_trackway(["train", "ppo", *words[2:]])
    elif words[1] == "benchmarks.tracking_brax":
        check_trackway(["train", "ppo", *tracking_brax.parse_arguments(words[2:])[1]])
    else:
        spec = importlib.util.find_spec(words[1])
        if spec.submodule_search_locations:
            spec = importlib.util.find_spec(f"{words[1]}.__main__")
        check_script([spec.origin, *words[2:]])


def check_script(words):
    path = ROOT / words[0]
    assert re.search(r"Parser\(", path.read_text()), f"{words[0]} would run in full"
    with mock.patch.object(sys, "argv", with_numbers(words)), until_parsed():
        runpy.run_path(str(path), run_name="__main__")


def check_tfds(words):
    from tensorflow_datasets.scripts.cli import main

    main._parse_flags(["tfds", *words])
    assert not words[1].startswith("datasets/") or (ROOT / words[1]).is_dir()


def check_pip(words):
    run("python", "-m", "pip", *words, "--help")  # It reads the flags before this one, and stops.
    for before, target in itertools.pairwise(words):
        if before == "--constraint":
            assert (ROOT / target).is_file()
        if target.startswith("-"):
            continue
        if wheel := re.match(r"trackway-([\d.]+)-py3-none-any\.whl", target):
            assert wheel[1] == trackway.__version__
        package = Requirement(re.sub(r"^(\.|\S+\.whl)", "trackway", target))
        assert package.name != "trackway" or package.extras <= set(PROJECT["optional-dependencies"])


def check_make(words):
    makefile = (ROOT / "Makefile").read_text()
    for word in words:
        name, is_variable, _ = word.partition("=")
        assert f"\n{name} ?=" in f"\n{makefile}" if is_variable else f"\n{name}:" in makefile


def check_docker(words):
    """Docker itself is not needed, so only what the command says of our image is checked."""
    if words[0] == "build":
        dockerfile = (ROOT / words[words.index("-f") + 1]).read_text()
        names = re.findall(r"--build-arg (\w+)=", " ".join(words))
        assert all(f"ARG {name}=" in dockerfile for name in names)


def check_srun(words):
    """Slurm itself is not needed, so only the command that it starts is checked."""
    check(words[words.index("trackway") :])


def check_ssh(words):
    with mock.patch("pipelines.commands.view.run") as view:
        cli.run(["view", "DATASET"])
    assert words[words.index("-L") + 1].endswith(f":127.0.0.1:{view.call_args[0][0].port}")


def check_source(words):
    assert words == [".venv/bin/activate"] and "VENV ?= .venv\n" in (ROOT / "Makefile").read_text()


CHECKS = {
    name.removeprefix("check_"): function
    for name, function in globals().items()
    if name.startswith("check_") and name != "check_script"
}


def check(words):
    while "=" in words[0]:  # a variable of the environment
        words = words[1:]
    assert words[0] in CHECKS, (
        f"Add a check of `{words[0]}`, or fence the block if it is no command"
    )
    CHECKS[words[0]](words[1:])


def commands(page):
    """Those that stand alone, and those in a sentence that are whole."""
    text = re.sub(r"```.*?```", "", (ROOT / page).read_text(), flags=re.S)
    yield from (text for language, text in blocks(page) if language == "shell")
    spans = re.findall(r"`([^`]*)`", text)
    yield from filter(re.compile(r"make \S|pip install [^-]|python -m \S+ ").match, spans)


# test_tutorial.py runs the first page.
@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/tutorial.md"])
def test_every_command_is_accepted_by_its_program(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in commands(page):
        if not RUN_ELSEWHERE.search(command):
            print(command)
            # As local paths: opening a bucket's would look for credentials.
            check(words_of(re.sub(r"\b(gs|s3)://", "", command)))


def test_the_makefiles_commands_are_accepted_by_their_programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    makefile = (ROOT / "Makefile").read_text()
    recipes = re.findall(r"^\t\$\(BIN\)/(trackway .*|python -m benchmarks.*)", makefile, re.M)
    assert any("--name demo" in recipe for recipe in recipes)
    for recipe in recipes:
        check(words_of(recipe))


@pytest.mark.parametrize("page", PAGES)
def test_a_flag_that_a_sentence_gives_to_a_command_is_in_its_help(page, capsys):
    for command in re.findall(r"`trackway (\w[^`]*)`", (ROOT / page).read_text()):
        words = command.split()
        name = words[:2] if words[0] == "train" and words[1:2] and words[1].islower() else words[:1]
        with pytest.raises(SystemExit) as ended:
            cli.run([*name, "--help"])
        flags = re.findall(r"--\w[\w-]*(?![\w.-])", command.split(" -- ")[0])
        known = re.findall(r"--[\w-]+", capsys.readouterr().out)
        assert ended.value.code == 0 and set(flags) <= set(known), command


@pytest.mark.parametrize(
    "command",
    [
        "trackway inspect data --htm page.html",
        "trackway export data",
        "trackway train bc --data data --config.stepz=1",
        "srun trackway train bc --data data --cordinator auto",
        "python -m benchmarks.learning no_such_experiment",
        "python examples/mirror_pusht.py one.zarr",
        "tfds build datasets/d4rl_hdf5 --manual_folder RAW",
        "pip install '.[everything]'",
        "pip install --no-dependences .",
        "make no-such-target",
        "docker build -f docker/worker.Dockerfile --build-arg PYTHON=3.12 .",
        "ssh -L 1:127.0.0.1:1 server",
        "rsync a b",
    ],
)
def test_a_wrong_command_is_caught(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((AssertionError, SystemExit, trackway.TrackwayError)):
        check(words_of(command))
