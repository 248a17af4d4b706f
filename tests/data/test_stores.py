"""Every store gives the batches that mapped files give."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from upath import UPath

import trackway
from tests.support import assert_same, demo, make_dataset, smooth_frames
from tests.support.foreign import varied_rlds
from trackway import CachedStore, FsspecStore, MmapStore, TrackwayError, buckets


class Counting(FsspecStore):
    calls = ranges = size = 0

    def read(self, shards, starts, stops):
        pieces = super().read(shards, starts, stops)
        self.calls, self.ranges = self.calls + 1, self.ranges + len(shards)
        self.size += sum(map(len, pieces))
        return pieces


def small_cache(folder):
    return CachedStore(FsspecStore(folder), max_bytes=2000, block_bytes=100)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    def episode(n):
        more = {
            "top": smooth_frames(n, seed=n),
            "wide": np.arange(n) / 3,
            "count": np.arange(n) ** 3,
        }
        return demo(n, n, final=n % 2 == 0, **more)

    folder = tmp_path_factory.mktemp("stores") / "d[1]"
    return Path(make_dataset(folder, [episode(n) for n in (1, 2, 9, 30)], shard_bytes=9000))


@pytest.mark.parametrize("open_store", [FsspecStore, small_cache])
@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_bucket_gives_the_batches_of_a_disk(converted, tmp_path, open_store, is_foreign, cache):
    folder = varied_rlds(tmp_path)[0] if is_foreign else converted
    config = (
        {"images": {"front": [8, 8]}, "language": True}
        if is_foreign
        else {"images": {"top": [8, 8]}}
    )
    config |= {"n_obs": 2, "n_action": 4, "scales": [1, 7], "goal": {}, "batch_size": 24}
    bucket = UPath(f"memory://{tmp_path.name}/d[1]")
    buckets.upload(folder, bucket, "dataset_info.json")
    uploaded = buckets.files_under(bucket)
    far = trackway.load({"datasets": {"d": {"path": str(bucket)}}, **config}, open_store=open_store)
    near = trackway.load({"datasets": {"d": {"path": folder}}, "order": "runs", **config})
    assert far.statistics == near.statistics and buckets.files_under(bucket) == uploaded
    assert_same([far.batch(0), far.batch(5)], [near.batch(0), near.batch(5)])
    assert_same(pickle.loads(pickle.dumps(far)).batch(1), near.batch(1))


def test_a_store_is_asked_once_and_only_for_the_blocks_that_were_drawn(converted):
    store, config = Counting(converted), {"state": ["state"], "n_action": 2, "batch_size": 3}
    data = trackway.load(
        {"datasets": {"d": {"path": converted}}, **config}, open_store=lambda _: store
    )
    store.calls = store.size = 0
    data.batch(0)
    assert store.calls == 1 and store.size <= 3 * 2 * 4096


def test_a_cache_keeps_to_its_limit_and_spares_requests(tmp_path):
    content = np.random.default_rng(0).integers(256, size=1000, dtype=np.uint8)
    (tmp_path / "shard").write_bytes(content.tobytes())
    inner = Counting(tmp_path)
    store = CachedStore(inner, max_bytes=300, block_bytes=100)
    store.prefetch(["shard"], [150], [350])
    assert_same({"a": store.read(["shard"], [120], [399])[0]}, {"a": content[120:399]})
    assert (inner.calls, store.held_bytes) == (1, 300)
    for any_store in (store, MmapStore(tmp_path), inner):
        pieces = any_store.read(["shard"] * 3, [0, 950, 7], [1000, 2000, 7])
        assert [piece.tolist() for piece in pieces] == [
            content.tolist(),
            content[950:].tolist(),
            [],
        ]
    assert store.held_bytes <= 300


def test_a_store_that_gives_too_few_bytes_is_an_error(converted):
    class Short(FsspecStore):
        lost = 0

        def read(self, shards, starts, stops):
            return super().read(shards, starts, stops - self.lost if self.lost else stops)

    store = Short(converted)
    data = trackway.load({"datasets": {"d": {"path": converted}}}, open_store=lambda _: store)
    store.lost = 1
    with pytest.raises(TrackwayError, match=r"tfrecord-\d+ is damaged: its store gave"):
        data.batch(0)
