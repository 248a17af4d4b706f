"""Damage to a run is noticed, and costs no more than it must."""

import json
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from upath import UPath

import trackway
from tests.support import assert_same, demo, make_dataset
from tests.support.training import metric, train
from trackway import TrackwayError, buckets, checkpoints
from trackway.policies.weights import restore_tree
from train import evaluate
from train.runs.resuming import newest_whole


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return {"d": make_dataset(tmp_path_factory.mktemp("damage") / "d", [demo(40)])}


@pytest.fixture(scope="module")
def original(datasets, tmp_path_factory):
    """A run with checkpoints at 10, 20 and 30, and its last weights."""
    folder = tmp_path_factory.mktemp("damage") / "run"
    return folder, train(folder, datasets, save_freq=10)


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(bytes(content))


def drop_checksums(checkpoint):
    """As release 0.1.0 saved it."""
    (checkpoint / "checksums.json").unlink()
    saved = json.loads((checkpoint / "policy.json").read_text())
    del saved["has_checksums"]
    (checkpoint / "policy.json").write_text(json.dumps(saved))


@pytest.mark.parametrize("damage", [flip, Path.unlink])
def test_damage_to_any_file_of_a_checkpoint_is_noticed(run, damage):
    newest, earlier = run / "checkpoints/30", run / "checkpoints/20"
    names = buckets.files_under(newest)
    assert len(names) > 12
    # Without this one the others are still sound, as in a checkpoint of release 0.1.0.
    for name in names if damage is flip else set(names) - {"checksums.json"}:
        content = (newest / name).read_bytes()
        damage(newest / name)
        assert newest_whole(run, [newest, earlier]).checkpoint == earlier, name
        if name.split("/")[0] in ("train_state", "progress.json", "config.json"):
            assert checkpoints.verify_checksums(newest, checkpoints.POLICY_PARTS)
        else:
            with pytest.raises(TrackwayError, match=r"before it is .*checkpoints/20"):
                trackway.load_policy(run)
        (newest / name).write_bytes(content)
    assert newest_whole(run, [newest, earlier]).checkpoint == newest


@pytest.mark.parametrize("in_bucket", [False, True])
@pytest.mark.parametrize("has_checksums", [True, False])
def test_resuming_goes_back_to_the_newest_whole_checkpoint(
    run, original, datasets, in_bucket, has_checksums, caplog
):
    for checkpoint in () if has_checksums else checkpoints.list_checkpoints(run):
        drop_checksums(checkpoint)
    for path in [*run.glob("checkpoints/30/**/*"), *run.glob("checkpoints/20/train_state/**/d/*")]:
        if path.is_file():
            path.write_bytes(b"")
    if in_bucket:
        buckets.upload(run, bucket := UPath(f"memory://{run.parent.name}/lr[0.1]"), "")
        run = bucket
    assert_same(train(run, datasets, save_freq=10, keep_checkpoints=2), original[1])
    for step in (20, 30):
        assert (
            f"Checkpoint {step} of {run} is damaged, so the run goes back to step 10" in caplog.text
        )
    kept = sorted(path.name for path in (run / "checkpoints").iterdir())
    assert kept == ["20", "20.damaged", "30", "30.damaged"]
    assert metric(run, "loss") == metric(original[0], "loss")
    assert_same(trackway.load_policy(str(run)).params, original[1])


def test_a_run_with_no_whole_checkpoint_is_refused_and_left_alone(run, datasets):
    for checkpoint in checkpoints.list_checkpoints(run):
        flip(checkpoint / "probe.npz")
    before = buckets.files_under(run)
    with pytest.raises(TrackwayError, match=r"Every checkpoint .* is damaged.*probe\.npz"):
        train(run, datasets, save_freq=10)
    assert buckets.files_under(run) == before


def test_damaged_logs_do_not_stop_a_run(run, original, datasets, caplog):
    shutil.rmtree(run / "checkpoints/30")
    lines = (run / "metrics.csv").read_text().splitlines(keepends=True)
    (run / "metrics.csv").write_text("".join([*lines[:5], "\0\0\0,\0\n", *lines[6:]]))
    for name in ("starts.json", "eval.json", "config.json", "dataset_statistics.json"):
        (run / name).write_bytes(b"")
    assert_same(train(run, datasets, save_freq=10, eval_freq=10), original[1])
    assert [step for step, _ in metric(run, "loss")] == [n for n in range(1, 31) if n != 5]
    assert "metrics.csv is damaged" in caplog.text and "starts.json is damaged" in caplog.text


def test_a_policy_needs_no_training_state_and_ignores_a_users_folders(run, original):
    shutil.rmtree(run / "checkpoints/30/train_state")
    for name in ("params", "checkpoints/best", "checkpoints/30/notes"):
        (run / name).mkdir()
    assert_same(trackway.load_policy(run).params, original[1])


@pytest.mark.parametrize("name", ["lr[0.001]", "a*b?c", "é %20#"])
def test_a_runs_name_is_only_a_name(datasets, original, tmp_path, name):
    train(tmp_path / name, datasets, save_freq=10)
    shutil.rmtree(tmp_path / name / "checkpoints/30")
    train(tmp_path / name, datasets, save_freq=10)
    assert_same(trackway.load_policy(tmp_path / name).params, original[1])


def test_arrays_that_the_release_saved_under_brackets_are_read(tmp_path):
    tree, folder = {"a": np.arange(5.0), "b": np.ones((300, 300))}, tmp_path / "lr[1]/params"
    ocp.Checkpointer(ocp.StandardCheckpointHandler()).save(folder, tree)
    assert_same(restore_tree(folder, tree), tree)


def test_a_damaged_version_number_is_damage_and_lost_checksums_are_warned_of(run, caplog):
    newest, earlier = run / "checkpoints/30", run / "checkpoints/20"
    path = newest / "checksums.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 3'))
    assert newest_whole(run, [newest, earlier]).checkpoint == earlier
    with pytest.raises(TrackwayError, match=r"before it is .*checkpoints/20"):
        evaluate.main([str(run)])
    path.unlink()
    trackway.load_policy(run)
    assert "checksums.json is missing" in caplog.text


class Shift:
    _AMOUNT = 0.0

    def __call__(self, trajectory):
        return trajectory | {"action": trajectory["action"] + self._AMOUNT}


def jittered(trajectory):
    import tensorflow as tf

    return trajectory | {"action": trajectory["action"] + tf.random.normal(())}


@pytest.mark.long
def test_a_stream_run_resumes_on_the_same_data_alone(datasets, tmp_path, monkeypatch):
    def start(name, steps, path=datasets["d"], transform=None):
        dataset = {"path": path, "transform": transform or Shift()}
        train(tmp_path / name, {"d": dataset}, {"feed": "stream"}, steps=steps)

    start("run", 1)
    start("run", 2, shutil.copytree(datasets["d"], tmp_path / "copy", copy_function=shutil.copy))
    monkeypatch.setattr(Shift, "_AMOUNT", 100.0)
    with pytest.raises(TrackwayError, match="'d' has changed"):
        start("run", 3)
    for steps in (1, 2):
        start("random", steps, transform=jittered)
    assert (tmp_path / "random/checkpoints/2").is_dir()
