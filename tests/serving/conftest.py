import functools

import numpy as np
import pytest

import trackway
from tests.support import demo, make_dataset, smooth_frames
from tests.support.language import instructed_dataset, write_bert
from tests.support.training import train

FLOW = {"kind": "flow", "steps": 3, "denoiser": {"width": 8, "blocks": 1, "expansion": 1}}


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    """openpi's client would go through one that the environment names."""
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="session")
def run_of(tmp_path_factory):
    """Each kind of run, trained when it is first asked for."""
    root = tmp_path_factory.mktemp("served")

    @functools.cache
    def run_of(kind):
        data, settings = {"n_action": 4}, {"steps": 3}
        if kind == "camera":
            path = instructed_dataset(root / kind, top=smooth_frames(20, (24, 32)))
            data |= {"images": {"top": [24, 32]}, "language": True}
            settings |= {"text_encoder": {"weights": write_bert(root / "bert")}}
        elif kind == "parts":
            sources = {
                "arm": "action[0:2]",
                "grip": "action[3]",
            }  # Not every column, so it is a dict.
            path = {"path": make_dataset(root / kind, [demo(20, action=4)]), "action": sources}
            data |= {"action": list(sources)}
        elif kind == "declared":
            sources = {"arm": "state[0:2]", "grip": {"key": "state[2]", "ops": ["invert"]}}
            path = {"path": make_dataset(root / kind, [demo(20)]), "state": sources}
        elif kind == "swapped":  # Each camera is declared under the other's stored name.
            frames = {name: smooth_frames(20, (24, 32), n) for n, name in enumerate("ab")}
            path = make_dataset(root / kind, [demo(20, **frames)])
            path = {"path": path, "images": {"a": "b", "b": "a"}}
            data |= {"images": {"a": [24, 32], "b": [24, 32]}}
        elif kind == "picture":
            path = make_dataset(root / kind, [demo(20, top=smooth_frames(20, (24, 32)))])
            data |= {"images": {"top": [24, 32]}, "goal": {"fields": []}}
        elif kind == "choices":
            path = make_dataset(root / kind, [demo(20) | {"actions": np.arange(20) % 9}])
        else:
            path = make_dataset(root / kind, [demo(40)], fps=10)
        if kind == "flow":
            data, settings = {"n_action": 8, "n_obs": 2}, settings | {"network": {"head": FLOW}}
        if kind == "goal":
            data |= {"goal": {}}
        train(root / f"{kind}-run", {"d": path}, data, **settings)
        return root / f"{kind}-run"

    return run_of


@pytest.fixture(scope="session")
def policy_of(run_of):
    return functools.cache(lambda kind: trackway.load_policy(run_of(kind)))
