"""The public names: listed, documented, and with examples that run."""

import doctest
import importlib.metadata
import re

import pytest

import pipelines
import trackway
from tests.support import ROOT, demo, make_dataset, run
from tests.support.open_x import write_open_x
from tests.support.training import train

PUBLIC = {
    name: getattr(module, name) for module in (trackway, pipelines) for name in module.__all__
}


def test_the_api_page_lists_exactly_the_public_names():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/api.md").read_text(), re.M)
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == set(PUBLIC)
    assert all(value.__doc__ for value in PUBLIC.values())


def test_the_version_is_the_installed_one():
    assert trackway.__version__ == importlib.metadata.version("trackway")
    assert run("trackway", "--version").stdout == f"trackway {trackway.__version__}\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("examples")
    train(root / "runs/first", {"demos": make_dataset(root / "data/demos", [demo(20)])}, steps=1)
    write_open_x(root / "data/open_x", ["kuka", "taco_play"])
    return root


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>>" in PUBLIC[name].__doc__])
def test_a_docstrings_example_runs(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {"__name__": "example"}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed
