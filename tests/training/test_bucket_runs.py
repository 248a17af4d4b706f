"""A run in a bucket that fails. The bucket is fsspec's in-memory file system, with injected faults."""

import gc
import logging
import math
import os
import re
import shlex
import signal
import tempfile
import threading
from pathlib import Path

import aiohttp
import pytest
import tenacity
from fsspec.implementations.memory import MemoryFileSystem
from gcsfs.retry import HttpError
from upath import UPath

import trackway
from tests.support import assert_same, demo, make_dataset
from tests.support.training import metric, train
from trackway import TrackwayError, buckets, checkpoints
from trackway.transfers import StoreFailure
from train import evaluate, upload
from train.runs import backlog, mirror
from train.runs.run import Run

ERRORS = [
    OSError(16, "Please reduce your request rate."),
    HttpError({"code": 503, "message": "Backend Error"}),
    aiohttp.ServerDisconnectedError(),
]
REQUESTS = {"put_file": "put", "get_file": "get", "ls": "list", "rm_file": "remove"}


class Faults:
    def __init__(self):
        self.mend()
        self.count = 0

    def fail(self, pattern, times=math.inf, error=ERRORS[0]):
        """Requests that match, such as "put /run/metrics.csv". An event as `error` makes them hang."""
        self._rules.append([pattern, times, error])

    def mend(self):
        self._rules = []

    def check(self, request):
        for rule in self._rules:
            if rule[1] and re.search(rule[0], request):
                rule[1] -= 1
                self.count += 1
                if not isinstance(rule[2], threading.Event):
                    raise rule[2]
                rule[2].wait()


@pytest.fixture
def faults(monkeypatch, tmp_path):
    faults = Faults()

    def faulty(method, kind):
        def call(self, *paths, **options):
            faults.check(f"{kind} {paths[kind == 'put']}")
            return method(self, *paths, **options)

        return call

    for name, kind in REQUESTS.items():
        monkeypatch.setattr(MemoryFileSystem, name, faulty(getattr(MemoryFileSystem, name), kind))
    monkeypatch.setattr(backlog, "_WAITS", tenacity.wait_fixed(0.005))
    monkeypatch.setattr("trackway.transfers._FIRST_WAIT", 0.0001)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return faults


@pytest.fixture
def impatient(monkeypatch):
    """For a bucket that stays down."""
    monkeypatch.setattr(mirror, "_SECONDS_AT_START", 0.1)
    monkeypatch.setattr(backlog, "SECONDS_AT_END", 0.3)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return {"d": make_dataset(tmp_path_factory.mktemp("far") / "d", [demo(40, action=1)])}


@pytest.fixture(scope="module")
def original(datasets, tmp_path_factory):
    """A run on a disk with checkpoints at 10, 20 and 30, and its last weights."""
    folder = tmp_path_factory.mktemp("far") / "run"
    return folder, train(folder, datasets, save_freq=10)


@pytest.fixture
def run(tmp_path):
    return UPath(f"memory://{tmp_path.parent.name}/{tmp_path.name}/lr[0.1]")


@pytest.fixture
def finished(run, original):
    buckets.upload(original[0], run, "")
    return run


def steps(run):
    """Of the checkpoints that are there, all of which must pass their checksums."""
    listed = checkpoints.list_checkpoints(run)
    assert all(map(checkpoints.verify_checksums, listed))
    return [int(checkpoint.name) for checkpoint in listed]


def contents(run):
    return {name: (run / name).read_bytes() for name in buckets.files_under(run)}


def left_on_disk(tmp_path):
    for error in ERRORS:  # Its frames would keep the run alive.
        error.__traceback__ = error.__context__ = None
    gc.collect()
    return list(tmp_path.glob("trackway-*"))


def after_saving(monkeypatch, step, action):
    save = Run.save

    def saving(self, now, *rest):
        save(self, now, *rest)
        if now == step:
            action(self)

    monkeypatch.setattr(Run, "save", saving)


@pytest.mark.long
@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_passing_failures_of_every_request_cost_one_warning(
    run, datasets, original, faults, tmp_path, caplog, error
):
    for pattern in ("csv", "tfevents", "config", "starts", "10/params", "20/policy", "30/train"):
        faults.fail(f"put .*{pattern}", 3, error)
    for pattern in ("list .*]$", "list .*checkpoints$", "list .*/30$", "remove .*10/probe"):
        faults.fail(pattern, 3, error)
    train(run, datasets, save_freq=10, keep_checkpoints=2)
    assert faults.count == 33 and not left_on_disk(tmp_path)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["20", "30"]
    assert steps(run) == [20, 30] and metric(run, "loss") == metric(original[0], "loss")
    assert_same(trackway.load_policy(str(run)).params, original[1])
    assert sum("is behind with" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("hangs", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_log_that_never_arrives_holds_up_no_checkpoint_and_no_later_start(
    run, datasets, faults, impatient, monkeypatch, tmp_path, caplog, hangs
):
    monkeypatch.setattr(mirror, "_SECONDS_FOR_FILES", 0.1)
    faults.fail("put .*metrics.csv", error=threading.Event() if hangs else ERRORS[1])
    train(run, datasets, save_freq=10)
    assert steps(run) == [10, 20, 30] and "lacks metrics.csv (" in caplog.text
    (kept,) = left_on_disk(tmp_path)
    assert len(metric(kept / run.name, "loss")) == 30
    faults.mend()
    train(run, datasets, steps=31)
    assert steps(run) == [10, 20, 30, 31]


def test_checkpoints_wait_on_the_disk_and_the_buckets_last_one_stays(
    run, datasets, faults, monkeypatch
):
    def look_and_mend(own):
        assert steps(own.folder) == [20, 30] and steps(run) == [10]
        faults.mend()

    faults.fail("put .*/[23]0/policy.json")
    after_saving(monkeypatch, 30, look_and_mend)
    train(run, datasets, save_freq=10, keep_checkpoints=1)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["30"] and steps(run) == [30]


def test_a_bucket_that_forbids_removing_keeps_all(run, datasets, faults, tmp_path, caplog):
    faults.fail("remove", error=PermissionError("Access Denied"))
    train(run, datasets, save_freq=10, keep_checkpoints=1)
    assert steps(run) == [10, 20, 30] and not left_on_disk(tmp_path)
    assert "could not be removed (PermissionError: Access Denied)" in caplog.text


def crash(_):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("ending", "raised"),
    [
        (lambda _: None, StoreFailure),
        pytest.param(
            lambda _: signal.raise_signal(signal.SIGTERM), StoreFailure, marks=pytest.mark.long
        ),
        pytest.param(crash, ZeroDivisionError, marks=pytest.mark.long),
    ],
    ids=["last step", "SIGTERM", "exception"],
)
def test_what_the_bucket_lacks_at_the_end_is_kept_and_uploaded_by_the_printed_command(
    run, datasets, original, faults, impatient, monkeypatch, tmp_path, caplog, ending, raised
):
    after_saving(monkeypatch, 10, lambda _: faults.fail("."))
    after_saving(monkeypatch, 20, ending)
    with pytest.raises(raised) as failure:
        train(run, datasets, save_freq=10)
    said = str(failure.value) or caplog.messages[-1]
    del failure
    assert "lacks checkpoint 20" in said and "reduce your request rate" in said
    assert left_on_disk(tmp_path)
    faults.mend()
    assert steps(run) == [10]
    monkeypatch.undo()
    upload.main(shlex.split(re.search("`python -m train.upload (.*?)`", said)[1]))
    assert steps(run)[:2] == [10, 20]
    assert_same(train(run, datasets, save_freq=10), original[1])
    assert metric(run, "loss") == metric(original[0], "loss")


@pytest.mark.long
def test_ctrl_c_ends_the_wait_and_the_run_resumes_from_the_disk(
    run, datasets, original, faults, monkeypatch, caplog
):
    class Impatience(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("Waiting"):
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(logging.getLogger("trackway.train"), "handlers", [Impatience()])
    faults.fail("put .*checkpoints")
    after_saving(monkeypatch, 20, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(run, datasets, save_freq=10)
    monkeypatch.undo()
    gc.collect()
    _, path, _, name = shlex.split(re.search("with `(--path .*?)`", caplog.messages[-1])[1])
    assert steps(Path(path) / name) == [10, 20, 21]
    assert_same(train(Path(path) / name, datasets, save_freq=10), original[1])


def test_an_upload_is_refused_where_the_run_has_gone_on_or_is_another(finished, datasets, tmp_path):
    buckets.download(finished, earlier := tmp_path / "earlier")
    buckets.remove(earlier / "checkpoints/30", "")
    train(other := tmp_path / "other", datasets, steps=31, log_freq=31)
    before = contents(finished)
    for folder in (earlier, other):
        with pytest.raises(TrackwayError, match="holds another run, or has gone on"):
            upload.main([str(folder), str(finished)])
    assert contents(finished) == before


@pytest.mark.parametrize("error", [PermissionError("Access Denied"), ERRORS[1]], ids=repr)
def test_a_bucket_that_takes_nothing_fails_before_any_training(
    run, datasets, faults, impatient, monkeypatch, error
):
    monkeypatch.setattr(Run, "log", crash)
    faults.fail("put", error=error)
    with pytest.raises(StoreFailure, match=r"cannot be written to \((Permission|Http)Error"):
        train(run, datasets)


@pytest.mark.parametrize(
    "pattern",
    [
        "list .*]$",
        "list .*checkpoints$",
        "list .*/30$",
        "list .*30/params",
        "get .*30/probe",
        "csv",
    ],
)
def test_a_failure_to_read_is_neither_a_new_run_nor_damage(
    finished, datasets, faults, impatient, caplog, pattern
):
    before = contents(finished)
    faults.fail(pattern)
    with pytest.raises(StoreFailure, match=r"failed \(OSError.*request rate"):
        train(finished, datasets, save_freq=10)
    faults.mend()
    assert contents(finished) == before and "damaged" not in caplog.text


def test_a_download_that_is_cut_short_is_repeated(finished, datasets, faults, monkeypatch, caplog):
    get_file, cut = MemoryFileSystem.get_file, set()

    def cut_once(self, path, local):
        get_file(self, path, local)
        if path not in cut:
            cut.add(path)
            os.truncate(local, os.path.getsize(local) // 2)

    monkeypatch.setattr(MemoryFileSystem, "get_file", cut_once)
    train(finished, datasets, steps=31)
    assert steps(finished) == [10, 20, 30, 31] and "damaged" not in caplog.text
    assert len(metric(finished, "loss")) == 31


def test_a_folder_of_other_files_is_refused(run, datasets):
    (run / "notes.txt").write_text("mine")
    with pytest.raises(TrackwayError, match="holds files, but no run"):
        train(run, datasets)


@pytest.mark.long
def test_an_evaluation_retries_and_keeps_a_result_that_it_cannot_deliver(
    finished, faults, monkeypatch, tmp_path, capsys
):
    flags = [str(finished), "--env", "Pendulum-v1", "--episodes", "1", "--config.eval.videos=0"]
    for pattern in ("list .*checkpoints$", "list .*/30$", "get .*probe", "put .*eval.json"):
        faults.fail(pattern, 2)
    evaluate.main(flags)
    result = (finished / "eval.json").read_text()
    assert '"step": 30' in result and faults.count == 8 and not left_on_disk(tmp_path)
    monkeypatch.setattr(backlog, "SECONDS_AT_END", 0.1)
    faults.fail("put", error=ERRORS[1])
    with pytest.raises(StoreFailure, match=r"lacks eval\.json .* kept in"):
        evaluate.main(flags)
    assert (left_on_disk(tmp_path)[0] / "eval.json").read_text() == result
    assert capsys.readouterr().out.count("Pendulum-v1: return") == 2
