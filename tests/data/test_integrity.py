"""No damaged byte is served, and what is sound is read without being read twice."""

import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import trackway
from tests.support import assert_same, demo, make_dataset
from trackway import FsspecStore, TrackwayError
from trackway.data.storage import scan
from trackway.data.storage.index import read_index
from trackway.data.storage.indexer import EPISODE_ARRAYS
from trackway.data.storage.pages import PAGE_BYTES
from trackway.data.storage.shards import StoredSplit

STEPS, HURT = 40, 2  # of each episode, and the episode that is damaged
STORES = pytest.mark.parametrize("open_store", [None, FsspecStore], ids=["mapped", "fetched"])
FORMATS = pytest.mark.parametrize("version", [1, 2])
PLAIN = {"state": ["state"], "normalize": "none"}
EVERYTHING = PLAIN | {"images": {"top": [16, 16]}, "language": True, "extra": ["observation/count"]}


def episode(number):
    rng = np.random.default_rng(number)
    more = {
        "top": rng.integers(0, 256, (STEPS, 16, 16, 3), np.uint8),
        "count": np.arange(STEPS * 2).reshape(-1, 2) + (1000 + 100 * number),
    }
    return demo(STEPS, number, **more)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Its instructions differ from step to step."""
    import tensorflow_datasets as tfds

    from tests.support.foreign import write_rlds

    tensor = tfds.features.Tensor
    observed = {
        "state": tensor(shape=(3,), dtype=np.float32),
        "count": tensor(shape=(2,), dtype=np.int64),
        "top": tfds.features.Image(shape=(16, 16, 3)),
    }
    steps = {"observation": observed, "action": tensor(shape=(2,), dtype=np.float32)}
    episodes = [
        {
            "observation": episode(n)["obs"],
            "action": episode(n)["actions"],
            "language_instruction": [f"task {n}, step {step}." for step in range(STEPS)],
            "episode_metadata": {"robot": f"robot {n}."},
        }
        for n in range(4)
    ]
    steps["language_instruction"] = tfds.features.Text()
    metadata = {"robot": tfds.features.Text()}
    folder = write_rlds(tmp_path_factory.mktemp("small"), steps, {"train": episodes}, metadata)
    load(folder, **EVERYTHING)  # It writes the index, and keeps the statistics.
    return folder


LARGE = [demo(500, number, state=40) for number in range(40)]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """3 MB, which is checked a part at a time."""
    return make_dataset(tmp_path_factory.mktemp("large") / "d", LARGE, shard_bytes=1 << 20)


def load(folder, own=None, open_store=None, **config):
    datasets = {"d": {"path": str(folder), **(own or {})}}
    return trackway.load({"datasets": datasets, "batch_size": 160, **config}, open_store=open_store)


def copied(folder, tmp_path, version=2):
    copy = Path(shutil.copytree(folder, tmp_path / "copy"))
    if version == 1:
        write_format_1(copy / "index-train.zip")
    return copy


def write_format_1(path):
    """As 0.1.0 did."""
    index = read_index(path)
    header = json.loads(zipfile.ZipFile(path).read("index.json"))
    header = {key: header[key] for key in ("fingerprint", "shards", "lists", "string_keys")}
    path.unlink()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("strings.u32", index.strings.tobytes())
        for name in EPISODE_ARRAYS:
            np.save(buffer := io.BytesIO(), getattr(index, name))
            archive.writestr(f"{name}.npy", buffer.getvalue())
        archive.writestr("index.json", json.dumps(header | {"format_version": 1}))


def flip(path, place):
    """As a disk decays: the file keeps its size and its time."""
    status = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, place)[0] ^ 1]), place)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def damage(folder, content):
    """Flip a bit in the middle of `content`, and return the name of the shard that has it."""
    (shard,) = [path for path in folder.glob("*.tfrecord*") if content in path.read_bytes()]
    flip(shard, shard.read_bytes().index(content) + len(content) // 2)
    return shard.name


def stored_bytes(folder, kind):
    """Of step 20 of the episode to damage."""
    if kind == "frame":
        frames = StoredSplit(folder, "train").strings("observation/top", *np.array([[HURT], [20]]))
        return frames[0].tobytes()
    counts = episode(HURT)["obs"]["count"][20].tolist()
    return {
        "floats": episode(HURT)["actions"][20].tobytes(),
        "integers": bytes(byte for n in counts for byte in (n & 127 | 128, n >> 7)),
        "text": f"task {HURT}, step 20.".encode(),
        "metadata": f"robot {HURT}.".encode(),
    }[kind]


@STORES
@FORMATS
@pytest.mark.parametrize("kind", ["floats", "integers", "text", "frame", "metadata"])
def test_a_flipped_bit_is_refused_unless_its_episode_is_excluded(
    small, tmp_path, kind, version, open_store
):
    folder = copied(small, tmp_path, version)
    shard = damage(folder, stored_bytes(small, kind))
    data = load(folder, None, open_store, **EVERYTHING)
    for _ in range(2):  # A failed check must not count as done.
        with pytest.raises(TrackwayError, match=f"{shard} is damaged"):
            if kind == "metadata":
                data.trace({"dataset_id": [0], "episode_id": [HURT], "step_id": [0]}, 0)
            else:
                data.batch(0)  # It is a whole epoch.
    rest = load(folder, {"exclude": [HURT]}, open_store, **EVERYTHING)
    assert_same(rest.batch(0), load(small, {"exclude": [HURT]}, **EVERYTHING).batch(0))


@FORMATS
def test_the_shortcut_serves_no_flipped_bit(small, tmp_path, version):
    folder = copied(small, tmp_path, version)
    assert load(folder, **PLAIN)._windows
    shard = damage(folder, stored_bytes(small, "floats"))
    with pytest.raises(TrackwayError, match=f"{shard} is damaged"):
        load(folder, **PLAIN).batch(0)
    rest = [load(path, {"exclude": [HURT]}, **PLAIN).batch(0) for path in (folder, small)]
    assert_same(*rest)


def assert_raw(batch):
    places = list(zip(batch["episode_id"], batch["step_id"], strict=True))
    states = [LARGE[number]["obs"]["state"][step] for number, step in places]
    np.testing.assert_array_equal(batch["observation"]["state"][:, 0], states)


@FORMATS
def test_columns_that_are_checked_gradually_serve_no_flipped_bit(large, tmp_path, version):
    folder = copied(large, tmp_path, version)
    sound = load(folder, **PLAIN)
    assert not sound._windows
    for step in range(125):
        assert_raw(sound.batch(step))
    assert sound._windows

    shard, refused = damage(folder, LARGE[-1]["obs"]["state"][250].tobytes()), 0
    data = load(folder, **PLAIN, batch_size=16)
    for step in range(1250):  # one epoch
        try:
            assert_raw(data.batch(step))
        except TrackwayError as error:
            refused += f"{shard} is damaged" in str(error)
    assert 0 < refused < 625
    rest = load(folder, {"exclude": [len(LARGE) - 1]}, **PLAIN)
    for step in range(125):
        assert_raw(rest.batch(step))


@STORES
@FORMATS
def test_an_index_with_a_flipped_bit_anywhere_gives_the_right_batch(
    small, tmp_path, version, open_store
):
    folder, config = copied(small, tmp_path, version), PLAIN | {"language": True}
    path, expected = folder / "index-train.zip", load(small, **config).batch(0)
    content = path.read_bytes()
    for place in range(PAGE_BYTES * (version - 1), len(content), 211):
        path.unlink()
        path.write_bytes(content)
        flip(path, place)
        assert_same(load(folder, None, open_store, **config).batch(0), expected)


@pytest.mark.parametrize("is_far", [False, True])
def test_a_flipped_bit_in_a_table_that_is_read_in_pieces_names_the_index(
    small, tmp_path, monkeypatch, bucket, is_far
):
    monkeypatch.setattr("trackway.data.storage.index._WORDS_ALWAYS_CHECKED", 0)
    monkeypatch.setattr(scan, "_has_records", lambda *_: True)  # As if it had sampled other pages.
    folder = copied(small, tmp_path)
    flip(folder / "index-train.zip", PAGE_BYTES + 1000)
    with pytest.raises(TrackwayError, match=r"index-train\.zip is damaged"):
        load(bucket.upload(folder) if is_far else folder, **EVERYTHING).batch(0)


@STORES
@pytest.mark.parametrize("config", [PLAIN, EVERYTHING], ids=["shortcut", "general"])
@pytest.mark.parametrize("change", ["emptied", "halved", "a byte short", "overwritten"])
def test_a_shard_that_changes_under_a_loader_is_named(small, tmp_path, config, change, open_store):
    folder = copied(small, tmp_path)
    data = load(folder, None, open_store, **config)
    expected = data.batch(0)
    (shard,) = folder.glob("*.tfrecord*")
    content = shard.read_bytes()
    sizes = {"emptied": 0, "halved": len(content) // 2, "a byte short": -1}
    shard.write_bytes(content[: sizes[change]] if change in sizes else content[::-1])
    if open_store and change == "a byte short":  # All that it fetches is still there.
        assert_same(data.batch(0), expected)
        return
    with pytest.raises(TrackwayError, match=shard.name):
        data.batch(0)
    shard.write_bytes(content)
    assert_same(load(folder, None, open_store, **config).batch(0), expected)


@FORMATS
def test_an_index_that_is_emptied_under_a_loader_is_named(small, tmp_path, monkeypatch, version):
    monkeypatch.setattr("trackway.data.storage.index._BYTES_ALWAYS_CHECKED", 0)
    data = load(folder := copied(small, tmp_path, version), **PLAIN, language=True)
    data.batch(0)
    (folder / "index-train.zip").write_bytes(b"")
    with pytest.raises(TrackwayError, match=r"index-train\.zip is damaged"):
        data.batch(0)


@FORMATS
def test_a_copy_with_new_times_is_not_scanned_again(large, tmp_path, monkeypatch, version):
    folder = copied(large, tmp_path, version)
    for shard in folder.glob("*.tfrecord*"):
        os.utime(shard, (5, 5))
    monkeypatch.setattr(scan, "scan_shard", None)
    assert_raw(load(folder, **PLAIN).batch(0))


def test_other_shards_of_the_same_names_and_sizes_are_scanned(tmp_path):
    ours, theirs = (Path(make_dataset(tmp_path / str(n) / "d", [demo(9, n)])) for n in range(2))
    (shard,) = theirs.glob("*.tfrecord*")
    assert shard.stat().st_size == (ours / shard.name).stat().st_size
    shutil.copy(shard, ours)
    assert_same(load(ours).batch(0), load(theirs).batch(0))


@pytest.mark.parametrize("most_mappings", [1000, 0])
def test_no_shard_stays_open(tmp_path, monkeypatch, most_mappings):
    monkeypatch.setattr("trackway.data.storage.mapping.MOST_MAPPINGS", most_mappings)
    folder = make_dataset(tmp_path / "d", [demo(2, n) for n in range(20)], shard_bytes=1)
    assert len(list(Path(folder).glob("*.tfrecord*"))) == 20
    data = load(folder)
    assert set(data.batch(0)["episode_id"]) == set(range(20))
    opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert not [path for path in opened if path.startswith(folder)]


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    """Values of 1 to 10 bytes, in episodes that end before, on and after a noted offset."""
    rng, episodes = np.random.default_rng(0), []
    for length in (1, 84, 85, 86, 255, 256, 257, 700):
        wide = rng.integers(-(1 << 62), 1 << 62, (length, 3)) >> rng.integers(0, 63, (length, 3))
        more = {
            "wide": wide,
            "single": rng.integers(0, 300, (length, 1), np.int32),
            "tiny": rng.integers(0, 128, (length, 2), np.int16),
            "many": rng.integers(0, 200, (length, 300), np.int32),
        }
        episodes.append(demo(length, **more))
    return make_dataset(tmp_path_factory.mktemp("counts") / "d", episodes), episodes


@STORES
@FORMATS
def test_integers_are_right_on_both_sides_of_every_noted_offset(
    counts, tmp_path, version, open_store
):
    folder = copied(counts[0], tmp_path, version)
    stored = StoredSplit(folder, "train", open_store and open_store(folder))
    assert bool(stored.index.seek_intervals) == (version == 2)
    for row, number in enumerate(stored.episode_ids):
        raw, length = counts[1][number]["obs"], stored.lengths[row]
        steps = np.clip(np.arange(length)[:, None] + [-1, 0, 1, 0], 0, length - 1)
        for name in ("wide", "single", "tiny", "many"):
            for at in (steps, steps[:, 1:2]):
                values = stored.numbers(f"observation/{name}", np.full(length, row), at)
                np.testing.assert_array_equal(values, raw[name][at])
    # One at a time, so that no neighbour's bytes are fetched with it.
    for step in (0, 84, 85, 169, 170, 679, 680, 699):
        values = stored.numbers("observation/wide", np.array([row]), np.array([[step]]))
        np.testing.assert_array_equal(values[0, 0], raw["wide"][step])
