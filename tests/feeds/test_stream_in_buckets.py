"""The `stream` feed on S3 and GCS: the batches of a disk, through the loader's own client."""

import datetime
import itertools
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
from upath import UPath

import pipelines
import trackway
from pipelines.stream import paths, records
from pipelines.stream.arrays import tf
from tests.support import assert_same, demo, make_dataset
from tests.support.bucket import DROP_IN_BODY, SHARDS
from tests.support.training import train
from trackway import TrackwayError, buckets
from trackway.data.storage.bucket import AccessDenied, BucketError, BucketPath, NoCredentials
from trackway.data.storage.records import write_record
from trackway.data.storage.schema import Shard


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    episodes = [demo(5 + 3 * seed, seed) for seed in range(10)]
    place = tmp_path_factory.mktemp("streamed") / "arm [1]"
    return Path(make_dataset(place, episodes, shard_bytes=1, val_fraction=0.2))


def load(path, **dataset):
    datasets = {"d": {"path": str(path), **dataset}}
    return trackway.load({"datasets": datasets, "feed": "stream", "batch_size": 64})


def take(batches, count=8):
    return list(itertools.islice(batches, count))


def read_shard(url, name="a.tfrecord"):
    records_of = records.RecordReader().opener(BucketPath(url), [Shard(name, 0)])
    return tf.data.Dataset.range(1).flat_map(records_of).as_numpy_iterator()


@pytest.mark.parametrize(
    ("scheme", "split"),
    [
        ("s3", "train"),
        pytest.param("gs", "train[1:6]", marks=pytest.mark.long),
        pytest.param("memory", "train", marks=pytest.mark.long),
    ],
)
def test_streamed_batches_equal_those_of_a_local_copy(bucket, folder, scheme, split):
    assert len(list(folder.glob("*train.tfrecord*"))) > 2
    url = bucket.upload(folder).replace("s3:", f"{scheme}:")
    if scheme == "memory":
        buckets.upload(folder, UPath(url), "")
    bucket.fail(503, every=5)
    bucket.fail(DROP_IN_BODY, SHARDS, every=7)
    far, near = load(url, split=split), load(folder, split=split)
    assert_same(take(pickle.loads(pickle.dumps(far)).batches(3)), take(near.batches(3)))
    assert (far.sizes, far.statistics) == (near.sizes, near.statistics)
    assert scheme == "memory" or any(r.fault for r in bucket.requests(part=SHARDS))


@pytest.mark.parametrize("read_bytes", [5, 100, 1 << 20])
def test_records_are_tensorflows_wherever_reads_end(bucket, tmp_path, monkeypatch, read_bytes):
    monkeypatch.setattr(records, "_BYTES_PER_READ", read_bytes)
    rng = np.random.default_rng(0)
    written = [b"", b"\0\0", rng.bytes(84), rng.bytes(999) + b"\0", *[b"\0" * 30] * 5]
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        for record in written:
            writer.write(record)
    (tmp_path / "empty.tfrecord").touch()
    url = bucket.upload(tmp_path)
    assert list(read_shard(url)) == written and not list(read_shard(url, "empty.tfrecord"))
    fetched = sum(request.size for request in bucket.requests(url, SHARDS))
    assert fetched == (tmp_path / "a.tfrecord").stat().st_size


def test_a_long_shard_is_read_only_a_little_ahead(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_BYTES_PER_READ", 1000)
    with (tmp_path / "a.tfrecord").open("wb") as file:
        for _ in range(200):
            write_record(file, bytes(484))
    url = bucket.upload(tmp_path)
    assert len(take(read_shard(url), 6)) == 6
    sizes = [request.size for request in bucket.requests(url, SHARDS)]
    assert set(sizes) == {1000} and len(sizes) <= 3 + 2


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        (3, "record header at byte 0 fails"),
        (20, "record at byte 0 fails"),
        (130, "record at byte 116 fails"),
        (-1, "truncated inside the record at byte 116"),
        (-110, "truncated inside the record at byte 116"),
    ],
)
def test_damage_is_found_and_the_shard_named(bucket, tmp_path, monkeypatch, place, cause):
    monkeypatch.setattr(records, "_BYTES_PER_READ", 70)
    with (path := tmp_path / "a.tfrecord").open("wb") as file:
        for _ in range(2):
            write_record(file, bytes(100))
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content[:place] if place < 0 else content)
    with pytest.raises(tf.errors.OpError, match=f"a.tfrecord is damaged: .*{cause}"):
        list(read_shard(bucket.upload(tmp_path)))


@pytest.mark.long
def test_a_failing_store_is_named_and_not_taken_for_damage(bucket, folder):
    data = load(url := bucket.upload(folder))
    batches = pipelines.batches(data)
    next(batches)
    bucket.fail(403, SHARDS)
    with pytest.raises(AccessDenied, match=r"tfrecord\S+ may not be read"):
        take(batches, 1000)
    bucket.mend()
    bucket.fail(503, SHARDS)
    with pytest.raises(BucketError, match=r"tfrecord\S+ cannot be read.*503"):
        list(data.validation("d"))
    bucket.mend()
    assert_same(list(data.validation("d")), list(load(folder).validation("d")))
    shard = min(folder.glob("*train.tfrecord*"))
    bucket.put(f"{url}/{shard.name}", shard.read_bytes()[::-1])
    with pytest.raises(BucketError, match="was replaced"):
        take(data.batches())


@pytest.mark.long
def test_batches_close_while_a_read_ahead_hangs(bucket, folder, monkeypatch):
    batches = load(bucket.upload(folder)).batches()
    next(batches)
    hanging, released = threading.Event(), threading.Event()
    monkeypatch.setattr(records._Shards, "_fetch", lambda *_: (hanging.set(), released.wait()))
    while not hanging.wait(0.2):
        next(batches)
    closing = threading.Thread(target=batches.close)
    closing.start()
    closing.join(60)
    is_stuck = closing.is_alive()
    released.set()
    assert not is_stuck


@pytest.mark.long
def test_a_run_on_unindexed_data_in_s3_trains_and_resumes_as_on_a_disk(bucket, folder, tmp_path):
    url, weights = bucket.upload(folder), []
    bucket.delete(f"{url}/index-train.zip")
    with pytest.raises(TrackwayError, match='"feed": "stream"'):
        trackway.load({"datasets": {"d": {"path": url}}})
    for name, path in (("far", url), ("near", folder)):
        for steps in (2, 4):
            last = train(tmp_path / name, {"d": path}, {"feed": "stream"}, steps=steps)
        weights.append(last)
    for far, near in zip(*map(tf.nest.flatten, weights), strict=True):
        np.testing.assert_allclose(far, near, atol=1e-5)  # One measures its own statistics.


def test_only_gcs_is_left_to_tensorflow_for_a_service_or_without_credentials(bucket, monkeypatch):
    with pytest.raises(TrackwayError, match=r"service cannot read s3://lab/arm\. Copy"):
        records.RecordReader(is_exported=True).opener(BucketPath("s3://lab/arm"), [])
    assert paths.for_tensorflow(BucketPath("gcs://lab/arm")) == "gs://lab/arm"

    def refuse(_):
        raise NoCredentials("no token")

    monkeypatch.setattr(BucketPath, "is_dir", refuse)
    monkeypatch.setattr(paths, "for_tensorflow", lambda _: "ram://in-place-of-gcs")
    assert paths.is_read_by_tensorflow(paths.stream_path("gs://lab/arm"))
    with pytest.raises(NoCredentials):
        paths.stream_path("s3://lab/arm")


def test_an_objects_time_is_rounded_as_tensorflow_rounds_it():
    time = datetime.datetime.fromisoformat("2016-04-29T23:15:24.896Z")
    # In 32 bits, 24.896 is 24.895999908..., and the nearest number to its nanoseconds ends in 936.
    assert paths._nanoseconds(time) == 1461971724_895999936
