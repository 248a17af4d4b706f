"""One pipeline on every runner, with a user's own reader, and with remote paths."""

import re

import fsspec
import pytest

from pipelines.sources.formats import shipped_formats
from tests.support import convert, demo, read_episodes, run, write_demos
from tests.support.recordings import BUILDER, READER, write_recordings
from tests.support.samples import SAMPLES, SETTINGS
from trackway import TrackwayError


def assert_recordings(folder, count, jpegs):
    episodes = read_episodes(folder, decode_images=False)
    assert [e["observation/joints"].tolist() for e in episodes] == [
        [[n, t] for t in range(3)] for n in range(count)
    ]
    assert all(e["observation/wrist"].tolist() == jpegs for e in episodes)
    assert all(e["is_terminal"][-1] and e["language_instruction"][0] == b"wave" for e in episodes)


@pytest.mark.long
def test_the_documented_reader_runs_in_worker_processes_started_elsewhere(tmp_path):
    jpegs = write_recordings(tmp_path / "raw", 6)
    for folder in ("teleop", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "teleop/witness.py").write_text(
        f"import os, pathlib\npathlib.Path({str(tmp_path)!r}, f'{{os.getpid()}}.pid').touch()"
    )
    (tmp_path / "teleop/reader.py").write_text("from . import witness\n" + READER)
    (tmp_path / "elsewhere/pipelines.py").write_text("raise SystemExit('the wrong module')")
    run(
        *(
            "trackway",
            "convert",
            "../raw",
            "../out",
            "--format",
            "../teleop",
            "--config.shard_bytes=1",
        ),
        *("--", "--direct_running_mode=multi_processing", "--direct_num_workers=2"),
        cwd=tmp_path / "elsewhere",
    )
    assert len(list(tmp_path.glob("*.pid"))) == 3
    assert_recordings(tmp_path / "out", 6, jpegs)


@pytest.mark.long
def test_worker_processes_print_none_of_beams_logs_where_its_gcp_packages_are_absent(tmp_path):
    write_demos(tmp_path / "demos.hdf5", [demo(5, seed) for seed in range(4)])
    (tmp_path / "apitools.py").write_text("raise ImportError")
    printed = run(
        *(
            "trackway",
            "convert",
            tmp_path / "demos.hdf5",
            tmp_path / "out",
            "--config.shard_bytes=1",
        ),
        *("--", "--direct_running_mode=multi_processing", "--direct_num_workers=2"),
        env={"PYTHONPATH": str(tmp_path)},
    )
    assert "4 episodes" in printed.stdout
    assert not re.search("INFO|WARNING", printed.stderr), printed.stderr


@pytest.mark.long
def test_the_documented_builder_runs_under_tfds_build(tmp_path):
    jpegs = write_recordings(tmp_path / "raw", 2)
    (tmp_path / "teleop").mkdir()
    (tmp_path / "teleop/reader.py").write_text(READER)
    (tmp_path / "teleop/teleop_dataset_builder.py").write_text(BUILDER)
    run("tfds", "build", "teleop/", "--manual_dir", "raw", "--data_dir", "tfds", cwd=tmp_path)
    assert_recordings(tmp_path / "tfds/teleop/default/1.0.0", 2, jpegs)


@pytest.mark.parametrize(
    ("prelude", "message"),
    [
        ("import my_helpers", "from . import name"),
        ("open(__file__ + '.txt')", "only the .py files"),
    ],
)
def test_a_reader_that_needs_its_surroundings_fails_before_submission(tmp_path, prelude, message):
    write_recordings(tmp_path / "raw", 1)
    (tmp_path / "my_helpers.py").touch()
    (tmp_path / "teleop.py.txt").touch()
    (tmp_path / "teleop.py").write_text(f"{prelude}\n{READER}")
    with pytest.raises(TrackwayError, match=message):
        convert(tmp_path / "raw", tmp_path / "out", format=tmp_path / "teleop.py")
    assert not (tmp_path / "out").exists()


def test_a_bug_in_a_reader_is_located_and_an_edited_reader_is_checked(tmp_path):
    write_recordings(tmp_path / "raw", 2)
    arguments, reader = (tmp_path / "raw", tmp_path / "out"), tmp_path / "teleop.py"
    reader.write_text(READER.replace('log["task"]', 'log["tsak"]'))
    with pytest.raises(
        TrackwayError, match=r"take0\.json.*'teleop' failed at line \d+ \(KeyError: 'tsak'"
    ):
        convert(*arguments, format=reader)
    for comment in ("", "# harmless\n"):
        reader.write_text(comment + READER)
        assert convert(*arguments, format=reader)["counts"]["written"] == 2
    reader.write_text(READER.replace("action=np", "action=2 * np"))
    with pytest.raises(TrackwayError, match="has changed"):
        convert(*arguments, format=reader)
    reader.write_text(READER.replace("in pictures)", "in pictures[:1] + pictures[:0:-1])"))
    with pytest.raises(TrackwayError, match="reader has changed"):  # in its later frames alone
        convert(*arguments, format=reader)


@pytest.mark.long
def test_a_dask_cluster_on_loopback(tmp_path):
    from distributed import LocalCluster

    jpegs = write_recordings(tmp_path / "raw", 6)
    (tmp_path / "teleop.py").write_text(READER)
    addresses = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **addresses) as cluster:
        run(
            *(
                "trackway",
                "convert",
                tmp_path / "raw",
                tmp_path / "out",
                "--format",
                tmp_path / "teleop.py",
            ),
            *(
                "--config.shard_bytes=1",
                "--",
                "--runner=apache_beam.runners.dask.dask_runner.DaskRunner",
            ),
            f"--dask_client_address={cluster.scheduler_address}",
        )
        assert cluster.scheduler.n_tasks > 0
    assert_recordings(tmp_path / "out", 6, jpegs)


@pytest.mark.long
@pytest.mark.parametrize("name", shipped_formats())
def test_sources_and_output_may_be_remote(tmp_path, name):
    """An in-memory file system stands in for a bucket: no local file call can reach it."""
    (tmp_path / "raw").mkdir()
    SAMPLES[name](tmp_path / "raw")
    convert(tmp_path / "raw", tmp_path / "local", **SETTINGS.get(name, {}))
    bucket, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    bucket.put(str(tmp_path / "raw"), f"{root}/raw", recursive=True)
    for _ in range(2):
        convert(f"memory:/{root}/raw", f"memory:/{root}/out", **SETTINGS.get(name, {}))
    shards = sorted(path.name for path in (tmp_path / "local").glob("*.tfrecord-*"))
    for file in (*shards, "statistics.json", "dataset_info.json", "features.json"):
        assert bucket.cat(f"{root}/out/{file}") == (tmp_path / "local" / file).read_bytes()
    assert shards and bucket.exists(f"{root}/out/index-train.zip")


@pytest.mark.long
def test_a_worker_process_that_dies_ends_the_command_with_a_remedy(tmp_path):
    jpegs = write_recordings(tmp_path / "raw", 6)
    # The launcher previews only the first five.
    die = "if self.path.stem == 'take5' and os.environ.get('DIE'): os.kill(os.getpid(), 9)\n        log ="
    (tmp_path / "teleop.py").write_text("import os\n" + READER.replace("log =", die))
    command = (
        "trackway",
        "convert",
        "raw",
        "out",
        "--format",
        "teleop.py",
        "--config.shard_bytes=1",
    )
    processes = ("--", "--direct_running_mode=multi_processing", "--direct_num_workers=2")
    result = run(*command, *processes, cwd=tmp_path, env={"DIE": "1"}, check=False)
    assert result.returncode == 1 and "error: A worker process died" in result.stderr
    run(*command, cwd=tmp_path)
    assert_recordings(tmp_path / "out", 6, jpegs)
