"""`trackway index`: another tool's RLDS is indexed and measured once, wherever it lies."""

import json
import logging
import os
import shutil
import tracemalloc

import numpy as np
import pytest

import trackway
from pipelines.indexing import dataset, index, read_ahead, run, worker
from tests import support
from tests.support import ROOT, assert_same, demo, make_dataset
from tests.support.commands import trackway_prints
from tests.support.foreign import varied_rlds
from trackway import TrackwayError
from trackway.data.sampling import measure
from trackway.data.storage import index as index_file
from trackway.data.storage import records, scan
from trackway.data.storage.examples import encode_example
from trackway.data.storage.schema import Field
from trackway.data.storage.stores import MmapStore
from trackway.files import NewerFormat
from trackway.trees import flatten

STATE = "observation/state"
SHARD = "arm-train.tfrecord-00001"


def episode(seed, length=6):
    """It ends in a filler, whose action would show in any statistic that counted it."""
    rng, is_last = np.random.default_rng(seed), np.arange(length) == length - 1
    return {
        STATE: rng.normal(size=(length, 3)).astype(np.float32),
        "action": np.where(is_last[:, None], 99, rng.normal(size=(length, 2))).astype(np.float32),
        "is_last": is_last,
    }


def shards_of(count, first_seed=0):
    return [
        [episode(first_seed + 2 * n, 4 + n), episode(first_seed + 2 * n + 1)] for n in range(count)
    ]


def write_shard(path, episodes):
    with path.open("wb") as file:
        for columns in episodes:
            lists = {
                f"steps/{k}": (Field(c.shape[1:], c.dtype.name), c) for k, c in columns.items()
            }
            records.write_record(file, encode_example(lists))


def write_dataset(folder, **splits):
    """RLDS without TFDS's seconds. A split is a list of shards, and those that exist are kept."""
    folder.mkdir(exist_ok=True)
    steps = {}
    for key, column in next(iter(splits.values()))[0][0].items():
        *groups, name = key.split("/")
        features = steps
        for group in groups:
            features = features.setdefault(group, {"featuresDict": {"features": {}}})
            features = features["featuresDict"]["features"]
        shape = {"dimensions": column.shape[1:]}
        features[name] = {"tensor": {"shape": shape, "dtype": column.dtype.name}}
    sequence = {"steps": {"sequence": {"feature": {"featuresDict": {"features": steps}}}}}
    (folder / "features.json").write_text(json.dumps({"featuresDict": {"features": sequence}}))
    listed, template = [], "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"
    for split, shards in splits.items():
        lengths = list(map(len, shards))
        listed.append({"name": split, "shardLengths": lengths, "filepathTemplate": template})
        for number, episodes in enumerate(shards):
            if not (path := folder / f"arm-{split}.tfrecord-{number:05}").exists():
                write_shard(path, episodes)
    (folder / "dataset_info.json").write_text(json.dumps({"name": "arm", "splits": listed}))
    return folder


@pytest.fixture
def arm(tmp_path):
    return write_dataset(tmp_path / "arm", train=shards_of(3), val=shards_of(1, 50))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def scanned(monkeypatch):
    """The name of each shard that a worker in this process begins to read."""
    names = []

    def spy(folder, store, stamp, *rest):
        names.append(stamp.name)
        return scan.scan_shard(folder, store, stamp, *rest)

    monkeypatch.setattr(worker, "scan_shard", spy)
    return names


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fields_in(folder):
    return json.loads((folder / "statistics.json").read_text())["fields"]


def load(entry, **settings):
    return trackway.load({"datasets": {"a": entry}, "batch_size": 8, "order": "global", **settings})


def assert_loads_as_a_scanned_copy(entry, folder, **settings):
    """And with no pass over the data."""
    copy = folder.with_name("scanned")
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("index-*", "statistics.json"))
    copy.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRACKWAY_CACHE", str(copy / "cache"))  # so that `expected` cannot fill ours
        expected = load({"path": str(copy)}, **settings)
        held_out = list(expected.validation("a"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRACKWAY_CACHE", str(copy / "another cache"))
        patch.setattr(scan, "_scan", lambda *_: pytest.fail("it scanned the shards"))
        patch.setattr(measure, "_measure", lambda needs, *_: pytest.fail(f"it measured {needs}"))
        data = load(entry, **settings)
        assert data.fingerprints == expected.fingerprints
        assert_same(data.statistics, expected.statistics, 1e-12)
        assert_same([data.batch(n) for n in range(3)], [expected.batch(n) for n in range(3)], 1e-6)
        assert_same(list(data.validation("a")), held_out, 1e-6)


def test_the_statistics_are_numpys_and_the_printed_config_loads(arm, out, scanned):
    before = contents(arm)
    printed = trackway_prints("index", arm, "--out", out, "--workers", 2)
    assert "train: 6 episodes, 33 steps; val: 2 episodes, 10 steps" in printed
    assert contents(arm) == before
    assert sorted(scanned) == sorted(path.name for path in arm.glob("*.tfrecord-*"))

    episodes, fields = [e for shard in shards_of(3) for e in shard], fields_in(out)
    assert fields.keys() == {STATE, "action"}
    for key, stop in ((STATE, None), ("action", -1)):
        values, entry = np.concatenate([e[key][:stop] for e in episodes], dtype=float), fields[key]
        assert entry["count"] == len(values)
        for name in ("mean", "std", "min", "max"):
            np.testing.assert_allclose(entry[name], getattr(values, name)(axis=0), 1e-12)
        expected = np.quantile(values, 0.25, axis=0, method="inverted_cdf")
        assert entry["quantiles"]["0.25"] == expected.tolist()

    config = json.loads(printed.partition("trackway.load(")[2].rstrip(")\n"))
    assert config == {"datasets": {"a": {"path": str(arm), "index": str(out)}}}
    assert_loads_as_a_scanned_copy(config["datasets"]["a"], arm)


def test_every_encoding_of_stock_tfds_is_measured_as_the_loader_would(tmp_path, out):
    folder, splits = varied_rlds(tmp_path / "tfds")
    indexed = index(tmp_path / "tfds", out)
    assert_loads_as_a_scanned_copy(indexed.config, folder)
    stored = {key for key, c in flatten(splits["train"][0]).items() if "observation" in key}
    assert {key.partition("/")[2] for key in stored - fields_in(out).keys()} == {
        "front",
        "side",
        "natural_language_instruction",
    }


def test_an_observation_that_is_one_tensor_and_a_dataset_with_no_train_split(tmp_path):
    columns = episode(0)
    columns["observation"] = columns.pop(STATE)
    folder = write_dataset(tmp_path / "plain", train=[[columns]])
    assert_loads_as_a_scanned_copy(index(folder).config, folder)
    folder = write_dataset(tmp_path / "held out", test=[[columns], []])
    assert index(folder).config == {"path": str(folder), "split": "test"}
    assert fields_in(folder)["observation"]["count"] == 6


def test_a_non_finite_field_is_left_for_the_loader_to_refuse(arm, out, caplog):
    first, second = shards_of(3)[1]
    first["action"][-1], second[STATE][2, 1] = np.nan, np.inf  # The first is only a filler.
    write_shard(arm / SHARD, [first, second])
    with caplog.at_level(logging.WARNING, "trackway"):
        entry = index(arm, out).config
    assert fields_in(out).keys() == {"action"}
    assert f"{STATE} is not measured" in caplog.text and "episode 3" in caplog.text
    with pytest.raises(TrackwayError, match=f"non-finite {STATE} in episode 3"):
        load(entry)
    assert np.isfinite(load(entry | {"exclude": [3]}).batch(0)["observation"]["state"]).all()


def test_a_read_only_dataset_needs_out_and_says_so_before_any_work(arm, out, scanned):
    arm.chmod(0o555)
    for unwritable in (None, arm / "below", arm / SHARD, arm / SHARD / "below"):
        with pytest.raises(TrackwayError, match=r"cannot be written into .* Give --out"):
            index(arm, unwritable)
    assert not scanned
    assert_loads_as_a_scanned_copy(index(arm, out).config, arm)


def test_only_unfinished_changed_and_appended_shards_are_read(arm, out, scanned, monkeypatch):
    def fail_after_two(store, *ranges, read=MmapStore.read):
        if len(set(scanned)) > 2:
            raise OSError("Input/output error")
        return read(store, *ranges)

    with monkeypatch.context() as patch, pytest.raises(TrackwayError) as stopped:
        patch.setattr(MmapStore, "read", fail_after_two)
        patch.setattr("pipelines.conversion.worker._RETRY_DELAYS", (0,))
        index(arm, out, workers=1)
    assert stopped.match("Input/output error.*Repeat the command")
    assert "damaged" not in str(stopped.value) and not list(out.glob("*.zip"))

    def read_again():
        scanned.clear()
        assert index(arm, out, workers=1).shards_read == len(scanned)
        return scanned

    (left := out / f".{'0' * 32}.partial").touch()  # as a kill would leave
    finished = scanned[:2]
    assert len(read_again()) == 2 and not set(finished) & set(scanned) and not left.exists()
    published = contents(out)
    assert read_again() == [] and contents(out) == published

    write_shard(arm / SHARD, [episode(70), episode(71)])
    write_dataset(arm, train=shards_of(4), val=shards_of(1, 50))
    assert sorted(read_again()) == [SHARD, "arm-train.tfrecord-00003"]
    assert_loads_as_a_scanned_copy({"path": str(arm), "index": str(out)}, arm)
    assert len(list(out.glob("index-receipts/*.npz"))) == 5


def test_large_receipts_are_removed_and_a_repeat_still_reads_nothing(arm, out, monkeypatch):
    monkeypatch.setattr(run, "_ALWAYS_KEPT_BYTES", 0)
    assert [index(arm, out).shards_read for _ in range(2)] == [4, 0]
    assert [path.name for path in (out / "index-receipts").iterdir()] == ["record.json"]


def test_a_shard_changed_on_purpose_is_cured_though_its_size_and_time_are_kept(tmp_path):
    episodes = [episode(seed) for seed in range(200)]  # A loader compares few of these on opening.
    folder = write_dataset(tmp_path / "arm", train=[episodes])
    entry, shard = index(folder).config, folder / "arm-train.tfrecord-00000"
    status, episodes[1] = shard.stat(), episode(1000)
    write_shard(shard, episodes)
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(TrackwayError, match="changed on purpose, run `trackway index`"):
        load(entry).sample("a", 1, 0)
    index(folder)
    assert_loads_as_a_scanned_copy(entry, folder)


def test_a_change_that_the_file_system_hides_is_found_as_a_loader_finds_it(arm, out, monkeypatch):
    for module in (dataset, worker):
        monkeypatch.setattr(module, "shard_version", lambda path: "never changes")
    index(arm, out)
    write_shard(arm / SHARD, [episode(70, 5), episode(71)])
    assert_loads_as_a_scanned_copy(index(arm, out).config, arm)


def test_damage_to_any_file_in_out_is_cured(arm, out, monkeypatch):
    entry = index(arm, out).config
    for path in (out / "index-train.zip", *out.glob("index-receipts/*.npz")):
        data = bytearray(path.read_bytes())
        data[4100 if path.suffix == ".zip" else 100] ^= 1
        path.write_bytes(data)
    monkeypatch.setattr(index_file, "_WORDS_ALWAYS_CHECKED", 0)  # as with a large index
    with pytest.raises(TrackwayError, match="damaged"):
        load(entry).batch(0)
    assert index(arm, out).shards_read == 3
    for name in ("statistics.json", "index-val.zip", "index-receipts/record.json"):
        os.truncate(out / name, 60)
    index(arm, out)
    assert_loads_as_a_scanned_copy(entry, arm)


def test_a_damaged_shard_is_named_but_a_byte_changed_in_transit_is_read_again(
    arm, out, monkeypatch
):
    sound = (arm / SHARD).read_bytes()
    (arm / SHARD).write_bytes(sound[:-9])
    with pytest.raises(TrackwayError, match=f"{SHARD} is damaged: it is truncated"):
        index(arm, out)
    (arm / SHARD).write_bytes(sound)
    faults = [1]

    def garble_once(store, shards, *bounds, read=MmapStore.read):
        (piece,) = read(store, shards, *bounds)
        return [piece ^ faults.pop() if faults else piece]

    with monkeypatch.context() as patch:
        patch.setattr(MmapStore, "read", garble_once)
        entry = index(arm, out, workers=1).config
    assert not faults
    assert_loads_as_a_scanned_copy(entry, arm)


def test_a_shard_that_is_being_written_is_not_called_damaged(arm, out, monkeypatch):
    def shrink_first(folder, store, stamp, *rest):
        os.truncate(folder / stamp.name, 100)
        return scan.scan_shard(folder, store, stamp, *rest)

    monkeypatch.setattr(worker, "scan_shard", shrink_first)
    with pytest.raises(TrackwayError, match="changed while it was being indexed"):
        index(arm, out)


def test_a_format_1_index_is_upgraded_and_the_converters_statistics_stay(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/v1/corridor", tmp_path / "corridor")
    before = contents(folder)
    old = index_file.open_index_file(folder / "index-train.zip")
    index(folder)
    new = index_file.open_index_file(folder / "index-train.zip")
    assert (type(old).__name__, type(new).__name__) == ("WholeIndex", "PagedIndex")
    assert new.fingerprint == old.fingerprint
    changed = {path.name for path, data in before.items() if path.read_bytes() != data}
    assert changed == {"index-train.zip", "index-val.zip"}


def test_a_converted_datasets_deltas_are_measured_or_else_kept(tmp_path, out):
    make_dataset(folder := tmp_path / "own", [demo(9, seed) for seed in range(3)], scales=[1, 4])
    index(folder, out)
    assert "delta/4/state" in fields_in(out)
    assert_same(fields_in(out), fields_in(folder), 1e-12)

    (folder / "manifest.json").unlink()  # which says what the deltas are
    stale = json.loads((folder / "statistics.json").read_text()) | {"fingerprint": "earlier"}
    (folder / "statistics.json").write_text(json.dumps(stale))
    index(folder)
    assert "delta/4/state" in fields_in(folder)


@pytest.mark.parametrize("text", ['{"action": {"mean": [0]}}', "mean,std\n0,1\n"])
def test_another_tools_statistics_are_never_overwritten(arm, text, caplog):
    (arm / "statistics.json").write_text(text)
    with caplog.at_level(logging.WARNING, "trackway"):
        index(arm)
    assert (arm / "statistics.json").read_text() == text and (arm / "index-train.zip").exists()
    assert "another tool's" in caplog.text and "--out" in caplog.text


def test_out_may_hold_a_copys_index_but_not_another_datasets(tmp_path, out, monkeypatch):
    episodes = [episode(seed) for seed in range(9)]
    first = write_dataset(tmp_path / "first", train=[episodes])
    index(first, out)
    published = {path: data for path, data in contents(out).items() if path.parent == out}
    other = write_dataset(tmp_path / "other", train=shards_of(1))
    # Only reading all of this one shows that it is no copy.
    nearly = write_dataset(tmp_path / "nearly", train=[[episodes[0], episode(99), *episodes[2:]]])
    monkeypatch.setattr(scan, "_RECORDS_COMPARED", 2)
    monkeypatch.setattr(scan, "_RECORDS_COMPARED_IN_A_COPY", 2)
    for folder in (other, nearly):
        with pytest.raises(TrackwayError, match=f"holds the index of {first}.*--out"):
            index(folder, out)
    with pytest.raises(TrackwayError, match="another dataset's folder"):
        index(first, other)
    assert contents(out).items() >= published.items()

    moved = first.rename(tmp_path / "moved")
    index(moved, out)
    write_shard(moved / "arm-train.tfrecord-00000", episodes[::-1])  # Now it is this one's own.
    assert_loads_as_a_scanned_copy(index(moved, out).config, moved)


def test_an_index_of_a_later_release_is_left_alone(arm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(index_file, "INDEX_VERSION", 99)
        index(arm)
    before = contents(arm)
    with pytest.raises(NewerFormat, match="Upgrade Trackway"):
        index(arm)
    assert contents(arm) == before


@pytest.fixture
def s3(monkeypatch):
    """A client of moto's S3 server on loopback, which has the bucket `lab`."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {"ENDPOINT_URL": endpoint, "REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}
    for name, value in (variables | {"ACCESS_KEY_ID": "x", "SECRET_ACCESS_KEY": "x"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
    client.create_bucket(Bucket="lab")
    yield client
    server.stop()


def upload(s3, paths, prefix):
    for path in paths:
        s3.put_object(Bucket="lab", Key=f"{prefix}/{path.name}", Body=path.read_bytes())


def test_a_dataset_in_a_bucket_is_indexed_and_follows_a_replaced_shard(s3, arm, out, monkeypatch):
    monkeypatch.setattr(read_ahead, "PIECE_BYTES", 250)  # Records then lie across pieces.
    upload(s3, arm.iterdir(), "arm/1.0.0")
    entry = index("s3://lab/arm", out, workers=2).config
    assert entry == {"path": "s3://lab/arm/1.0.0", "index": str(out)}
    assert_loads_as_a_scanned_copy(entry, arm)

    write_shard(arm / SHARD, [episode(70, 5), episode(71)])  # of the same size
    upload(s3, [arm / SHARD], "arm/1.0.0")
    assert [index("s3://lab/arm", out).shards_read for _ in range(2)] == [1, 0]
    assert_loads_as_a_scanned_copy(entry, arm)
    assert s3.list_objects_v2(Bucket="lab", Prefix="arm/")["KeyCount"] == 6


def test_out_may_be_remote(arm, tmp_path):
    """An in-memory file system stands in for a bucket: no local file call can reach it."""
    out = f"memory://{tmp_path.name}/out"
    assert [index(arm, out).shards_read for _ in range(2)] == [4, 0]
    assert_loads_as_a_scanned_copy({"path": str(arm), "index": out}, arm)


def test_reading_ahead_fetches_each_byte_once_and_takes_no_short_answer_for_the_end(
    arm, monkeypatch
):
    monkeypatch.setattr(read_ahead, "PIECE_BYTES", 64)
    stamp, asked = scan.ShardStamp.of(arm / SHARD, 2), []

    class Store(MmapStore):
        def read(self, shards, starts, stops):
            asked.extend(starts)
            return super().read(shards, starts, stops)

    store = read_ahead.ReadAhead(Store(arm), stamp)
    pieces = [store.read([SHARD], [at], [at + 100])[0] for at in range(0, stamp.size, 100)]
    assert b"".join(pieces) == (arm / SHARD).read_bytes()
    assert sorted(asked) == list(range(0, stamp.size, 64))
    os.truncate(arm / SHARD, 30)
    with pytest.raises(OSError, match="64 bytes gave 30"):
        read_ahead.ReadAhead(Store(arm), stamp).read([SHARD], [0], [10])


@pytest.mark.long
def test_two_worker_processes_read_a_bucket(s3, arm, tmp_path):
    upload(s3, arm.iterdir(), "far")
    processes = "--direct_running_mode=multi_processing", "--direct_num_workers=2"
    support.run("trackway", "index", "s3://lab/far", "--out", "out", "--", *processes, cwd=tmp_path)
    assert_loads_as_a_scanned_copy({"path": "s3://lab/far", "index": str(tmp_path / "out")}, arm)


@pytest.mark.long
def test_the_launchers_memory_does_not_grow_with_the_frames(tmp_path):
    """Each step has a text, which takes as much of the index as a frame: 8 bytes."""
    steps, peaks = 100_000, []
    lists = {"steps/language_instruction": (Field((), "string", "text"), [b"go"] * steps)}
    for count in (2, 16, 64):  # The first only warms up.
        folder = write_dataset(tmp_path / str(count), train=[[{"x": np.zeros(1)}]] * count)
        features = (folder / "features.json").read_text().replace('"x"', '"language_instruction"')
        (folder / "features.json").write_text(features.replace('"tensor"', '"text"'))
        for path in folder.glob("*.tfrecord-*"):
            with path.open("wb") as file:
                records.write_record(file, encode_example(lists))
        tracemalloc.start()
        assert index(folder, workers=1).splits["train"]["steps"] == count * steps
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 2 * 48 * steps
