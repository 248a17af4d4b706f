"""`trackway view` from its flags to its exit, on a disk and in a bucket."""

import json
import os
import re
import shutil
import signal
import subprocess
import time

import httpx2
import psutil
import pytest

from tests.support import BIN, ROOT, assert_one_line_error, run
from tests.support.bucket import SHARDS
from tests.support.commands import trackway_prints
from tests.viewer import rlds
from trackway import TrackwayError
from trackway.viewer import scan, server
from trackway.viewer.examiner import ExaminerProcess


@pytest.fixture
def start(monkeypatch):
    """The command up to where it would serve."""
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    return lambda *words: trackway_prints("view", "--port", 0, "--scan", "none", *words)


def test_the_command_prints_its_address_its_file_and_how_to_train(start, arm, tmp_path):
    printed = start(arm, "--edits", tmp_path / "my edits.json")
    assert "10 episodes" in printed and re.search(r"http://127\.0\.0\.1:[1-9]\d*/", printed)
    assert f"'--config.data.datasets.arm.edits={tmp_path}/my edits.json'" in printed


def test_the_command_refuses_bad_input_with_its_remedy(start, view, arm, edits, tmp_path):
    with server.listen(0) as taken, pytest.raises(TrackwayError, match=r"is in use.*--port"):
        assert taken.getsockname()[0] == "127.0.0.1"
        start(arm, "--port", taken.getsockname()[1])
    view(rlds.write(tmp_path / "other", {"train": [rlds.arm_episode(0, 3)]})).edit(0, note="x")
    for words, message in {
        (arm, "--port", 70_000): "Port 70000 cannot be used",
        (tmp_path / "absent",): "does not exist",
        (arm, "--edits", tmp_path): "is a folder",
        (arm, "--edits", edits): "edits of another dataset",
    }.items():
        with pytest.raises(TrackwayError, match=message):
            start(*words)
    with pytest.raises(SystemExit):
        start(arm, "--fps", "nan")


def test_the_command_warns_of_edits_that_it_cannot_go_on_from(
    start, arm, tmp_path, monkeypatch, caplog
):
    folder = shutil.copytree(arm, tmp_path / "data" / "arm")
    (folder / "edits.json").write_text('{"episodes": {}}')
    folder.chmod(0o555)
    monkeypatch.chdir(tmp_path)
    start(folder)
    assert f"copy it to {tmp_path / 'arm-edits.json'}" in caplog.text
    start(folder, "--edits", "edits.json")
    assert "changes cannot be saved" in caplog.text
    folder.chmod(0o755)


def test_an_index_is_taken_from_another_folder(view, arm, tmp_path):
    folder = shutil.copytree(arm, tmp_path / "arm", ignore=shutil.ignore_patterns("index-*"))
    (index := tmp_path / "index").mkdir()
    with pytest.raises(TrackwayError, match="has no index of split"):
        view(folder, index=str(index))
    for path in arm.glob("index-*"):
        shutil.copy(path, index)
    assert not view(folder).get("dataset")["is_indexed"]
    assert view(folder, index=str(index)).get("episodes")["episodes"][1]["length"] == 39


@pytest.mark.long
def test_a_large_bucket_is_read_only_as_far_as_the_user_asks(
    view, arm, bucket, tmp_path, monkeypatch
):
    url = bucket.upload(arm)
    monkeypatch.chdir(tmp_path)
    client = view(url, edits=None, extent="instructions")
    dataset = client.viewer.dataset
    assert scan.usual_extent(dataset) == "all"
    monkeypatch.setattr(scan, "_REMOTE_BYTES_READ_UNASKED", dataset.bytes - 1)
    assert scan.usual_extent(dataset) == "instructions"
    assert scan.usual_extent(view(arm).viewer.dataset) == "all"

    bucket.forget()
    assert client.scan().ids(search="drawer") == [0, 3, 6, 9]
    assert 0 < sum(request.size for request in bucket.requests(url, SHARDS)) < dataset.bytes / 3
    assert client.lines(2, "action", stop=3)[0]["values"] == [0, 2, 4]
    assert [f.tobytes() for f in client.frames(2)["observation/front"]] == [
        f.tobytes() for f in view(arm).frames(2)["observation/front"]
    ]
    client.edit(2, exclude=True)
    assert list(json.loads((tmp_path / "arm-edits.json").read_text())["episodes"]) == ["2"]
    client.http.put("/api/scan", json={"extent": "all"})
    assert client.scan().ids(finding="non_finite") == [3]
    assert {request.method for request in bucket.requests(url)} <= {"GET", "HEAD"}


@pytest.mark.long
def test_an_index_that_checks_only_whole_records_is_not_scanned_in_a_bucket(view, bucket):
    url = bucket.upload(ROOT / "tests/stored/v1/corridor")
    client = view(url, extent="instructions")
    bucket.forget()
    assert None not in client.scan().ids() and bucket.requests(url, SHARDS) == []
    assert "error" not in client.get("episodes/1")


@pytest.mark.long
@pytest.mark.parametrize("indexed", [True, False])
def test_a_bucket_that_fails_pauses_the_scan_and_marks_nothing_as_damaged(
    view, bucket, tmp_path, indexed
):
    client = view(bucket.upload(rlds.write_arm(tmp_path / "arm", indexed)))
    bucket.fail(403, SHARDS)
    status = client.scan().get("status")["scan"]
    assert status["error"] and status["extent"] != "all" and status["read"] == 0
    assert "403" in client.get("episodes/1")["error"]
    bucket.mend()
    client.http.put("/api/scan", json={"extent": "all"})
    assert client.scan().ids(finding="damaged") == [] and client.ids(search="take_2") == [7]
    assert "error" not in client.get("episodes/1")


@pytest.mark.long
def test_an_examiner_that_is_killed_pauses_the_scan(view, arm, cache):
    def killed(path):
        examiner = ExaminerProcess(path)
        examiner._process.kill()
        return examiner

    client = view(arm)
    client.viewer.scan = scan.Scan(client.viewer.dataset, client.viewer.catalogue, "all", killed)
    status = client.scan().get("status")["scan"]
    assert "ended with status -9" in status["error"] and status["extent"] == "instructions"


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_the_server_needs_no_tensorflow_or_jax_and_ends_cleanly(arm, cache, tmp_path, ending):
    for name in ("tensorflow", "jax", "apache_beam"):
        (tmp_path / f"{name}.py").write_text("raise AssertionError")
    with subprocess.Popen(
        [BIN / "trackway", "view", arm, "--port", "0", "--edits", tmp_path / "e.json"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell may ignore it.
    ) as process:
        try:
            url = next(m[0] for line in process.stdout if (m := re.search(r"http://\S+", line)))
            children, status = [], {"examined": 0, "error": ""}
            # SIGINT comes while the examiner runs, and SIGTERM once it has finished.
            while status["examined"] < 10 and not (children and ending == signal.SIGINT):
                time.sleep(0.05)
                status = httpx2.get(f"{url}api/status", trust_env=False, timeout=300).json()["scan"]
                children = psutil.Process(process.pid).children()
                assert not status["error"]
            process.send_signal(ending)
            assert process.communicate(timeout=300) == ("", "") and process.returncode == 0
            assert not any(child.is_running() for child in children)
        finally:
            process.kill()


@pytest.mark.long
def test_a_missing_extra_names_its_install_command(arm):
    code = "import sys; sys.modules['uvicorn'] = None; from pipelines.cli import main; main()"
    assert_one_line_error(run("python", "-c", code, "view", arm, check=False), "uvicorn", "[view]")
