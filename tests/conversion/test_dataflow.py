"""Launching on Dataflow, with Beam's own runner and client and a fake service on loopback."""

import contextlib
import copy
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time

import apache_beam as beam
import fsspec
import grpc
import pytest
from apache_beam.internal.gcp import auth
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions
from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner
from apache_beam.runners.runner import PipelineRunner
from apache_beam.utils import retry
from google.oauth2.credentials import Credentials

from pipelines import conversion
from pipelines.conversion import dataflow, dataflow_service, pipeline
from pipelines.conversion.pipeline import Launch
from pipelines.indexing import index
from tests.support import ROOT, convert, demo, make_dataset, write_demos
from tests.support.commands import trackway_prints
from tests.support.dataflow import DROP, FakeDataflow, documented_options
from tests.support.offline import offline
from tests.support.recordings import READER, write_recordings
from trackway import TrackwayError
from trackway.buckets import as_path

URL = "https://console.cloud.google.com/dataflow/jobs/us-central1/job-0?project=my-project"
DRY = "--dry_run=True"
DASK = "--runner=apache_beam.runners.dask.dask_runner.DaskRunner"


@pytest.fixture(autouse=True)
def service(monkeypatch, caplog):
    """Every test has one, and is kept to loopback. Nothing waits for long."""
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "CLOUDSDK_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(dataflow, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(dataflow, "_SUBMISSION_SECONDS", 0)
    monkeypatch.setattr(dataflow_service, "_FIRST_DELAY", 0.001)
    monkeypatch.setattr(dataflow_service, "_BRIEFLY", 0)
    monkeypatch.setattr(dataflow_service, "_PATIENTLY", 0)
    monkeypatch.setattr(retry.Clock, "sleep", lambda *_: None)
    caplog.set_level(logging.INFO, "trackway")
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.closing(FakeDataflow()) as fake, offline(commands=["-m build --no-isolation"]):
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", fake.endpoint)
        yield fake
    signal.signal(signal.SIGINT, usual)


@pytest.fixture
def record(tmp_path):
    return tmp_path / "out/receipts/job.json"


def execute(options, record=None, **more):
    Launch(options, **more).execute(lambda p: p | beam.Impulse(), 1, 0, record=record)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@contextlib.contextmanager
def fails_with(*words):
    with pytest.raises(TrackwayError) as raised:
        yield
    message = str(raised.value)
    assert all(word in message for word in words), message
    assert "\n" not in message and "Traceback" not in message


@contextlib.contextmanager
def losing_contact(service):
    """The command within submits a job, and leaves it running."""
    service.fail("get", 503)
    with fails_with("Lost contact", "503", URL, "Repeat the command", "jobs cancel job-0"):
        yield
    service.mend()


@pytest.fixture
def earlier(service, record):
    """A job that is running without its launcher."""
    with losing_contact(service):
        execute(service.options(), record)
    service.jobs[0].states = ["RUNNING"] * 3 + ["FAILED"]
    return service.jobs[0]


def in_memory(folder):
    """An in-memory file system stands in for a bucket."""
    url = f"memory://{folder.parent.name}/{folder.name}"
    fsspec.filesystem("memory").put(str(folder), url, recursive=True)
    return url


def files_in(url):
    folder = as_path(url)
    return {name: folder.fs.cat_file(name) for name in folder.fs.find(folder.path)}


class CapturingRunner(DataflowRunner):
    def run_pipeline(self, *arguments, **keywords):
        result = super().run_pipeline(*arguments, **keywords)
        self.graph = result.job.proto_pipeline
        self.steps = {step.unique_name for step in self.graph.components.transforms.values()}
        return result


def test_a_job_is_recorded_from_before_its_submission_until_it_ends(service, record, caplog):
    seen = []
    for kind in ("bucket", "create", "get"):
        service.before[kind] = lambda: seen.append(json.loads(record.read_text()))
    execute(service.options(), record, workers=7)
    (job,) = service.jobs
    assert [content["id"] for content in seen] == [None, None, "job-0"]
    assert {(c["name"], c["project"], c["region"]) for c in seen} == {
        (job.request["name"], "my-project", "us-central1")
    }
    assert job.states == ["DONE"] and not record.exists() and URL in caplog.text
    assert job.request["environment"]["workerPools"][0]["autoscalingSettings"]["maxNumWorkers"] == 7


@pytest.mark.parametrize(
    ("state", "words"),
    [("FAILED", "failed (ImportError: no cv2)"), ("CANCELLED", "was cancelled")],
)
def test_a_job_that_ends_badly_is_explained(service, record, state, words):
    service.states = ["PENDING", "QUEUED", "RESOURCE_CLEANING_UP", state]
    trace = 'Traceback (most recent call last):\n  File "a.py"\n    import cv2\nImportError: no cv2'
    service.errors = ["A worker is unhealthy.", f"Error from worker: {trace}\n", "Workflow failed."]
    with fails_with(words, URL, "epeat the command"):
        execute(service.options(), record)
    assert not record.exists()


def test_a_passing_outage_is_waited_out(service, record, monkeypatch):
    monkeypatch.setattr(dataflow_service, "_PATIENTLY", 600)
    for status in (404, 429, 503):
        service.fail("get", status, times=2)
        execute(service.options(), record)
    assert [job.states for job in service.jobs] == [["DONE"]] * 3


@pytest.mark.parametrize(
    ("kind", "words"),
    [("list", "nothing was submitted"), ("bucket", "No job was"), ("create", "No job was")],
)
def test_a_refused_submission_leaves_no_record(service, record, kind, words, caplog):
    service.fail(kind, 403)
    with fails_with(words, "403"):
        execute(service.options(), record)
    assert not record.exists() and not service.jobs
    assert "Traceback" not in caplog.text and "ERROR" not in caplog.text


def test_a_submission_whose_answer_is_lost_is_followed_by_name(service, record):
    service.fail("create", 503, is_done=True)
    execute(service.options(), record)
    assert [job.states for job in service.jobs] == [["DONE"]] and not record.exists()


def test_a_submission_of_unknown_outcome_stays_recorded(service, record, caplog):
    service.fail("create", 503)
    with fails_with("may be running", "503", "Repeat the command"):
        execute(service.options(), record)
    assert record.exists()
    Launch([]).await_earlier_job(record)
    assert not record.exists() and "is not running" in caplog.text


def test_a_repeat_waits_for_the_earlier_job_on_any_runner(service, earlier, record, caplog):
    Launch([]).await_earlier_job(record)
    assert earlier.states == ["FAILED"] and not record.exists() and len(service.jobs) == 1
    assert f"job-0 ({URL}) is running. Waiting" in caplog.text


def test_a_repeat_finds_a_job_that_was_still_being_submitted(service, earlier, record, monkeypatch):
    monkeypatch.setattr(dataflow, "_SUBMISSION_SECONDS", 600)
    record.write_text(record.read_text().replace('"job-0"', "null"))
    service.jobs = []
    service.after["list"] = lambda: service.jobs.append(earlier)
    Launch([]).await_earlier_job(record)
    assert earlier.states == ["FAILED"] and not record.exists()


def test_a_repeat_also_waits_for_a_job_that_another_repeat_began(service, earlier, record):
    service.jobs.append(later := copy.deepcopy(earlier))
    later.id = "job-1"
    content = json.loads(record.read_text()) | {"id": later.id, "launched": time.time()}
    service.before["get"] = lambda: record.write_text(json.dumps(content))
    Launch([]).await_earlier_job(record)
    assert later.states == ["FAILED"] and not record.exists()


def test_no_record_costs_one_read():
    calls = []

    class Spy(type(ROOT)):
        def read_bytes(self):
            calls.append(self.name)
            raise FileNotFoundError

        stat = open = None

    Launch([]).await_earlier_job(Spy("job.json"))
    assert calls == ["job.json"]


def test_a_repeat_refuses_if_the_state_cannot_be_learnt(service, earlier, record, monkeypatch):
    def refuses(cause):
        with fails_with(cause, URL, f"delete {record}"):
            Launch([]).await_earlier_job(record)
        assert record.exists()

    service.fail("get", 403)
    refuses("403")
    service.fail("get", DROP)
    refuses("Connection aborted")

    def no_credentials():
        raise dataflow_service.DefaultCredentialsError("None were found.")

    record.write_text(record.read_text().replace(f'"{service.endpoint}"', "null"))
    with monkeypatch.context() as patch:
        patch.setattr("google.auth.default", no_credentials)
        refuses("application-default login")
        patch.setattr(pipeline, "_DATAFLOW_PACKAGES", ["google.cloud.absent"])
        refuses("[dataflow]")
    for damage in ("", "[1]", '{"format_version": 1}'):
        record.write_text(damage)
        with fails_with(f"{record} is damaged", "Delete it once"):
            Launch([]).await_earlier_job(record)


def test_credentials_go_to_the_users_endpoint_and_never_to_a_records(
    service, earlier, record, monkeypatch
):
    monkeypatch.setattr("google.auth.default", lambda **_: (Credentials("dummy"), None))
    monkeypatch.setattr(socket, "setdefaulttimeout", lambda _: None)
    for name in ("_credentials", "_credentials_init"):  # Beam keeps them for the whole process.
        monkeypatch.setattr(auth._Credentials, name, None)
    options = service.options(without=["no_auth"])
    Launch(options).await_earlier_job(record)
    assert service.tokens == {None}
    service.tokens.clear()
    execute(options, record)
    assert service.tokens == {"Bearer dummy"} and service.jobs[1].states == ["DONE"]


def test_no_second_job_starts_though_the_record_was_deleted(service, earlier, record):
    record.unlink()
    with fails_with("already at work here", URL):
        execute(service.options(), record)
    assert json.loads(record.read_text())["id"] == "job-0" and len(service.jobs) == 1


def test_the_second_of_two_simultaneous_launches_leaves_a_record(service, earlier, record):
    service.jobs = []
    service.after["list"] = lambda: service.jobs.append(earlier)
    with fails_with("already active job", "Repeat the command"):
        execute(service.options(), record)
    assert record.exists() and service.jobs == [earlier]


def test_another_folders_job_of_the_same_name_is_not_taken_over(service, earlier, tmp_path):
    with fails_with(URL, "another --job_name"):
        execute([*service.options(), f"--job_name={earlier.request['name']}"], tmp_path / "j.json")
    assert not (tmp_path / "j.json").exists()


@pytest.mark.parametrize("kind", ["bucket", "create", "get"])
def test_ctrl_c_leaves_no_job_running(service, record, kind, caplog):
    service.states = ["RUNNING"]
    service.after[kind] = press_ctrl_c
    with pytest.raises(KeyboardInterrupt):
        execute(service.options(), record)
    assert not record.exists()
    if kind == "bucket":  # while staging
        assert not service.jobs
    else:
        assert service.jobs[0].states == ["CANCELLED"] and f"{URL}) is cancelled" in caplog.text


def test_a_job_that_cannot_be_cancelled_is_said_to_go_on(service, record, caplog):
    service.states = ["RUNNING"]
    service.after["get"] = press_ctrl_c
    service.fail("cancel", 403)
    with pytest.raises(KeyboardInterrupt):
        execute(service.options(), record)
    assert record.exists() and f"{URL}) goes on" in caplog.text
    assert "jobs cancel job-0 --project=my-project --region=us-central1" in caplog.text


def test_a_second_ctrl_c_stops_waiting_and_keeps_the_record(service, record, caplog):
    service.states = ["RUNNING"]
    service.after["get"] = press_ctrl_c
    service.after["cancel"] = lambda: service.after.update(get=press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        execute(service.options(), record)
    assert record.exists() and "still being cancelled" in caplog.text


def test_ctrl_c_leaves_an_earlier_commands_job_alone(service, earlier, record, caplog):
    service.after["get"] = press_ctrl_c
    with pytest.raises(KeyboardInterrupt):
        Launch([]).await_earlier_job(record)
    assert record.exists() and "cancel" not in service.requests and "goes on" in caplog.text


def test_a_repeated_index_command_leaves_a_running_jobs_files_alone(service, tmp_path):
    make_dataset(tmp_path / "arm", [demo(3), demo(4)], shard_bytes=1)
    out = f"memory://{tmp_path.name}/out"
    command = "index", in_memory(tmp_path / "arm"), "--out", out
    with losing_contact(service):
        trackway_prints(*command, "--workers", 3, "--", *service.options())
    (as_path(out) / f"index-receipts/.{'0' * 32}.partial").write_bytes(b"half")
    before, during = files_in(out), []
    service.before["get"] = lambda: during.append(files_in(out))
    assert "Read 0 of 2 shards" in trackway_prints(*command)
    assert during == [before] and [job.states for job in service.jobs] == [["DONE"]]
    assert not any(name.endswith(("job.json", ".partial")) for name in files_in(out))
    pool = service.jobs[0].request["environment"]["workerPools"][0]
    assert pool["autoscalingSettings"]["maxNumWorkers"] == 3


def test_a_repeated_conversion_leaves_a_running_jobs_files_alone(service, tmp_path):
    write_recordings(tmp_path / "raw", 3)
    (reader := tmp_path / "teleop.py").write_text(READER)
    raw, out = in_memory(tmp_path / "raw"), f"memory://{tmp_path.name}/out"
    arguments = {"format": reader, "shard_bytes": 1, "beam_options": service.options()}
    with losing_contact(service):
        convert(raw, out, workers=3, **arguments)
    (as_path(out) / f".{'0' * 32}.partial").write_bytes(b"half")
    before, during = files_in(out), []
    service.before["get"] = lambda: during.append(files_in(out))
    assert convert(raw, out, workers=3, **arguments)["counts"]["written"] == 3
    assert during == [before] and [job.states for job in service.jobs] == [["DONE"]]
    assert not any(name.endswith(("job.json", ".partial")) for name in files_in(out))
    pool = service.jobs[0].request["environment"]["workerPools"][0]
    assert pool["autoscalingSettings"]["maxNumWorkers"] == 3

    convert(tmp_path / "raw", tmp_path / "local", format=reader, shard_bytes=1)
    shards = list((tmp_path / "local").glob("*.tfrecord-*"))
    assert len(shards) == 3
    assert all((as_path(out) / path.name).read_bytes() == path.read_bytes() for path in shards)


@pytest.mark.parametrize(
    ("without", "more", "words"),
    [
        (["project"], [], "required option: project"),
        (["project"], ["--project=1234"], "not project number"),
        (["temp_", "staging_"], [], "Pass --temp_location=gs://"),
        (["temp_", "staging_"], ["--temp_location=/tmp"], "--temp_location=/tmp is no folder"),
        (["temp_", "staging_"], ["--staging_location=gs://lab"], "gs://lab is no folder"),
        ([], ["--job_name=My_Job"], "Invalid job_name"),
        ([], ["--max_num_workers=many"], "invalid int value: 'many'"),
        ([], ["--max_num_workers=5"], "contradicts --max_num_workers=5"),
        ([], ["--num_workers=5"], "contradicts --num_workers=5"),
        ([], ["--template_location=gs://lab/t"], "Drop --template_location"),
        ([], ["--update"], "Drop --update"),
    ],
)
def test_mistaken_options_are_refused_with_no_call(service, without, more, words):
    for dry in ([], [DRY]):
        with fails_with(words):
            Launch([*documented_options(without), *more, *dry], workers=4)
    assert not service.requests


def test_only_a_real_submission_asks_gcloud_for_the_region(monkeypatch):
    options = documented_options(without=["region"])
    with fails_with("required option: region"):
        Launch([*options, DRY])
    monkeypatch.setattr(DataflowRunner, "get_default_gcp_region", lambda _: None)
    with fails_with("required option: region"):
        Launch(options)
    monkeypatch.setattr(DataflowRunner, "get_default_gcp_region", lambda _: "asia-east1")
    assert Launch(options).options.get_all_options()["region"] == "asia-east1"
    monkeypatch.setenv("CLOUDSDK_COMPUTE_REGION", "europe-west4")
    assert Launch([*options, DRY]).options.get_all_options()["region"] == "europe-west4"


@pytest.mark.parametrize("without", [[], ["temp_"], ["staging_"]])
def test_the_documented_dry_run_makes_no_call(service, tmp_path, without, caplog):
    write_demos(tmp_path / "raw/demos.hdf5", [demo(3)])
    command = "convert", in_memory(tmp_path / "raw"), f"memory://{tmp_path.name}/out"
    with offline(hosts=()):
        trackway_prints(*command, "--", *documented_options(without), "--dry_run")
    assert "Dry run: built a job graph" in caplog.text and not service.requests


def test_a_dry_run_fetches_nothing_and_leaves_the_callers_options(service, tmp_path, record):
    (tmp_path / "requirements.txt").write_text("scipy\n")
    fetching = [f"--requirements_file={tmp_path}/requirements.txt"]
    fetching += [f"--sdk_location={service.endpoint}/beam.tar.gz"]
    fetching += ["--extra_package=gs://lab/more.whl", "--prebuild_sdk_container_engine=cloud_build"]
    options = PipelineOptions([*documented_options(), *fetching, DRY], experiments=["mine"])
    before = copy.deepcopy(options.get_all_options())
    with offline(hosts=()):
        execute(options, record, workers=2)
    assert options.get_all_options() == before and not service.requests
    assert not record.parent.exists()


def test_a_launch_keeps_the_account_to_impersonate_and_reads_a_false_dry_run():
    options = PipelineOptions([*documented_options(), "--dry_run=False"])
    options.view_as(GoogleCloudOptions).impersonate_service_account = "a"
    launch = Launch(options)
    assert launch.options.get_all_options()["impersonate_service_account"] == "a"
    assert not launch.is_dry_run


def test_a_file_that_cannot_be_staged_is_named(service, record):
    for options in ([*documented_options(), DRY], service.options()):
        with fails_with("absent/pyproject.toml cannot be found"):
            execute([*options, "--setup_file=absent/pyproject.toml"], record)
    assert not record.exists()


def test_the_job_graph_of_an_index_builds_offline_and_nothing_is_written(tmp_path):
    arm, out, runner = (
        make_dataset(tmp_path / "arm", [demo(3)]),
        tmp_path / "out",
        CapturingRunner(),
    )
    with fails_with("cannot reach"):
        index(arm, out, beam_options=documented_options())
    with offline(hosts=()):
        assert not index(arm, out, beam_options=[*documented_options(), DRY], beam_runner=runner)
    assert "IndexShards" in runner.steps and not out.exists()


def test_the_job_graph_of_a_conversion_builds_offline_and_does_not_grow(tmp_path, caplog):
    (tmp_path / "teleop.py").write_text(READER)
    sizes = []
    for name, count in (("few", 10), ("all", 10_000)):
        write_recordings(tmp_path / name, 10)
        for number in range(10, count):  # Only the first few are opened before submission.
            (tmp_path / name / f"take{number}.json").touch()
        runner, out = CapturingRunner(), tmp_path / f"{name}_out"
        arguments = {"format": tmp_path / "teleop.py", "beam_runner": runner}
        arguments["beam_options"] = [*documented_options(), DRY]
        assert conversion.convert(tmp_path / name, out, {"shard_bytes": 1}, **arguments) is None
        assert f"{count:,} tasks" in caplog.text and not (out / "dataset_info.json").exists()
        assert "WriteShards" in runner.steps
        assert "trackway-worker" in str(runner.graph.components.environments)
        sizes.append(runner.graph.ByteSize())
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


def test_a_job_that_workers_could_not_run_is_refused_before_anything_is_written(tmp_path):
    raw = write_demos(tmp_path / "raw.h5", [demo(3)])
    for options, message in (
        ([*documented_options(["sdk_container_image"]), DRY], "would not have Trackway"),
        (documented_options(), "cannot reach"),
        ([*documented_options(["--runner"]), DRY], "Only Dataflow has a dry run"),
    ):
        with fails_with(message):
            convert(raw, tmp_path / "out", beam_options=options)
    assert not (tmp_path / "out").exists()


def test_workers_gives_a_warning_on_a_runner_that_it_cannot_reach(caplog):
    Launch([DASK], workers=2)
    assert "--workers has no effect on DaskRunner" in caplog.text


def test_a_failure_on_another_runner_says_to_repeat_and_records_nothing(record):
    from distributed import KilledWorker
    from distributed.client import FutureCancelledError

    class Failing(PipelineRunner):
        def run_pipeline(self, *_):
            assert not record.exists()
            raise error

    lost = FutureCancelledError("task", "scheduler-connection-lost")
    worker = type("Worker", (), {"address": "its address"})
    for error in (lost, KilledWorker("task", worker, 3)):
        with fails_with(type(error).__name__, "Repeat the command to resume"):
            execute([], record, runner=Failing())


def test_the_offline_guard_blocks_and_reports_attempts_that_are_swallowed(service):
    def connect():
        with socket.socket() as client:
            client.connect(("127.0.0.1", service.port))

    attempts = {
        "connection to 127.0.0.1": connect,
        "look-up of localhost": lambda: socket.getaddrinfo("localhost", service.port),
        "gRPC channel to localhost": lambda: grpc.insecure_channel(f"localhost:{service.port}"),
    }
    for words, attempt in attempts.items():
        with pytest.raises(AssertionError, match=words), offline(hosts=()), pytest.raises(OSError):
            attempt()
    harmless = [sys.executable, "-c", "# -m build --no-isolation"]  # The outer guard allows it.
    with pytest.raises(AssertionError, match="process"), offline(), pytest.raises(OSError):
        subprocess.run(harmless)


def test_the_worker_image_has_the_pinned_beam():
    pinned = re.search(r"apache-beam==(\S+)", (ROOT / "requirements.txt").read_text())[1]
    assert f"BEAM_VERSION={pinned}\n" in (ROOT / "docker/worker.Dockerfile").read_text()
