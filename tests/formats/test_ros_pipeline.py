"""Recordings on Beam's workers, through `tfds build`, resumed, from elsewhere and at length."""

import json
import tracemalloc

import numpy as np
import pytest
from upath import UPath

from benchmarks import bags as benchmark
from pipelines.conversion import work
from tests.support import assert_same, convert, read_episodes, run
from tests.support.bags import CONTAINERS, arm_messages, ros_format, write_bag
from tests.support.samples import SETTINGS
from trackway import TrackwayError

CUT = SETTINGS["ros_bag"] | {"options": {"max_seconds": 1}, "shard_bytes": 1}


@pytest.fixture
def raw(tmp_path):
    """Seconds 0 to 6 of the arm, two in each container."""
    for number, container in enumerate(CONTAINERS):
        messages = arm_messages(2 * number, 2 * number + 2)
        write_bag(tmp_path / "raw" / "abc"[number], container, messages)
    return tmp_path / "raw"


def assert_six_seconds(folder):
    episodes = read_episodes(folder)
    times = np.arange(60).reshape(6, 10) / 10
    assert_same([{"t": e["action"][:, 0]} for e in episodes], [{"t": t} for t in times], 1e-9)
    states = [episode["observation/joint_states"][:, 1] for episode in episodes]
    np.testing.assert_allclose(states, -times)


@pytest.mark.long
def test_tfds_build_runs_bags_on_worker_processes(raw, tmp_path):
    run(
        *("tfds", "build", "datasets/ros_bag", "--manual_dir", raw, "--data_dir", tmp_path / "out"),
        *("--config", json.dumps(CUT | {"workers": 2})),
        *("--beam_pipeline_options", "direct_running_mode=multi_processing"),
    )
    [built] = (tmp_path / "out/ros_bag").glob("*/1.0.0")
    assert_six_seconds(built)


def test_a_stopped_conversion_resumes_in_the_middle_of_a_bag(raw, tmp_path, monkeypatch):
    out, write_receipt = tmp_path / "out", work.Work.write_receipt

    def fill_up(self, *arguments):
        if len(self.finished()) == 3:
            raise OSError("No space")
        write_receipt(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(TrackwayError, match="3 tasks did not"):
        patch.setattr("pipelines.conversion.worker._RETRY_DELAYS", ())
        patch.setattr(work.Work, "write_receipt", fill_up)
        convert(raw, out, **CUT)
    receipts = {path: path.stat().st_mtime_ns for path in out.glob("receipts/*.npz")}
    convert(raw, out, workers=2, **CUT)
    assert len(receipts) == 3 and receipts == {path: path.stat().st_mtime_ns for path in receipts}
    assert_six_seconds(out)


def test_bags_are_read_from_another_file_system(raw, tmp_path):
    remote = UPath(f"memory://{tmp_path.name}")
    for path in filter(lambda path: path.is_file(), raw.rglob("*")):
        (remote / str(path.relative_to(raw))).write_bytes(path.read_bytes())
    convert(remote, tmp_path / "out", **CUT)
    assert_six_seconds(tmp_path / "out")


@pytest.mark.long
@pytest.mark.parametrize("container", CONTAINERS)
def test_the_readers_memory_does_not_grow_with_the_bag(tmp_path, container):
    from pipelines.sources.reader import Request

    def peak(name, seconds):
        folder = benchmark.write_recording(tmp_path / name, container, seconds)
        [path] = (p for p in folder.rglob("take.*") if p.is_file())
        request = Request((*benchmark.STATES, *benchmark.CAMERAS), ("/command",), fps=30)
        tracemalloc.start()
        with ros_format().open(path, {"max_seconds": 5}, request) as reader:
            for entry in reader.entries():
                frames = reader.read(entry.name).observation["top_compressed"]
                assert sum(1 for _ in frames.read()) == entry.steps
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak("warm", 1)
    # The longer one has 68,000 more messages, in 135 MB.
    assert peak("long", 100) - peak("short", 10) < 500_000


@pytest.mark.long
def test_the_benchmark_runs(monkeypatch, capsys):
    for name, value in {"SECONDS": 2, "RECORDINGS_PER_CORE": 1, "ROUNDS": 1}.items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setattr(benchmark, "usable_cores", lambda: 2)
    benchmark.main(["mcap"])
    assert capsys.readouterr().out.count("| MCAP |") == 6
