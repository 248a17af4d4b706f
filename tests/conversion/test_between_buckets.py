"""Converting between buckets: the result, and the requests and bytes that it takes."""

import collections
import functools
import gc
import http.server
import json
import pickle
import threading
import time

import h5py
import numpy as np
import pytest

import trackway
from pipelines.conversion.work import Work
from pipelines.indexing import index
from pipelines.sources import range_cache
from pipelines.sources.formats import shipped_formats
from pipelines.sources.listing import absolute
from pipelines.sources.remote import as_source, trusted
from tests.support import assert_same, convert, demo, make_dataset, read_episodes, run, write_demos
from tests.support.bucket import LISTINGS, NAME
from tests.support.recordings import READER, write_recordings
from tests.support.samples import SAMPLES, SETTINGS
from trackway import TrackwayError


def upload_files(bucket, folder, count):
    for number in range(count):
        write_demos(folder / f"{number}.h5", [demo(5, number)])
    return bucket.upload(folder)


def assert_same_files(copy, local):
    names = [path.name for path in local.glob("*.tfrecord-*")]
    assert names and {path.name for path in copy.glob("*.tfrecord-*")} == set(names)
    for name in (*names, "statistics.json", "dataset_info.json", "features.json"):
        assert (copy / name).read_bytes() == (local / name).read_bytes(), name


@pytest.mark.long
@pytest.mark.parametrize("name", shipped_formats())
def test_each_format_is_read_from_s3_once(bucket, tmp_path, name):
    (tmp_path / "raw").mkdir()
    SAMPLES[name](tmp_path / "raw")
    convert(tmp_path / "raw", tmp_path / "local", **SETTINGS.get(name, {}))
    raw = bucket.upload(tmp_path / "raw")
    convert(raw, tmp_path / "out", workers=2, **SETTINGS.get(name, {}))
    assert_same_files(tmp_path / "out", tmp_path / "local")
    size = sum(path.stat().st_size for path in (tmp_path / "raw").rglob("*") if path.is_file())
    assert 0 < sum(request.size for request in bucket.requests(raw)) <= 1.5 * size
    assert not list(absolute(range_cache.range_cache().folder).iterdir())


def test_a_task_takes_five_requests_and_nothing_is_renamed(bucket, tmp_path):
    counts = {}
    for tasks in (3, 9):
        raw = upload_files(bucket, tmp_path / f"raw{tasks}", tasks)
        bucket.forget()
        convert(tmp_path / f"raw{tasks}", out := f"{raw}-out", shard_bytes=1)
        counts[tasks] = collections.Counter(
            "LIST" if request.key == LISTINGS else request.method for request in bucket.requests()
        )
    assert counts[9] - counts[3] == {"PUT": 2 * 6, "GET": 3 * 6}
    assert counts[9].total() <= 8 * 9 and "DELETE" not in counts[9]

    bucket.forget()
    write_demos(tmp_path / "raw9/9.h5", [demo(5, 9)])
    convert(tmp_path / "raw9", out, shard_bytes=1)
    fetched = [r.key for r in bucket.requests(out, ".npz") if r.method == "GET"]
    assert sorted(collections.Counter(fetched).values()) == [1] * 9 + [2]  # The new task looks too.
    assert [request.method for request in bucket.requests(out, ".tfrecord")] == ["PUT"]
    assert trackway.load({"datasets": {"d": {"path": out}}}).sizes == {"d": 50}


def test_lost_and_damaged_files_in_a_bucket_are_written_again(bucket, tmp_path):
    raw = upload_files(bucket, tmp_path / "raw", 4)
    convert(raw, out := f"{raw}-out", shard_bytes=1)
    before = bucket.download(out, tmp_path / "before")
    lost, flipped, *_ = sorted(before.glob("*.tfrecord-*"))
    time.sleep(1.1)  # A bucket's times are whole seconds.
    bucket.delete(f"{out}/{lost.name}")
    bucket.put(
        f"{out}/{flipped.name}", flipped.read_bytes()[:-9] + b"x" + flipped.read_bytes()[-8:]
    )
    bucket.put(f"{out}/receipts/00002.npz", b"")
    bucket.forget()
    convert(raw, out, shard_bytes=1)
    assert sum(request.method == "PUT" for request in bucket.requests(out, ".tfrecord")) == 3
    assert_same_files(bucket.download(out, tmp_path / "after"), before)


def test_a_bucket_is_never_created_and_another_folder_never_taken(bucket, tmp_path):
    raw = upload_files(bucket, tmp_path / "raw", 1)
    with pytest.raises(TrackwayError, match="its bucket does not exist"):
        convert(raw, f"s3://{NAME}-misspelt/out")
    assert [r.key for r in bucket.requests() if r.method == "PUT"] == ["out/receipts/plan.json"]
    with pytest.raises(TrackwayError, match="holds files"):
        convert(tmp_path / "raw", raw)
    with pytest.raises(TrackwayError, match="is a file"):
        convert(tmp_path / "raw", f"{raw}/0.h5")


def test_a_file_that_is_replaced_while_it_is_read_stops_the_reader(bucket):
    bucket.put(url := f"s3://{NAME}/replaced", bytes(1 << 20))
    path = as_source(absolute(url))
    with pytest.raises(TrackwayError, match="FileExpired"), trusted(path), path.open("rb") as file:
        file.read(10)
        bucket.put(url, b"x" * (1 << 20))
        file.read()
    assert path.read_bytes() == b"x" * (1 << 20)


def test_a_reader_has_what_the_stores_own_paths_and_files_have(bucket, tmp_path):
    (tmp_path / "log.txt").write_bytes(content := b"".join(b"row %d\n" % n for n in range(9000)))
    (tmp_path / "other.txt").touch()
    plain = absolute(bucket.upload(tmp_path))

    def observed(folder):
        path, fs = folder / "log.txt", folder.fs
        with path.open("rb") as file, path.open(encoding="ascii") as text:
            parts = file.readline(), file.readuntil(b"5"), file.read(1 << 50), file.read(1)
            about = file.full_name, file.size, file.details["ETag"], len(list(text))
        again = pickle.loads(pickle.dumps(path.open("rb"))).read()
        listed = fs.find(folder.path, prefix="log"), sorted(map(str, folder.glob("o*")))
        return parts, about, again, listed, fs.modified(path.path), fs.metadata(path.path)

    assert observed(as_source(plain)) == observed(plain) and observed(plain)[2] == content


def test_a_web_server_without_ranges_whose_failures_look_like_missing_files(tmp_path, monkeypatch):
    class Handler(http.server.SimpleHTTPRequestHandler):
        status = None

        def send_head(self):
            is_failing = self.status and self.path.endswith("b.h5")
            return self.send_error(self.status) if is_failing else super().send_head()

        def log_message(self, *_):
            pass

    for seed, name in enumerate("ab"):
        write_demos(tmp_path / f"raw/{name}.h5", [demo(5000, seed)])
    convert(tmp_path / "raw", tmp_path / "local")
    monkeypatch.setattr("trackway.transfers._FIRST_WAIT", 0.0001)
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/raw/"
        Handler.status = 503
        with pytest.raises(TrackwayError, match=r"b\.h5.*503.*nothing about the data"):
            convert(url, tmp_path / "out", skip_bad=True)
        Handler.status = None
        convert(url, tmp_path / "out")
        server.shutdown()
    assert_same_files(tmp_path / "out", tmp_path / "local")


def test_indexing_outlasts_throttling(bucket, tmp_path):
    url = bucket.upload(
        make_dataset(tmp_path / "arm", [demo(5, n) for n in range(3)], shard_bytes=1)
    )
    index(url, tmp_path / "local", workers=1)
    bucket.fail(503, every=5)
    for shards_read in (3, 0):
        assert index(url, f"{url}-index", workers=1).shards_read == shards_read
    copy = bucket.download(f"{url}-index", tmp_path / "copy")
    assert (copy / "statistics.json").read_text() == (
        tmp_path / "local/statistics.json"
    ).read_text()


def test_garbage_is_never_collected_on_the_io_thread_while_h5py_waits(bucket, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(40):
            file[str(number)] = np.full(20_000, number)
    path = as_source(absolute(f"{bucket.upload(tmp_path)}/a.h5"))
    collectors, sums = collections.Counter(), []

    def note(*_):
        collectors[threading.current_thread().name] += 1

    def read():
        with trusted(path), path.open("rb") as remote, h5py.File(remote) as file:
            gc.callbacks.append(note)
            for number in range(40):
                cycle = [file[str(number)]]
                cycle.append(cycle)
                sums.append(cycle[0][:].sum())
            gc.callbacks.remove(note)

    reader = threading.Thread(target=read, name="reader", daemon=True)
    reader.start()
    reader.join(60)
    assert sums == [20_000 * number for number in range(40)]
    assert collectors.keys() == {"reader"} and gc.isenabled()


@pytest.mark.parametrize("seed", range(3))
def test_cached_files_give_the_right_bytes_in_bounded_room(tmp_path, monkeypatch, seed):
    for name, size in {"_LEAST_BYTES": 16, "_REGION_BYTES": 256}.items():
        monkeypatch.setattr(range_cache, name, size)
    rng = np.random.default_rng(seed)
    content = rng.bytes(3001)
    files = [  # as in two processes
        range_cache.CachedRanges(
            range_cache.RangeCache(str(tmp_path), 700),
            "key",
            len(content),
            lambda a, b: content[a:b],
        )
        for _ in range(2)
    ]
    for _ in range(300):
        file, start, size = files[rng.integers(2)], rng.integers(3100), rng.integers(600)
        count = file.fill(memoryview(buffer := bytearray(size)), start)
        assert buffer[:count] == content[start : start + size]
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 2 * 700


def test_requests_grow_while_reading_runs_on(tmp_path):
    asked = []

    def fetch(start, stop):
        asked.append(stop - start)
        return bytes(stop - start)

    file = range_cache.CachedRanges(range_cache.RangeCache(str(tmp_path), 0), "key", 1 << 30, fetch)
    for megabyte in (900, 500, 700):
        file.fill(memoryview(bytearray(100)), megabyte << 20)
    assert asked == [32 << 10] * 3
    for start in range(0, 40_000_000, 10_000):
        file.fill(memoryview(bytearray(10_000)), start)
    assert len(asked) < 30 and sum(asked) < 1.1 * 40e6


@pytest.mark.long
def test_dask_converts_between_buckets_despite_a_killed_worker_and_throttling(bucket, tmp_path):
    from distributed import LocalCluster

    write_recordings(tmp_path / "raw", 12)
    # The launcher reads the first five takes and the last. The first worker to read take 7 dies.
    die = (
        "if self.path.stem == 'take7' and not os.path.exists(mark := os.environ.get('MARK', '/')):\n"
        "            open(mark, 'w').write(str(os.getpid())), os.kill(os.getpid(), 9)\n        log ="
    )
    (reader := tmp_path / "teleop.py").write_text("import os\n" + READER.replace("log =", die))
    settings = {"shard_bytes": 1, "val_fraction": 0.3}
    expected = convert(tmp_path / "raw", tmp_path / "local", format=reader, **settings)
    raw = bucket.upload(tmp_path / "raw")
    bucket.fail(503, every=5)
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        env={"MARK": str(tmp_path / "killed"), "TMPDIR": str(tmp_path)},
    ) as cluster:
        run(
            *("trackway", "convert", raw, out := f"{raw}-out", "--format", reader, "--skip-bad"),
            *(f"--config.{name}={value}" for name, value in settings.items()),
            *("--", "--runner=apache_beam.runners.dask.dask_runner.DaskRunner"),
            f"--dask_client_address={cluster.scheduler_address}",
        )
    requests = bucket.requests()
    assert (tmp_path / "killed").exists()
    assert sum(request.fault == 503 for request in requests) == len(requests) // 5
    assert {"GET", "HEAD", "PUT"} <= {request.method for request in requests if request.fault}
    bucket.mend()
    copy = bucket.download(out, tmp_path / "copy")
    assert_same_files(copy, tmp_path / "local")
    assert_same(read_episodes(copy), read_episodes(tmp_path / "local"))
    manifest = json.loads((copy / "manifest.json").read_text())
    assert manifest["episodes"] == expected["episodes"] and manifest["rejected"] == []
    assert len(Work(copy).finished()) == 12
    configs = (
        {"datasets": {"d": {"path": p}}, "order": "global"} for p in (out, tmp_path / "local")
    )
    assert_same(*(trackway.load(config).batch(0) for config in configs))
