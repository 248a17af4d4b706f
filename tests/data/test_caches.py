"""No cache serves an old result, or another dataset's."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import trackway
from tests.support import convert, demo, make_dataset, smooth_frames, write_demos
from trackway import TrackwayError
from trackway.config import to_json_data
from trackway.data.storage.index import read_index
from trackway.data.storage.pages import PAGE_BYTES

FEEDS = pytest.mark.parametrize("feed", ["indexed", "stream"])


def episodes(shift=0.0):
    return [demo(5, seed) | {"actions": np.full((5, 1), seed + shift, "f4")} for seed in range(4)]


@pytest.fixture
def folder(tmp_path, cache):
    return Path(make_dataset(tmp_path / "d", episodes()))


def load(folder, feed="indexed", **dataset):
    return trackway.load({"datasets": {"d": {"path": folder, **dataset}}, "feed": feed})


def mean_action(*arguments, **dataset):
    return load(*arguments, **dataset).statistics["d"]["action"]["mean"][0]


def overwrite_keeping_times(source, target):
    status = target.stat()
    assert source.stat().st_size == status.st_size
    shutil.copyfile(source, target)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


@FEEDS
def test_functions_follow_what_they_read_from_anywhere(folder, tmp_path, feed):
    setting = tmp_path / "setting"

    def scaled(trajectory):
        return trajectory | {"action": trajectory["action"] * float(setting.read_text())}

    def later(trajectory):
        return trajectory["_traj_index"][0] >= int(setting.read_text())

    for value, mean, size in ((1, 1.5, 15), (3, 4.5, 5)):
        setting.write_text(str(value))
        assert mean_action(folder, feed, transform=scaled) == pytest.approx(mean)
        assert load(folder, feed, filter=later).sizes == {"d": size}


def test_results_are_kept_only_under_a_declared_key(folder, cache):
    calls = []

    def doubled(trajectory):
        calls.append(1)
        return trajectory | {"action": 2 * trajectory["action"]}

    def calls_for(**dataset):
        calls.clear()
        assert mean_action(folder, transform=doubled, **dataset) == pytest.approx(3)
        return len(calls)

    assert [calls_for(), calls_for()] == [4, 4] and not list((cache / "transforms").iterdir())
    assert [calls_for(cache_key=key) for key in ("v1", "v1", "v2")] == [4, 0, 4]
    for file in cache.glob("transforms/*/0"):
        file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:])
    assert [calls_for(cache_key="v1"), calls_for(cache_key="v1")] == [4, 0]


@FEEDS
def test_a_key_is_never_shared_between_data_or_functions(folder, tmp_path, feed):
    other, keyed = (
        make_dataset(tmp_path / "other", episodes(100)),
        {"transform": dict, "cache_key": "k"},
    )
    assert [mean_action(path, feed, **keyed) for path in (folder, other)] == [1.5, 101.5]
    datasets = {"a": {"path": folder, **keyed}, "b": {"path": folder, **keyed, "filter": bool}}
    with pytest.raises(TrackwayError, match="`cache_key` of a dataset with other functions"):
        trackway.load({"datasets": datasets})


@FEEDS
@pytest.mark.parametrize("dataset", [{}, {"min_length": 2}])
def test_other_data_under_the_same_name_size_and_time_is_noticed(folder, tmp_path, feed, dataset):
    assert mean_action(folder, feed, **dataset) == 1.5
    changed = episodes()
    changed[2]["actions"] += 40
    (tmp_path / "other").mkdir()
    for shard in Path(make_dataset(tmp_path / "other/d", changed)).glob("*.tfrecord-*"):
        overwrite_keeping_times(shard, folder / shard.name)
    assert mean_action(folder, feed, **dataset) == 11.5


@FEEDS
def test_a_damaged_entry_is_computed_again(folder, cache, feed):
    assert mean_action(folder, feed, exclude=[0]) == 2
    entries = list(cache.rglob("*.json"))
    for damage in (lambda text: text.replace("2.0", "3.0").replace(" 15", " 16"), lambda _: ""):
        for path in entries:
            path.write_text(damage(path.read_text()))
        data = load(folder, feed, exclude=[0])
        assert entries and (data.statistics["d"]["action"]["mean"], data.sizes) == ([2], {"d": 15})


def noisy(trajectory):
    return trajectory | {"action": trajectory["action"] + np.random.default_rng().random()}


def test_a_worker_refuses_a_random_transform_unless_it_is_kept(folder):
    with pytest.raises(TrackwayError, match=r"random.*cache_key"):
        pickle.loads(pickle.dumps(load(folder, transform=noisy)))
    data = load(folder, transform=noisy, cache_key="once")
    assert (pickle.loads(pickle.dumps(data)).batch(0)["action"] == data.batch(0)["action"]).all()


def test_converting_notices_a_source_rewritten_with_its_old_time(folder, tmp_path):
    raw = folder.with_suffix(".hdf5")
    overwrite_keeping_times(write_demos(tmp_path / "other.hdf5", episodes(100)), raw)
    with pytest.raises(TrackwayError, match="has changed since it was converted"):
        convert(raw, folder)


@pytest.mark.parametrize("lost", ["plan.json", "*"])
def test_converting_refuses_a_folder_that_has_lost_its_plan(folder, lost):
    for path in (folder / "receipts").glob(lost):
        path.unlink()
    with pytest.raises(TrackwayError, match=r"no receipts/plan\.json"):
        convert(folder.with_suffix(".hdf5"), folder, action="rewards")
    assert mean_action(folder) == 1.5


@pytest.mark.parametrize("count", [4, 70])
def test_a_dataset_mounted_in_anothers_place_gets_its_own_index(tmp_path, cache, count):
    def unindexed(shift):
        (tmp_path / str(shift)).mkdir()
        many = [demo(2) | {"actions": np.full((2, 1), shift, "f4")}] * count
        folder = Path(make_dataset(tmp_path / str(shift) / "d", many))
        for path in (*folder.glob("index-*"), folder / "statistics.json"):
            path.unlink()
        for shard in folder.glob("*.tfrecord-*"):
            os.utime(shard, (0, 0))
        folder.chmod(0o555)
        return folder.parent

    for shift, parent in [(shift, unindexed(shift)) for shift in (1, 100)]:
        mounted = parent.rename(tmp_path / "mount")
        assert [mean_action(mounted / "d") for _ in range(2)] == [shift] * 2
        mounted.rename(parent)


def test_converting_notices_another_source_of_the_same_size_and_time(tmp_path):
    sources = [write_demos(tmp_path / str(shift) / "x.hdf5", episodes(shift)) for shift in (0, 9)]
    for source in sources:
        os.utime(source, (0, 0))
    convert(sources[0].parent, tmp_path / "out")
    with pytest.raises(TrackwayError, match="has changed since it was converted"):
        convert(sources[1].parent, tmp_path / "out")


@pytest.mark.parametrize("damage", [lambda text: text.replace("1.5", "9.5"), lambda _: ""])
def test_damaged_stored_statistics_are_measured_again(folder, damage, caplog):
    path = folder / "statistics.json"
    path.write_text(damage(path.read_text()))
    assert mean_action(folder) == 1.5 and "statistics.json was edited or damaged" in caplog.text


def test_a_flipped_bit_never_gives_another_index(tmp_path):
    folder = Path(make_dataset(tmp_path / "d", [demo(3, top=smooth_frames(3))]))
    path, damaged = folder / "index-train.zip", tmp_path / "damaged.zip"
    content, right, refused = path.read_bytes(), to_json_data(read_index(path)), 0
    places = [*range(100), *range(PAGE_BYTES, len(content))]  # Between them is padding.
    for at in places:
        damaged.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        index = read_index(damaged)
        refused += index is None
        assert index is None or to_json_data(index) == right, at
    assert refused > len(places) / 2
