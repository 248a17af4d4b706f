"""A program written against a release keeps working, and only the alias table knows its old names."""

import functools
import importlib
import inspect
import pickle
import re
import tokenize

import jax
import numpy as np
import pytest

from tests.support import ROOT, run
from trackway import _aliases

LISTS = sorted((ROOT / "tests/stored").glob("api-*.txt"))


def released():
    for path in LISTS:
        for module, body in re.findall(r"^(\S+)\n((?: .*\n)*)", path.read_text(), re.M):
            yield pytest.param(module, [line.split() for line in body.splitlines()], id=module)


def new_names(function):
    """The renames that the alias table applies to a callable's keywords."""
    key = f"{function.__module__}:{function.__qualname__}"
    return _aliases.ARGUMENTS.get(key) or _aliases.MEMBERS.get(key, {})


@pytest.mark.parametrize(("path", "names"), list(released()))
def test_every_released_name_imports_and_takes_its_arguments(path, names):
    module = importlib.import_module(path)
    for name, *arguments in names:
        owner, _, member = name.partition(".")
        value = getattr(module, owner)
        if owner == "GfilePath" and member:  # Now a function, whose paths have these.
            value = value("/")
        value = getattr(value, member) if member else value
        if not arguments:
            continue
        taken = [key for key in inspect.signature(value).parameters if key not in ("self", "cls")]
        now = [new_names(value).get(word.lstrip("*"), word.lstrip("*")) for word in arguments]
        positional = [key for key, word in zip(now, arguments, strict=True) if word[0] != "*"]
        assert set(now) <= set(taken) and taken[: len(positional)] == positional, name


def test_an_old_path_is_the_very_module_in_a_fresh_process():
    code = """
import train.common.run as old, train.runs.run as new, trackway.data
from trackway.data import slots, images
from trackway.data.behaviour import *
assert old is new and new.__spec__.name == "train.runs.run"
assert slots.Slot.__name__ == "FieldSpec" and trackway.data.codec.Codec and images.decode
print(behaviour_fingerprint(None))
"""
    assert run("python", "-c", code).stdout == "a51ad9ee4c1a4600\n"
    with pytest.raises(ImportError):
        from trackway.data.fields.codec import Learning  # noqa: F401


def test_old_keywords_fields_and_pickles_work():
    from trackway.data.flags import with_data
    from trackway.data.slots import Slot
    from train.online.replay import Transitions

    assert with_data({}, given=["x"], overrides={})["data"]["datasets"] == {"x": {"path": "x"}}
    rows = Transitions(state=0, choice=1, reward=2, mask=3, next_state=4)
    assert (rows.action, rows._replace(choice=5).action) == (1, 5)
    assert pickle.loads(b"ctrackway.data.slots\nSlot\n.") is Slot


def test_a_subclass_may_override_a_method_by_its_old_name():
    from train.bc import BehaviourCloning
    from train.common.optimizer import Learning

    class Doubled(BehaviourCloning):
        def acting_params(self, state):
            return 2 * super().acting_params(state)

    learner, state = Doubled.__new__(Doubled), Learning(0, 3, None, None)
    assert learner.inference_params(state) == learner.acting_params(state) == 6


def test_a_skill_network_takes_and_gives_its_old_key():
    from trackway.policies.hierarchy import Hierarchy, HierarchyConfig

    network, keys = Hierarchy(HierarchyConfig(None, "sac"), (1, 2)), np.zeros(1, np.uint32)
    inputs = {"observation": {"state": np.zeros((1, 1, 3), "f4")}}
    apply = functools.partial(network.apply, network.init(jax.random.key(0), inputs, keys))
    outputs = apply(inputs | {"choice": np.float32([[0.25, 0.5]])}, keys)
    assert outputs["choice"].tolist() == outputs["action"][0].tolist() == [[0.25, 0.5]]
    assert apply(np.zeros((1, 3)), method="propose").mean.shape == (1, network.choice_size)


def test_no_source_but_the_alias_table_uses_an_old_or_vague_name():
    old = {
        name
        for name, home in _aliases.NAMES.items()
        if name[0].isupper() and name not in home.split(":")
    }
    old |= {
        "own",
        "wanted",
        "chosen",
        "given",
        "found",
        "facts",
        "descend",
        "acting_params",
        "propose",
    }
    paths = re.compile("|".join(rf"{re.escape(path)}\b" for path in _aliases.MODULES))
    for folder in ("trackway", "pipelines", "train", "datasets", "configs", "benchmarks"):
        for path in set((ROOT / folder).rglob("*.py")) - {ROOT / "trackway/_aliases.py"}:
            with path.open("rb") as file:
                tokens = tokenize.tokenize(file.readline)
                names = {token.string for token in tokens if token.type == tokenize.NAME}
            names -= {"Structure"} if "ctypes.Structure" in path.read_text() else set()
            assert not names & old and not paths.search(path.read_text()), path
