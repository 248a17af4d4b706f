"""Trackway installed outside its checkout, beside Hugging Face's `datasets`.

`make test-install` runs these. They download packages.
"""

import json
import shlex
import shutil
import subprocess

import pytest

from tests.support import ROOT, assert_one_line_error, demo, write_demos
from tests.support.installing import Environment, copy_project

STORED = ROOT / "tests/stored/v1"
BOTH_IMPORT = """
import datasets, trackway
assert datasets.Dataset.from_dict({"x": [1, 2]})[1] == {"x": 2}
assert "site-packages" in trackway.__file__
"""
VIEWS = """
import subprocess, sys, urllib.request
with subprocess.Popen(["trackway", "view", sys.argv[1], "--port", "0"], stdout=-1, text=True) as viewer:
    try:
        address = next(line for line in viewer.stdout if line.startswith("Open ")).split()[1]
        fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        for path in ("", "static/main.js", "plotly/plotly.min.js", "api/episodes/0/frames/0"):
            assert fetch(address + path).read()
    finally:
        viewer.terminate()
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    copy_project(folder)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "A copy"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


def do_the_whole_job(env):
    episodes = [demo(40, seed) for seed in range(20)]
    write_demos(
        env.folder / "raw/demos.hdf5",
        [e | {"actions": 3 * e["obs"]["state"][:, :2]} for e in episodes],
    )
    preset = "--config", "configs/bc/pointmaze.py", "--config.eval.env=None", "--config.steps=500"
    logs = [
        env.run("trackway", "convert", "raw", "data/demos", "--val-fraction", "0.2"),
        report := env.run("trackway", "inspect", "data/demos", "--json", "--html", "demos.html"),
        env.run("python", "-m", "train.bc", "--data", "data/demos", *preset),
    ]
    assert sum(own["episodes"] for own in json.loads(report.stdout)["splits"].values()) == 20
    ours = (
        "Converting",
        "Devices",
        "Training",
        "Examining",
        "Wrote",
        "demos: ",
        "runs/bc is trained",
    )
    assert [
        line
        for log in logs
        for line in log.stderr.splitlines()
        if line and not line.startswith(ours)
    ] == []
    assert (env.folder / "runs/bc/curves.png").exists()
    code = BOTH_IMPORT + "print(trackway.load_policy('runs/bc').act([0.5, -1, 0]).tolist())"
    assert json.loads(env.run("python", "-c", code).stdout) == pytest.approx([1.5, -3], abs=0.3)

    env.run("trackway", "export", "data/demos", "out", "--format", "lerobot", "--fps", "10")
    assert json.loads((env.folder / "out/meta/info.json").read_text())["total_frames"] == 800

    builder = env.run("trackway", "where", "datasets/robomimic_hdf5").stdout.strip()
    env.run("tfds", "build", builder, "--manual_dir", "raw", "--data_dir", "tfds")
    assert (
        json.loads(env.run("trackway", "inspect", "tfds/robomimic_hdf5", "--json").stdout)[
            "splits"
        ]["train"]["steps"]
        == 800
    )


def test_from_a_wheel_first_alone_and_then_with_the_extras_that_it_asks_for(repository, tmp_path):
    env = Environment(tmp_path)
    env.run("uv", "build", "--wheel", repository, "--out-dir", tmp_path)
    env.run("uv", "pip", "install", *tmp_path.glob("*.whl"), "datasets")
    installed = env.run("uv", "pip", "freeze").stdout
    assert "tensorflow" not in installed and "beam" not in installed

    stored = shutil.copytree(STORED, tmp_path / "stored")
    code = f"""{BOTH_IMPORT}
datasets = {{"d": {{"path": {str(stored / "corridor")!r}}}}}
data = trackway.load({{"datasets": datasets, "images": {{"top": [8, 8]}}}})
assert next(data.batches())["observation"]["image"]["top"].shape == (256, 1, 8, 8, 3)
print(trackway.load_policy({str(stored / "runs/tseq")!r}).act([0]).tolist())
"""
    expected = json.loads((stored / "expected.json").read_text())["actions"]["tseq"][0]
    assert json.loads(env.run("python", "-c", code).stdout) == pytest.approx(expected, abs=1e-3)
    env.run("trackway", "inspect", stored / "corridor", "--html", tmp_path / "d.html")
    env.run("trackway", "mix", "--data", stored / "corridor", "--html", tmp_path / "m.html")

    refusals = {
        "convert": ("trackway", "convert", stored / "corridor.hdf5", "out"),
        "train": ("python", "-m", "train.bc", "--data", stored / "corridor"),
        "sim": ("python", "-m", "train.record", "maze.hdf5"),
        "serve": ("trackway", "serve", stored / "runs/tseq"),
        "view": ("trackway", "view", stored / "corridor"),
    }
    results = {extra: env.run(*command, check=False) for extra, command in refusals.items()}
    for extra, result in results.items():
        assert_one_line_error(result, "is not installed", f"trackway[{extra}] @ file://")
    env.run(*shlex.split(results["view"].stderr.split("Run: ")[1]))
    env.run("python", "-c", VIEWS, stored / "corridor")
    for extra in ("convert", "train"):
        env.run(*shlex.split(results[extra].stderr.split("Run: ")[1]))
    do_the_whole_job(env)


def test_from_a_git_url(repository, tmp_path):
    env = Environment(tmp_path)
    env.run("uv", "pip", "install", "datasets")
    env.run("uv", "pip", "install", f"trackway[convert,train] @ git+{repository.as_uri()}")
    do_the_whole_job(env)
    result = env.run(
        "python", "-m", "train.evaluate", "runs/bc", "--env", "Pendulum-v1", check=False
    )
    assert_one_line_error(result, f"trackway[sim] @ git+{repository.as_uri()}@")
