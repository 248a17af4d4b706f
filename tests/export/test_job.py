"""Repeating an export resumes it, and it never overwrites or passes off anything else."""

import contextlib
import logging
import os
import shutil
import signal

import numpy as np
import pytest

import trackway
from pipelines.export import worker
from tests.export.exporting import EDITS, contents, export, table, three_parts, write_edits
from tests.support import convert, demo, make_dataset, run
from tests.support.commands import trackway_prints
from tests.support.foreign import write_rlds
from trackway import TrackwayError
from trackway.files import exclusive

FORMATS = ["lerobot", "rlds"]
DYING = """
import os, signal
from pipelines import cli
from pipelines.export.work import Work

def die_at_the_seventh(self, number, receipt, arrays, write=Work.write_receipt, parts=[]):
    parts += [number] * bool(receipt.shards)
    if len(parts) == 7:
        os.kill(os.getpid(), signal.SIGKILL)
    write(self, number, receipt, arrays)

Work.write_receipt = die_at_the_seventh
cli.main()
"""


@pytest.fixture(scope="module")
def ten(tmp_path_factory):
    episodes = [demo(4 + n % 3, n, final=n % 2 == 0) for n in range(10)]
    return make_dataset(tmp_path_factory.mktemp("ten") / "d", episodes, fps=10, shard_bytes=1000)


@pytest.fixture
def tasks_run(monkeypatch):
    """Each is "survey", or the first episode of a part."""
    tasks, survey, write = [], worker.Worker._survey, worker.Worker._write
    monkeypatch.setattr(worker.Worker, "_survey", lambda *a: tasks.append("survey") or survey(*a))
    monkeypatch.setattr(
        worker.Worker, "_write", lambda self, p: tasks.append(p.first_episode) or write(self, p)
    )
    return tasks


def everything(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_command_selects_by_label_and_says_what_it_wrote(arm, tmp_path):
    edits = write_edits(tmp_path / "edits.json", EDITS)
    flags = "--format", "lerobot", "--edits", edits, "--labels", "good", "--exclude-labels", "slow"
    flags += "--state", "touching,state", "--exclude", "*depth", "--workers", 1
    assert trackway_prints("export", arm, tmp_path / "out", *flags).splitlines()[:3] == [
        f"{tmp_path / 'out'} (lerobot) holds train: 1 episode, 2 frames at 10 fps.",
        "Episodes: 4 left out, 1 trimmed.",
        "observation.state holds touching, state.",
    ]
    assert table(tmp_path / "out")["observation.state"] == [[1, 2, 6 + 1e-12], [0, 2, 7 + 1e-12]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format": "rlds", "video": True}, "--video is for LeRobot"),
        ({"state": "joints"}, "--state names 'joints'.*observation/state"),
        ({"exclude": "top"}, "--exclude names 'top'"),
        ({"language": "action"}, "--language names 'action'"),
        ({"splits": "test"}, "no split 'test'. Choose from: train"),
        ({"labels": "good"}, "Name it with --edits"),
        ({"labels": "god", "edits": EDITS}, "No episode has the label 'god'"),
        ({"edits": {10: {"exclude": True}}}, "edits episode 10"),
        ({"fps": 0}, "fps"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(ten, tmp_path, settings, message):
    with pytest.raises(TrackwayError, match=message):
        export(ten, tmp_path / "out", **{"format": "lerobot"} | settings)
    assert not (tmp_path / "out").exists()


def test_a_folder_that_holds_something_else_is_left_alone(ten, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("mine")
    other, link = shutil.copytree(ten, tmp_path / "other"), tmp_path / "link"
    link.symlink_to(other)
    before = everything(tmp_path)
    for out, message in (
        (other, "own folder"),
        (link / "inner", "lies in it"),
        (tmp_path, "holds files.*Export into a new folder"),
        (tmp_path / "notes/a.txt", "is a file"),
    ):
        with pytest.raises(TrackwayError, match=message):
            export(other, out, "rlds")
    with pytest.raises(TrackwayError, match="holds files"):
        export(ten, other, "rlds")
    assert everything(tmp_path) == before
    (tmp_path / "out").mkdir()
    with exclusive(tmp_path / "out"), pytest.raises(TrackwayError, match="Another process"):
        export(ten, tmp_path / "out", "rlds")


def test_another_request_for_the_same_folder_is_refused_by_its_difference(ten, tmp_path):
    out, edits = tmp_path / "out", {3: {"keep": [1, 3]}}
    export(ten, out, "lerobot", edits)
    for receipt in (out / "receipts").glob("*.npz"):  # Even so, a refusal must remove nothing.
        receipt.unlink()
    before, same = everything(out), {"dataset": ten, "format": "lerobot", "edits": edits}
    for change, message in (
        ({"edits": {3: {"keep": [1, 4]}}}, r'episode 3 had {"keep": \[1, 3\]}, and now .*\[1, 4\]'),
        ({"edits": None}, r"episode 3 had .*, and now has {}"),
        ({"format": "rlds"}, 'format="lerobot", and this asks for format="rlds"'),
        ({"fps": 10.2}, "fps=10.0, and this asks for fps=10.2"),
        ({"dataset": shutil.copytree(ten, tmp_path / "copy")}, "from another dataset"),
    ):
        with pytest.raises(TrackwayError, match=message):
            export(out=out, **same | change)
    with pytest.raises(TrackwayError, match="holds files"):
        convert(ten, out)
    assert everything(out) == before
    (out / "data/chunk-000/file-001.parquet").write_text("as LeRobot appends")
    with pytest.raises(TrackwayError, match=r"file-001\.parquet, which this export did not write"):
        export(out=out, **same)


@pytest.mark.long
def test_a_dataset_that_changed_is_not_passed_off_as_exported(tmp_path):
    dataset = make_dataset(tmp_path / "d", [demo(3)])
    export(dataset, tmp_path / "out", "rlds")
    shutil.rmtree(dataset)
    make_dataset(tmp_path / "d", [demo(3, seed=1)])
    with pytest.raises(TrackwayError, match="this dataset before it changed"):
        export(dataset, tmp_path / "out", "rlds")


@pytest.mark.long
def test_bad_episodes_are_all_named_before_any_is_written(tmp_path, caplog):
    features = dict.fromkeys(("observation", "action"), np.float32) | {"is_last": np.bool_}
    sound = {"observation": [1, 2, 3], "action": [1, 2, 0], "is_last": [0, 0, 1]}
    episodes = [sound, sound | {"observation": [1, np.nan, 3]}, sound, sound]
    folder, out = write_rlds(tmp_path, features, {"train": episodes}), tmp_path / "out"
    message = r"Episode 1: Step 1 of observation is not finite.*Episode 2: .*\[0, 4\].*which has 3"
    with pytest.raises(TrackwayError, match=message):
        export(folder, out, "rlds", {2: {"keep": [0, 4]}})
    with pytest.raises(TrackwayError, match=r"No episode .* is left"):
        export(folder, out, "rlds", {number: {"exclude": True} for number in range(4)})
    assert not out.exists()
    exported = export(folder, out, "rlds", {1: {"keep": [0, 1]}, 3: {"keep": [2, 3]}})
    assert exported.splits == {"train": {"episodes": 3, "steps": 7}}
    assert "Episode 3: No step with a real action" in caplog.text


@pytest.mark.long
def test_a_damaged_shard_is_named_and_its_new_copy_is_exported(ten, tmp_path):
    copy = shutil.copytree(ten, tmp_path / "copy")
    shard = sorted(copy.glob("*.tfrecord-*"))[-1]
    sound = shard.read_bytes()
    shard.write_bytes(sound[:50] + bytes([sound[50] ^ 1]) + sound[51:])
    with pytest.raises(TrackwayError, match=f"{shard.name} is damaged"):
        export(copy, tmp_path / "out", "lerobot")
    shard.write_bytes(sound)
    assert export(copy, tmp_path / "out", "lerobot").splits["train"]["episodes"] == 10


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS)
def test_a_killed_export_does_not_open_and_resumes(ten, tmp_path, format, tasks_run):
    out, flags = tmp_path / "out", ("--format", format, "--workers", 1, "--shard-bytes", 1)
    killed = run("python", "-c", DYING, "export", ten, out, *flags, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert not (out / "meta/info.json").exists() and not (out / "dataset_info.json").exists()
    with pytest.raises(TrackwayError):
        trackway.episodes(out) if format == "rlds" else convert(out, tmp_path / "back")
    partial = out / ("data/chunk-000" if format == "lerobot" else "") / ".left.partial"
    partial.write_text("half")
    export(ten, out, format)
    assert len(tasks_run) == 4 and "survey" not in tasks_run and not partial.exists()
    export(ten, out, format)
    assert len(tasks_run) == 4
    export(ten, tmp_path / "fresh", format, workers=4, shard_bytes=1)
    assert contents(out) == contents(tmp_path / "fresh")


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS)
def test_only_lost_and_damaged_files_are_written_again(
    ten, tmp_path, format, tasks_run, monkeypatch
):
    export(ten, out := tmp_path / "out", format, shard_bytes=1)
    before = contents(out)
    lost, flipped, touched, *_ = sorted([*out.glob("data/*/*"), *out.glob("*.tfrecord-*")])
    lost.unlink()
    flipped.write_bytes(flipped.read_bytes()[:-9] + b"x" + flipped.read_bytes()[-8:])
    for path in (flipped, touched):
        os.utime(path, (1, 1))
    with monkeypatch.context() as patch, pytest.raises(TrackwayError, match=r"No space.*Repeat"):
        patch.setattr("pipelines.conversion.worker._RETRY_DELAYS", (0,))
        patch.setattr(worker, "file_checksum", lambda _: (_ for _ in ()).throw(OSError("No space")))
        export(ten, out, format)
    assert not [*out.rglob("info.json"), *out.rglob("dataset_info.json")]
    tasks_run.clear()
    export(ten, out, format)
    assert sorted(tasks_run) == [0, 1] and contents(out) == before


@pytest.mark.long
def test_worker_processes_write_the_same_videos_as_one_thread(arm, tmp_path):
    settings = {"video": True, "shard_bytes": three_parts(arm)}
    export(arm, out := tmp_path / "out", "lerobot", EDITS, **settings)
    before = contents(out)
    shutil.rmtree(out / "videos")
    export(arm, out, "lerobot", EDITS, 2, ["--direct_running_mode=multi_processing"], **settings)
    assert contents(out) == before and sum(name.endswith(".mp4") for name in before) == 2 * 3


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS)
def test_an_export_goes_from_bucket_to_bucket(arm, bucket, tmp_path, format, tasks_run):
    dataset, edits = bucket.upload(arm), write_edits(tmp_path / "edits.json", EDITS)
    settings = {"shard_bytes": three_parts(arm)} | ({"video": True} if format == "lerobot" else {})
    export(dataset, out := f"{dataset}-{format}", format, edits, 2, **settings)
    tasks_run.clear()
    export(dataset, out, format, edits, 2, **settings)
    assert not tasks_run
    export(arm, tmp_path / "local", format, edits, **settings)
    remote, local = contents(bucket.download(out, tmp_path / "copy")), contents(tmp_path / "local")
    assert local.keys() - remote.keys() <= {"1.0.0/dataset_info.json", "1.0.0/features.json"}
    assert {name for name in remote if remote[name] != local[name]} <= {"manifest.json"}
    assert convert(out, tmp_path / "back")["counts"]["written"] == 4


@pytest.mark.long
def test_the_job_graph_for_dataflow_builds_offline_and_nothing_is_written(ten, tmp_path, caplog):
    from tests.support.dataflow import FakeDataflow
    from tests.support.offline import offline

    caplog.set_level(logging.INFO, "trackway")
    with contextlib.closing(FakeDataflow()) as service, offline(hosts=()):
        with pytest.raises(TrackwayError, match="cannot reach"):
            export(ten, tmp_path / "out", "lerobot", beam_options=service.options())
        options = [*service.options(), "--dry_run"]
        assert export(ten, tmp_path / "out", "lerobot", beam_options=options) is None
    assert "built the job graph" in caplog.text and not (tmp_path / "out").exists()


@pytest.mark.long
def test_real_bridge_episodes_come_back_from_both_formats(public_data, tmp_path):
    bridge = public_data / "bridge_dataset"
    originals = trackway.episodes(bridge, "val")
    for format in FORMATS:
        export(bridge, tmp_path / format, format, fps=5, splits="val")
        convert(tmp_path / format, tmp_path / f"{format}-back")
        copies = trackway.episodes(tmp_path / f"{format}-back", "val")
        for copy, original in zip(copies, originals, strict=True):
            for key in (
                "action",
                "observation/image_0",
                "language_instruction",
                "language_embedding",
            ):
                np.testing.assert_array_equal(copy[key][:], original[key][:], strict=True)
            assert copy.metadata["source_episode_id"] == original.metadata["episode_id"]
            assert copy.metadata["source_source_episode_id"] == original.id
