"""The public names: listed, documented, and with examples that run."""

import doctest
import importlib
import importlib.metadata
import re

import pytest

import trackway
from docs.tools import api_page, commands_page
from tests.support import convert, demo, run, smooth_frames, write_demos
from tests.support.open_x import write_open_x
from tests.support.training import train
from trackway import registry

PACKAGES = ["trackway", "pipelines"]
PACKAGES += [f"pipelines.{name}" for name in ("conversion", "export", "indexing", "sources")]


@pytest.fixture(params=api_page.GUIDES)
def name(request):
    return api_page.public_names()[request.param]


def docstring(name):
    return name.source.docstring.value if name.source.docstring else ""


def described(name, *kinds):
    """What its docstring lists in sections of these kinds."""
    sections = (section for section in name.sections if section.kind.value in kinds)
    return {item.name for section in sections for item in section.value if item.description}


def members(name):
    """griffe misses the attributes that a tuple assignment sets."""
    own = re.findall(r"\bself\.([a-z]\w*)", name.source.source) if name.source.is_class else []
    in_examples = re.findall(r"\bself\.(\w+)", docstring(name))
    return {member.source.name for member in name.members} | (set(own) - set(in_examples))


def test_the_version_is_the_installed_one():
    assert trackway.__version__ == importlib.metadata.version("trackway")
    assert run("trackway", "--version").stdout == f"trackway {trackway.__version__}\n"


@pytest.mark.parametrize("package", PACKAGES)
def test_the_api_page_has_every_name_that_a_package_exports(package):
    exported = {f"{package}.{name}" for name in importlib.import_module(package).__all__}
    listed = {path for path in api_page.GUIDES if path.rpartition(".")[0] == package}
    assert listed == exported, "Bring TASKS in docs/tools/api_page.py up to date."


def test_the_commands_page_has_every_command():
    commands = commands_page.parser_of("")._actions[-1].choices
    assert {command.split()[0] for command in commands_page.GUIDES} == set(commands)


@pytest.mark.parametrize("tool", [api_page, commands_page], ids=["api", "commands"])
def test_the_generated_page_is_current(tool):
    is_current = tool.PAGE.read_text() == tool.render()
    assert is_current, f"docs/{tool.PAGE.name} is out of date. Run `make reference`."


def test_docstrings_describe_every_argument_attribute_and_result(name):
    attributes = members(name) - {m.source.name for m in name.members if m.source.docstring}
    arguments = {parameter.name for parameter in name.parameters}
    assert described(name, "parameters", "attributes") == arguments | attributes
    for function in (part for part in (name, *name.members) if part.source.is_function):
        if docstring(function).startswith(f"As `ShardStore.{function.source.name}`."):
            continue
        arguments = {parameter.name for parameter in function.parameters}
        assert docstring(function) and described(function, "parameters") == arguments, function.path
        has_result = str(function.source.returns) != "None"
        assert bool(described(function, "returns", "yields")) == has_result, function.path


def test_examples_use_every_method_and_attribute(name):
    """A constructor's arguments are left out, since a class may have dozens of settings."""
    examples = doctest.DocTestParser().get_examples(
        "\n\n".join(map(docstring, [name, *name.members]))
    )
    code = "".join(example.source for example in examples)
    used = set(re.findall(r"(?:\.|\bdef |\bclass |^    (?=\w+ =))(\w+)", code, re.M))
    assert members(name) - {parameter.name for parameter in name.parameters} <= used


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The files that the opening of docs/api.md describes."""
    root = tmp_path_factory.mktemp("examples")
    episodes = [demo(20, seed, wrist=smooth_frames(20, (32, 32), seed)) for seed in range(10)]
    convert(
        write_demos(root / "demos.hdf5", episodes), root / "data/demos", fps=20, val_fraction=0.2
    )
    datasets = {"demos": str(root / "data/demos")}
    train(root / "runs/first", datasets, {"n_obs": 2, "n_action": 4}, steps=1)
    write_open_x(root / "data/open_x", ["kuka", "taco_play"])
    return root


@pytest.fixture
def _own_registries():
    """The kinds that an example registers must not reach other tests."""
    yield
    for kinds in (registry.ENCODERS, registry.HEADS, registry.NETWORKS, registry.GOAL_SAMPLERS):
        for kind in [k for k, entry in kinds._kinds.items() if entry.build.__module__ == "example"]:
            del kinds._kinds[kind]


@pytest.mark.usefixtures("_own_registries")
def test_each_name_has_an_example_that_runs(name, folder, monkeypatch, request):
    monkeypatch.chdir(folder)
    assert ">>>" in docstring(name)
    if "s3://" in docstring(name):
        request.getfixturevalue("bucket").upload(folder / "data/demos", "s3://lab/demos")
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for part in (name, *name.members):
        names = {"__name__": "example"}
        example = doctest.DocTestParser().get_doctest(docstring(part), names, part.path, None, 0)
        assert not runner.run(example).failed
