"""What each format version wrote must open, whole, in this one. Never edit those files to pass."""

import dataclasses
import importlib
import json
import os
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import trackway
from tests.stored import batch_digests, write
from tests.support import assert_same, convert, read_episodes
from tests.support.commands import inspect
from tests.support.training import CONFIG_CLASSES
from trackway import TrackwayError
from trackway.checkpoints import list_checkpoints, write_checksums
from trackway.config import parse
from trackway.files import read_json

VERSIONS = sorted(Path(__file__).parent.glob("v*/"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch, cache):
    """Works in a copy, whose shards have their first times again, so that their indexes are used."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    for index in Path().glob("*/index-*.zip"):
        for shard in json.loads(zipfile.ZipFile(index).read("index.json"))["shards"]:
            os.utime(index.parent / shard["name"], ns=(shard["modified"],) * 2)
    return read_json(Path("expected.json"))


def test_the_dataset_loads_by_its_own_index_and_statistics(expected, cache):
    index = Path("corridor/index-train.zip").stat().st_mtime_ns
    batch = trackway.load(write.DATA | {"n_action": 2, "scales": [1, 2]}).batch(5)
    assert_same(batch, expected["batch"], 1e-6)
    assert Path("corridor/index-train.zip").stat().st_mtime_ns == index and not cache.exists()
    assert inspect("corridor", "--verify")["verified"] == {"records": 4, "indexes": 2}


@pytest.mark.parametrize("name", batch_digests.CONFIGS)
@pytest.mark.parametrize("expected", VERSIONS[:1], indirect=True)
def test_batches_are_those_of_the_release_bit_for_bit(expected, name):
    assert batch_digests.digest(name) == read_json(VERSIONS[0].parent / "batches-0.1.0.json")[name]


@pytest.mark.parametrize("expected", VERSIONS[3:], indirect=True)
def test_the_dataset_keeps_its_rate_names_and_timestamps(expected):
    report = inspect("corridor")
    assert (report["fps"], report["names"]) == (10, {"action": ["push"]})
    times = read_episodes("corridor")[0]["timestamp"]
    np.testing.assert_array_equal(times, [0, 0.1, 0.2, 0.3, 0.4, 0.5, np.nan])


@pytest.mark.parametrize("expected", VERSIONS[:1], indirect=True)
def test_edits_of_format_1_still_know_their_dataset(expected):
    dataset = {"path": "corridor", "edits": VERSIONS[0].parent / "edits-1.json", "labels": "slow"}
    batch = trackway.load({"datasets": {"d": dataset}, "language": True}).batch(0)
    assert set(batch["step_id"]) == {1, 2, 3}
    assert set(batch["language_instruction"]) == {"avance à droite"}


def test_a_processor_acts_as_it_did(expected):
    for folder in ("runs/bc", *Path().glob("processor")):
        processor = trackway.load_processor(folder)
        inputs = processor.preprocess(write.observation(processor, 0))
        commands = processor.postprocess(np.ones((1, 1)))
        state, action = (processor.statistics[key] for key in ("observation/state", "action"))
        np.testing.assert_allclose(inputs["state"], -state["mean"][0] / state["std"][0], 1e-6)
        np.testing.assert_allclose(commands, action["mean"][0] + action["std"][0], 1e-6)


def test_the_dataset_takes_in_a_new_episode(expected):
    with h5py.File("corridor.hdf5", "a") as file:
        file.copy("data/demo_0", "data/demo_4")
        moves = [file[f"data/demo_{number}/actions"][:] for number in range(5)]
    convert("corridor.hdf5", "corridor", **read_json(Path("corridor/manifest.json"))["settings"])
    np.testing.assert_array_equal([own["action"][:-1] for own in read_episodes("corridor")], moves)


@pytest.mark.parametrize("trainer", write.RUNS)
def test_each_checkpoint_acts_as_it_did(expected, trainer):
    np.testing.assert_allclose(
        write.actions(f"runs/{trainer}"), expected["actions"][trainer], atol=1e-3
    )


@pytest.mark.parametrize(
    ("expected", "trainer"),
    [
        pytest.param(
            version, trainer, id=f"{version.name}-{trainer}", marks=[pytest.mark.long] * is_long
        )
        for version in VERSIONS
        for trainer in write.RUNS
        for is_long in [trainer != "bc"]
    ],
    indirect=["expected"],
)
def test_each_run_resumes_and_leaves_its_learning_curves(expected, trainer):
    run = Path("runs", trainer)
    (checkpoint,) = list_checkpoints(run)
    config = dataclasses.replace(
        parse(CONFIG_CLASSES[trainer], read_json(run / "config.json")), curves=True
    )
    importlib.import_module(f"train.{trainer}").train(config, run)
    assert [start["step"] for start in read_json(run / "starts.json")["starts"]] == [
        int(checkpoint.name)
    ]
    assert int(list_checkpoints(run)[-1].name) >= config.total_steps
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")


def as_if_saved_so(path):
    if (path.parent / "checksums.json").exists():
        write_checksums(path.parent)


def open_run(folder):
    from train.runs.run import Run

    return Run(folder, parse(CONFIG_CLASSES["bc"], read_json(folder / "config.json")))


def test_a_setting_added_since_resumes_at_its_default_alone(expected):
    run = Path("runs/bc")
    saved = read_json(path := run / "checkpoints/2/config.json")
    del saved["precision"], saved["data"]["datasets"]["corridor"]["min_length"], saved["optimizer"]
    path.write_text(json.dumps(saved))
    as_if_saved_so(path)
    assert open_run(run).start_step == 2
    (run / "config.json").write_text(json.dumps(saved | {"precision": "bfloat16"}))
    with pytest.raises(TrackwayError, match="precision=float32"):
        open_run(run)


def load_data():
    trackway.load(write.DATA)


@pytest.mark.parametrize(
    ("name", "opener"),
    [
        ("corridor/index-train.zip", load_data),
        ("corridor/statistics.json", load_data),
        ("corridor/manifest.json", load_data),
        ("corridor/manifest.json", lambda: inspect("corridor")),
        ("corridor/receipts/plan.json", lambda: convert("corridor.hdf5", "corridor")),
        ("runs/bc/checkpoints/2/policy.json", lambda: trackway.load_policy("runs/bc")),
        ("runs/bc/checkpoints/2/dataset_statistics.json", lambda: trackway.load_policy("runs/bc")),
        ("runs/bc/checkpoints/2/progress.json", lambda: open_run(Path("runs/bc"))),
    ],
)
def test_a_newer_version_is_refused_and_left_as_it_is(expected, name, opener):
    path, newer = Path(name), json.dumps({"format_version": 99, "all the rest": "has changed"})
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("index.json", newer)
    else:
        path.write_text(newer)
        as_if_saved_so(path)
    before = {own: own.read_bytes() for own in Path().rglob("*") if own.is_file()}
    with pytest.raises(TrackwayError, match=f"{path.name} has format version 99.*Upgrade Trackway"):
        opener()
    assert {own: own.read_bytes() for own in Path().rglob("*") if own.is_file()} == before
