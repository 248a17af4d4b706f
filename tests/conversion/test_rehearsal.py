"""A rehearsal writes nothing, and foretells what the conversion then takes."""

import json

import pytest

from pipelines.conversion import rehearsal, rehearse
from tests.support import convert, demo, run, smooth_frames, write_demos
from tests.support.recordings import READER, write_recordings
from trackway import TrackwayError


def shard_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.tfrecord-*"))


@pytest.mark.long
def test_the_estimate_is_near_the_conversion_between_buckets(bucket, tmp_path):
    for number in range(24):
        steps = 300 if number == 10 else 40 + number % 5 * 10
        episode = demo(steps, number, camera=smooth_frames(steps))
        write_demos(tmp_path / f"raw/{number}.h5", [episode])
    raw = bucket.upload(tmp_path / "raw")
    estimate = rehearse(raw, out := f"{raw}-out", {"shard_bytes": 1})
    assert {request.method for request in bucket.requests()} == {"GET", "HEAD"}
    assert (estimate.episodes, estimate.tasks, estimate.rehearsed) == (24, 24, 5)

    bucket.forget()
    convert(tmp_path / "raw", out, shard_bytes=1)
    writes = sum(request.method == "PUT" for request in bucket.requests())
    assert estimate.output_writes == writes
    assert estimate.output_reads == pytest.approx(len(bucket.requests()) - writes, abs=2)
    copy = bucket.download(out, tmp_path / "copy")
    assert estimate.output_bytes == pytest.approx(shard_bytes(copy), rel=0.1)
    largest = max(path.stat().st_size for path in copy.glob("*.tfrecord-*"))
    assert estimate.largest_episode_bytes == largest
    size = sum(path.stat().st_size for path in (tmp_path / "raw").iterdir())
    assert estimate.source_bytes == pytest.approx(size, rel=0.1)
    assert 50e6 < estimate.idle_memory_bytes <= estimate.worker_memory_bytes < 1e9
    assert estimate.worker_hours > 0 and estimate.source_requests >= 2 * 24


@pytest.mark.long
def test_the_command_estimates_what_is_left_and_names_bad_episodes(tmp_path):
    write_recordings(tmp_path / "raw", 8)
    (reader := tmp_path / "teleop.py").write_text(READER)
    later = [(path, path.read_text()) for path in sorted(tmp_path.glob("raw/take[567].json"))]
    for path, _ in later:
        path.unlink()
    convert(tmp_path / "raw", out := tmp_path / "out", format=reader)
    assert "nothing to rehearse" in str(rehearse(tmp_path / "raw", out, format=reader))
    for path, text in later:
        path.write_text(text if path.stem != "take6" else json.dumps({"task": "wave"}))
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    command = "trackway", "convert", tmp_path / "raw", out, "--format", reader, "--rehearse"
    printed = run(*command).stdout
    assert "Rehearsed 3 of 3 episodes" in printed and "take6.json" in printed
    assert all(
        row in printed for row in ("Output size", "Worker-hours", "Worker memory", "Requests")
    )
    assert before == {path: path.stat().st_mtime_ns for path in out.rglob("*")}


def test_a_worker_that_is_killed_is_reported(tmp_path, monkeypatch):
    (killed := tmp_path / "python").write_text("#!/bin/sh\nkill -9 $$\n")
    killed.chmod(0o700)
    monkeypatch.setattr(rehearsal.sys, "executable", str(killed))
    with pytest.raises(TrackwayError, match="lack of memory"):
        rehearse(write_demos(tmp_path / "raw.h5", [demo(3)]), tmp_path / "out")
    assert not (tmp_path / "out").exists()
