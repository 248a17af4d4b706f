"""A large episode is written and indexed from its pieces, without a second copy."""

import io
import tracemalloc

import google_crc32c
import h5py
import numpy as np
import pytest
import tensorflow as tf

from pipelines.conversion.work import Work
from tests.support import convert, demo, write_demos
from trackway.data.storage import records
from trackway.data.storage.examples import encode_record
from trackway.data.storage.indexer import ShardIndexer
from trackway.data.storage.pieces import Pieces
from trackway.data.storage.schema import TEXT, Field, Schema


def test_pieces_slice_as_their_bytes_do():
    rng = np.random.default_rng(0)
    parts = [rng.bytes(size) for size in (0, 3, 0, 0, 1, 7, 2, 0)]
    pieces, whole = Pieces([*parts[:5], *map(memoryview, parts[5:])]), b"".join(parts)
    assert [pieces[at] for at in range(len(pieces))] == list(whole)
    for start in range(15):
        assert [pieces[start:stop] for stop in range(15)] == [
            whole[start:stop] for stop in range(15)
        ]


@pytest.mark.parametrize("offset", [12, 4096, 5001])
def test_pieces_are_written_and_indexed_as_the_joined_record_is(tmp_path, offset):
    rng, steps = np.random.default_rng(offset), 40
    frames = [rng.bytes(size) for size in rng.integers(1, 150_000, steps)]
    columns = {
        "camera": (Field((8, 8, 3), "uint8", "jpeg"), frames),
        "counts": (Field.tensor((300,), "int64"), rng.integers(0, 1 << 20, (steps, 300))),
        "narrow": (Field.tensor((3,), "float64"), rng.random((steps, 3))),
        "state": (Field.tensor((9000,), "float32"), rng.random((steps, 9000), np.float32)),
        "text": (TEXT, [b"", b"wave"] * (steps // 2)),
        "wide": (Field.tensor((999,), "float64"), rng.random((steps, 999))),
    }
    record = encode_record({f"steps/{key}": column for key, column in columns.items()})
    assert isinstance(record, Pieces)
    with (tmp_path / "shard").open("wb") as file:
        checksum = records.write_record(file, record)
    [joined] = tf.data.TFRecordDataset(tmp_path / "shard").as_numpy_iterator()
    lists = tf.train.Example.FromString(joined).features.feature
    assert lists["steps/camera"].bytes_list.value == frames
    assert b"".join(lists["steps/wide"].bytes_list.value) == columns["wide"][1].tobytes()
    assert checksum == records.write_record(io.BytesIO(), joined) == records.checksum(joined)

    schema, indexes = Schema({key: field for key, (field, _) in columns.items()}, {}), []
    for form in (record, joined):
        (indexer := ShardIndexer(schema)).add(form, offset, checksum, 0)
        indexes.append(indexer.arrays())
    np.testing.assert_equal(*indexes)
    pages = np.split(
        np.frombuffer(joined, np.uint8), range(4096 - offset % 4096, len(joined), 4096)
    )
    assert indexes[0]["blocks"].tolist() == [google_crc32c.value(page.tobytes()) for page in pages]


def test_a_worker_holds_one_episode_once(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (150, 240, 320, 3), np.uint8)
    raw = write_demos(tmp_path / "raw.h5", [demo(150, seed) for seed in range(3)])
    with h5py.File(raw, "a") as file:
        for episode in file["data"].values():
            episode["obs/camera"] = noise
    convert(write_demos(tmp_path / "small.h5", [demo(2, camera=noise[:2])]), tmp_path / "warm")
    tracemalloc.start()
    try:
        convert(raw, tmp_path / "out", shard_bytes=1 << 30)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    largest = max(Work(tmp_path / "out").record_sizes(0).values())
    assert largest < peak < 1.3 * largest
