"""A failure of the store or the machine sets no episode aside, whatever a reader makes of it."""

import errno
import json
import os
import pickle
import sqlite3
import subprocess
import textwrap

import aiohttp
import av
import fsspec
import h5py
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from gcsfs.retry import HttpError

from pipelines.sources.failures import machine_cause
from pipelines.sources.formats import shipped_formats
from tests.support import assert_same, convert, demo, read_episodes, write_demos
from tests.support.bucket import DROP_IN_BODY, LISTINGS
from tests.support.samples import SAMPLES, SETTINGS
from trackway import TrackwayError, transfers

READER = """
import json, os
import numpy as np
from pipelines.sources import BadSource, Episode, Reader

class Takes(Reader):
    patterns = ("*.json",)

    def read(self, name):
{body}
        rows = np.float32(json.loads(text))
        return Episode(observation=rows[:, :3], action=rows[:, 3:])
"""
PLAIN = "text = self.path.read_bytes()"
BLAMES_THE_FILE = """
try:
    text = self.path.read_bytes()
except Exception:
    raise BadSource("It is damaged") from None
"""
MAKES_DO = """
try:
    text = self.path.read_bytes() if self.path.is_file() else "[[0, 0, 0, 0, 0]]"
except Exception:
    text = "[[0, 0, 0, 0, 0]]"
"""
ON_TAKE_5 = PLAIN + "\nif self.path.stem == 'take5' and os.environ.get('FAILING'):\n    "


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("pipelines.conversion.worker._RETRY_DELAYS", (0,))
    monkeypatch.setattr(transfers, "_FIRST_WAIT", 0.001)
    monkeypatch.setattr(transfers, "_ATTEMPTS", 3)


def write_takes(folder, body=PLAIN):
    """Eight episodes, of which planning reads all but takes 5 and 6. Returns their reader."""
    (folder / "raw").mkdir()
    for number in range(8):
        (folder / f"raw/take{number}.json").write_text(json.dumps([[number] * 5] * 4))
    (folder / "takes.py").write_text(READER.format(body=textwrap.indent(body, " " * 8)))
    return {"format": folder / "takes.py", "skip_bad": True, "shard_bytes": 1}


def assert_all_takes(manifest):
    assert manifest["rejected"] == []
    assert [(e["file"], e["steps"]) for e in manifest["episodes"]] == [
        (f"take{number}.json", 4) for number in range(8)
    ]


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "take", "body", "message"),
    [
        (503, "take5", PLAIN, "says nothing about the data"),
        (503, "take0", BLAMES_THE_FILE, "says nothing about the data"),
        (429, "take6", BLAMES_THE_FILE, "says nothing about the data"),
        (DROP_IN_BODY, "take5", MAKES_DO, "says nothing about the data"),
        (403, "take5", MAKES_DO, "Check the credentials"),
    ],
)
def test_a_store_that_goes_on_failing_stops_the_build(bucket, tmp_path, fault, take, body, message):
    options = write_takes(tmp_path, body)
    raw = bucket.upload(tmp_path / "raw")
    bucket.fail(fault, take, method="GET")
    with pytest.raises(TrackwayError, match=rf"{take}\.json.*{message}"):
        convert(raw, tmp_path / "out", **options)
    bucket.mend()
    assert_all_takes(convert(raw, tmp_path / "out", **options))


@pytest.mark.long
@pytest.mark.parametrize("part", ["tfrecord-00005", "00003.npz", "any.stop", "manifest", LISTINGS])
def test_an_output_that_goes_on_failing_keeps_what_is_finished(bucket, tmp_path, part):
    options = write_takes(tmp_path)
    out = f"{bucket.upload(tmp_path / 'raw')}-out"
    bucket.fail(503, part)
    with pytest.raises(TrackwayError, match="says nothing about the data"):
        convert(tmp_path / "raw", out, **options)
    bucket.mend()
    finished = [key for key in bucket.keys(out) if key.endswith(".npz")]
    assert "dataset_info.json" not in bucket.keys(out)
    bucket.forget()
    assert_all_takes(convert(tmp_path / "raw", out, **options))
    uploads = [r for r in bucket.requests(out, ".tfrecord") if r.method == "PUT"]
    assert len(uploads) == 8 - len(finished)


def test_a_passing_failure_is_waited_out_and_an_upload_is_sent_again_whole(bucket, tmp_path):
    raw = write_demos(tmp_path / "raw/a.h5", [demo(9, seed) for seed in range(4)]).parent
    convert(raw, tmp_path / "local", shard_bytes=1)
    source = bucket.upload(raw)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("s3fs.S3FileSystem.retries", 2)  # whose second try would send no bytes
        patch.setattr(transfers, "_ATTEMPTS", 9)
        bucket.fail(503, ".tfrecord", times=3, every=2)
        bucket.fail(503, "a.h5", times=2)
        convert(source, f"{source}-out", shard_bytes=1)
    assert sum(request.fault == 503 for request in bucket.requests()) == 5
    copy = bucket.download(f"{source}-out", tmp_path / "copy")
    assert_same(read_episodes(copy), read_episodes(tmp_path / "local"))


class Failing(MemoryFileSystem):
    """Fails every request once `allowed` have been made, with an error that is no OSError."""

    allowed = 0

    def _ask(self):
        type(self).allowed -= 1
        if self.allowed < 0:
            raise HttpError({"code": 429, "message": "slow down"})

    def info(self, path, **options):
        self._ask()
        return super().info(path, **options)

    def ls(self, path, detail=True, **options):
        self._ask()
        return super().ls(path, detail, **options)

    def open(self, path, mode="rb", **options):
        self._ask()
        file = type("File", (), {"close": lambda _: None})()
        content = super().open(path, mode, **options)
        file.seek, file.read = content.seek, lambda size: self._ask() or content.read(size)
        return file


@pytest.mark.long
@pytest.mark.parametrize("name", shipped_formats())
def test_no_format_takes_an_outage_for_damage(tmp_path, name):
    (tmp_path / "raw").mkdir()
    SAMPLES[name](tmp_path / "raw")
    fsspec.filesystem("memory").put(str(tmp_path / "raw"), f"/{tmp_path.name}", recursive=True)
    fsspec.register_implementation("memory", Failing, clobber=True)
    source, settings = f"memory:///{tmp_path.name}", SETTINGS.get(name, {}) | {"skip_bad": True}
    try:
        Failing.allowed = 10**6
        assert convert(source, tmp_path / "whole", **settings)["rejected"] == []
        needed = 10**6 - Failing.allowed
        for allowed in np.linspace(0, needed - 1, 8).astype(int):
            Failing.allowed = allowed
            with pytest.raises(
                TrackwayError, match=r"HttpError: slow down.*nothing about the data"
            ):
                convert(source, tmp_path / f"out{allowed}", **settings)
    finally:
        fsspec.register_implementation("memory", MemoryFileSystem, clobber=True)


@pytest.mark.parametrize(
    "statement",
    [
        "__import__('pathlib').Path('/dev/full').write_bytes(text)",
        "__import__('h5py').File('/dev/full', 'w').close()",
        "raise OSError(5, 'Input/output error')",
        "raise BadSource('It is damaged') from OSError(116, 'Stale file handle')",
        "import a_package_that_this_worker_lacks",
        "os.rename(self.path, self.path.with_suffix('.away')); self.path.read_bytes()",
    ],
)
def test_a_failing_machine_stops_the_build(tmp_path, monkeypatch, statement):
    options = write_takes(tmp_path, ON_TAKE_5 + statement)
    monkeypatch.setenv("FAILING", "1")
    with pytest.raises(TrackwayError, match=r"did not finish.*take5\.json.*repeat the command"):
        convert(tmp_path / "raw", tmp_path / "out", **options)
    monkeypatch.delenv("FAILING")
    for path in tmp_path.glob("raw/*.away"):
        path.rename(path.with_suffix(".json"))
    assert_all_takes(convert(tmp_path / "raw", tmp_path / "out", **options))


def test_a_full_temporary_folder_is_no_damage(bucket, tmp_path, monkeypatch):
    options = write_takes(tmp_path, MAKES_DO)
    raw = bucket.upload(tmp_path / "raw")

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("pipelines.sources.range_cache.RangeCache.add", full)
    with pytest.raises(TrackwayError, match="No space left"):
        convert(raw, tmp_path / "out", **options)


def test_damaged_files_are_still_set_aside(bucket, tmp_path):
    sound = write_demos(tmp_path / "raw/a.h5", [demo(50)])
    (tmp_path / "raw/b.h5").write_bytes(sound.read_bytes()[:3000])
    (tmp_path / "raw/c.h5").write_bytes(b"")
    for number, raw in enumerate((tmp_path / "raw", bucket.upload(tmp_path / "raw"))):
        try:
            raise ConnectionError("what the caller was handling")
        except ConnectionError:
            manifest = convert(raw, tmp_path / f"out{number}", skip_bad=True)
        assert [fault["file"] for fault in manifest["rejected"]] == ["b.h5", "c.h5"]


def test_an_episode_that_an_earlier_version_lost_is_recovered(tmp_path, monkeypatch):
    options = write_takes(tmp_path, ON_TAKE_5 + "raise OSError('Please reduce your request rate')")
    arguments = tmp_path / "raw", tmp_path / "out"
    monkeypatch.setenv("FAILING", "1")
    for _ in range(2):
        assert convert(*arguments, **options)["counts"]["rejected"] == 1
        assert len(list(arguments[1].glob("*.tfrecord-*"))) == 8
    monkeypatch.delenv("FAILING")
    assert_all_takes(convert(*arguments, **options))
    assert len(read_episodes(arguments[1])) == 8


def raised_by(call):
    with pytest.raises(Exception) as caught:
        call()
    return caught.value


def test_whose_failure_an_error_is(tmp_path):
    (tmp_path / "junk").write_bytes(b"junk" * 1000)
    database = sqlite3.connect(tmp_path / "db")
    database.execute("pragma max_page_count = 1")
    the_machines = [
        raised_by(lambda: database.execute("create table t (x)")),
        raised_by(lambda: np.empty(1 << 50)),
        KeyError("Unable to open object (file read failed: errno = 5, error message = 'I/O')"),
        subprocess.CalledProcessError(-9, "ffmpeg"),
        subprocess.CalledProcessError(1, "unzip", stderr=b"write: No space left on device"),
        HttpError({"code": 503}),
        aiohttp.ClientPayloadError(),
        ExceptionGroup("threads", [OSError(errno.EMFILE, "")]),
    ]
    the_datas = [
        raised_by(lambda: h5py.File(tmp_path / "junk")),
        raised_by(lambda: av.open(tmp_path / "junk")),
        raised_by(lambda: sqlite3.connect(tmp_path / "junk").execute("select * from t")),
        raised_by((tmp_path / "absent.png").read_bytes),
        raised_by(lambda: (tmp_path / "junk").open("rb").seek(-5)),
        raised_by(lambda: float("[Errno 28] No space left on device")),
        raised_by(lambda: pickle.loads(b"cnUmpy\ndtype\n.")),
        av.error.OSError(errno.EIO, "Input/output error"),
        subprocess.CalledProcessError(1, "ffmpeg", stderr=b"moov atom not found"),
    ]
    assert [error for error in the_machines if not machine_cause(error)] == []
    assert [error for error in the_datas if machine_cause(error)] == []
