"""The parts in docs/extending.md, registered from outside the package."""

import dataclasses
import json
import re

import flax.linen as nn
import numpy as np
import pytest

import trackway
from tests.support import (
    ROOT,
    assert_one_line_error,
    assert_same,
    demo,
    make_dataset,
    run,
    smooth_frames,
)
from tests.support.training import metric, train
from trackway import TrackwayError
from trackway.config import parse, to_json_data, with_later_defaults
from trackway.policies.networks.heads import RegressionHead
from trackway.registry import ENCODERS, GOAL_SAMPLERS, HEADS, NETWORKS
from train.bc import BCConfig
from train.common.cli import parse_command
from train.common.feeding import on_devices
from train.distributed.sharding import Placement

PAGE = (ROOT / "docs/extending.md").read_text()
BLOCKS = re.findall(r"^```python\n(.*?)```", PAGE, re.M | re.S)
QUICK = [
    "--config.steps=40",
    "--config.log_freq=1",
    "--config.curves=false",
    "--config.data.batch_size=16",
]
ACT = """
import numpy as np, trackway
step = {"state": [0, 1, 0], "wrist": np.zeros((48, 64, 3), "u1")}
print(trackway.load_policy("runs/mine").act(step, goal=step).tolist())
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder, with a `train.py` and other namesakes of ours that must never run."""
    root = tmp_path_factory.mktemp("project")
    (root / "my_parts.py").write_text("\n\n".join(BLOCKS[:-1]))
    episodes = [demo(20, seed, action=1, wrist=smooth_frames(20, seed=seed)) for seed in range(3)]
    for episode in episodes:
        episode["actions"] = episode["obs"]["state"][:, :1]
    make_dataset(root / "data/a", episodes)
    for name in ("train.py", "pipelines.py", "datasets.py"):
        (root / name).write_text("raise SystemExit('a script of the user ran')")
    return root


@pytest.mark.long
def test_a_users_encoder_head_and_goal_sampler_train_and_load_in_a_fresh_process(project, tmp_path):
    run(*re.search(r"^    (trackway train .*)", PAGE, re.M)[1].split(), *QUICK, cwd=project)
    losses = [loss for _, loss in metric(project / "runs/mine", "loss")]
    assert np.mean(losses[-10:]) < np.mean(losses[:10]) / 2
    saved = (project / "runs/mine/checkpoints/40/policy.json").read_text()
    network = json.loads(saved)["spec"]["network"]
    assert network["encoder"] == {"kind": "patches", "patch": 8, "width": 16}
    assert network["head"] == {"kind": "huber", "threshold": 0.5} and "my_parts" not in saved

    unknown = run("python", "-c", ACT, cwd=project, check=False).stderr
    assert re.search(
        r"no encoder 'patches'\. Known: 'conv'.*register_encoder.*trackway\.plugins", unknown
    )
    imported = run("python", "-c", f"import my_parts{ACT}", cwd=project).stdout
    (package := tmp_path / "mine-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[trackway.plugins]\nmine = my_parts\n")
    plugged = run("python", "-c", ACT, cwd=project, env={"PYTHONPATH": str(tmp_path)}).stdout
    assert imported == plugged and np.isfinite(json.loads(imported)).all()
    assert trackway.load_processor(project / "runs/mine").goal_fields.keys() == {"state", "wrist"}


@pytest.mark.long
def test_a_users_network_is_trained_evaluated_and_recorded_beside_their_train_py(project):
    (project / "my_env.py").write_text(
        "import gymnasium, pathlib\npathlib.Path('imported').touch()\n"
        "gymnasium.register('Mine-v0', gymnasium.spec('Pendulum-v1').entry_point, max_episode_steps=3)\n"
    )
    (project / "linear.py").write_text(
        "import my_parts\ndef get_config():\n"
        "    return {'eval': {'env': 'my_env:Mine-v0', 'episodes': 1, 'videos': 0}}"
    )
    flags = ["--config", "linear.py", "--data", "data/a", "--config.network=linear", *QUICK]
    run("trackway", "train", "bc", *flags, "--config.data.extra=reward", cwd=project)
    (project / "imported").unlink()

    # The saved config alone may not make a module run.
    for command in (["evaluate", "runs/bc"], ["record", "out.hdf5", "--policy", "runs/bc"]):
        refused = run("trackway", *command, "--plugin", "my_parts.py", cwd=project, check=False)
        assert_one_line_error(refused, "would run the module 'my_env'", "--plugin my_env")
    assert not (project / "imported").exists()
    plugins = ["--plugin", "my_parts", "--plugin", "my_env"]
    assert "over 1 episodes" in run("trackway", "evaluate", "runs/bc", *plugins, cwd=project).stdout
    flags = ["--policy", "runs/bc", "--env", "my_env:Mine-v0", "--episodes", "2", *plugins[:2]]
    assert "holds 2" in run("trackway", "record", "out.hdf5", *flags, cwd=project).stdout


def test_a_users_store_gives_the_usual_batches(project, monkeypatch):
    monkeypatch.chdir(project)
    exec(BLOCKS[-1], names := {"trackway": trackway})
    assert_same(names["data"].batch(3), trackway.load(names["data"].config).batch(3))


def test_the_built_in_kinds_are_registered_and_save_the_json_of_the_release():
    assert {"conv", "resnet18", "resnet34", "resnet50", "vit"} <= set(ENCODERS)
    assert {"l1", "l2", "discrete", "ddpm", "flow"} <= set(HEADS)
    assert {"bc", "planner", "skills", "intention"} <= set(NETWORKS)
    assert {"future", "final", "recorded"} <= set(GOAL_SAMPLERS)
    for path in (ROOT / "tests/stored/v1/runs").glob("*/checkpoints/*/policy.json"):
        spec = json.loads(path.read_text())["spec"]
        loaded = trackway.load_policy(path.parent).spec
        assert to_json_data(loaded) == with_later_defaults(spec, loaded)


@dataclasses.dataclass(frozen=True)
class WidthConfig:
    width: int = 3


@trackway.register_encoder("wide", WidthConfig)
class Wide(nn.Module):
    config: WidthConfig
    dtype: object


def test_an_instance_of_a_users_settings_keeps_its_kind():
    encoder = parse(BCConfig, {"network": {"encoder": WidthConfig(5)}}).network.encoder
    assert to_json_data(encoder) == {"kind": "wide", "width": 5}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"network": {"encoder": {"kind": "wide", "widht": 1}}},
            "'network.encoder.widht'. Did you mean 'width'",
        ),
        (
            {"network": {"encoder": {"kind": "wide", "width": "x"}}},
            "'network.encoder.width' cannot be 'x'",
        ),
        ({"network": {"head": "nope"}}, "network.head: There is no head 'nope'. Known: .*'l2'"),
        ({"network": "planner"}, "trained by train.tseq"),
        ({"data": {"goal": {"source": "nope"}}}, "no goal sampler 'nope'.*register_goal_sampler"),
    ],
)
def test_a_kinds_settings_are_checked(values, message):
    with pytest.raises(TrackwayError, match=message):
        parse(BCConfig, values)


def test_a_taken_name_and_unfrozen_settings_are_refused():
    with pytest.raises(TrackwayError, match="'conv' is already"):
        trackway.register_encoder("conv", WidthConfig)(Wide)
    with pytest.raises(TrackwayError, match="frozen=True"):
        trackway.register_head("mine", dataclasses.make_dataclass("Loose", []))


def test_a_kind_with_a_dot_is_a_users_and_no_built_in_one_can_take_its_name():
    for registry in (ENCODERS, HEADS, NETWORKS, GOAL_SAMPLERS):
        ours = [
            kind for kind, build in registry.items() if build.__module__.startswith("trackway.")
        ]
        assert ours and not any("." in kind for kind in ours)
    trackway.register_encoder("lab.conv", dataclasses.make_dataclass("Lab", [], frozen=True))(Wide)
    config, _ = parse_command("bc", BCConfig, ["--config.network.encoder=lab.conv"])
    assert to_json_data(config.network.encoder) == {"kind": "lab.conv"}


@dataclasses.dataclass(frozen=True)
class LayersConfig:
    widths: list[int] = dataclasses.field(default_factory=lambda: [4])


@trackway.register_head("deep", LayersConfig)
@trackway.register_head("deeper", LayersConfig)
class DeepHead(RegressionHead):
    pass


def test_a_kinds_settings_may_hold_lists_and_serve_two_kinds(project, tmp_path):
    train(tmp_path / "run", {"a": project / "data/a"}, steps=1, network={"head": "deep"})
    assert trackway.load_policy(tmp_path / "run").spec.network.head.widths == [4]
    with pytest.raises(TrackwayError, match="no head 'deep or deeper'"):
        parse(BCConfig, {"network": {"head": LayersConfig()}})


def test_a_network_setting_that_does_nothing_is_warned_of(project, tmp_path, caplog):
    train(tmp_path / "run", {"a": project / "data/a"}, steps=1, network={"head": {"bins": 7}})
    assert "`network.head.bins` does nothing" in caplog.text
    assert "`network.encoder` does nothing without `data.images`" in caplog.text


def test_an_extra_field_that_32_bits_cannot_hold_stops_training():
    for values in (np.array([1_700_000_000_021, 1]), 1.7e9 + np.arange(4) / 100):
        with pytest.raises(TrackwayError, match="32 bits cannot hold the `extra` field time"):
            on_devices({"extra": {"time": values}}, Placement())
