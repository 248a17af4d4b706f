"""The benchmarks divide by the size that they ask for, so their data must have it."""

from benchmarks import workload
from tests.support import convert, smooth_frames


def test_the_image_workload_converts_to_every_frame_that_was_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "photographs", lambda count: smooth_frames(count, (32, 32)))
    manifest = convert(workload.write_images(tmp_path / "raw", 4000), tmp_path / "out")
    assert manifest["splits"]["train"]["steps"] == 4000 and not manifest["warnings"]
