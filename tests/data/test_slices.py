"""TFDS's slices in `split` and `val_split`, and the size that `weight_by_size` counts."""

import collections
import itertools
import json
import logging
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import trackway
from pipelines import open_data
from tests.data.test_pins import Growing, everything
from tests.support import ROOT, assert_same, demo, make_dataset
from tests.support.bucket import INDEXES
from tests.support.foreign import varied_rlds, write_rlds
from trackway import TrackwayError
from trackway.config import parse, to_json_data
from trackway.data.config import DataConfig, DatasetConfig
from trackway.data.pins import Pin
from trackway.data.splits import Selection, choose_splits
from trackway.data.storage import schema
from trackway.data.storage.schema import Shard

FEEDS = ["indexed", "stream"]
IDS = {"train": range(10), "test": range(10, 14), "val": range(14, 17)}


def length(number):
    return 2 + number % 3


def numbered(number):
    """Its state is its id and the step."""
    steps = np.arange(length(number), dtype=np.float32)
    state = np.stack([0 * steps + number, steps], axis=1)
    text = "" if number % 4 == 1 else "go"
    return {
        "observation": {"state": state},
        "action": -state,
        "language_instruction": [text] * len(steps),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three shards in each split. Those of `train` hold 3, 4 and 3 episodes."""
    import tensorflow_datasets as tfds

    vector = tfds.features.Tensor(shape=(2,), dtype=np.float32)
    features = {
        "observation": {"state": vector},
        "action": vector,
        "language_instruction": tfds.features.Text(),
    }
    splits = {split: list(map(numbered, ids)) for split, ids in IDS.items()}
    folder = write_rlds(tmp_path_factory.mktemp("numbered"), features, splits, shards=3)
    load(folder, {"split": "all"})  # This indexes it.
    return folder


def load(path, dataset=None, **config):
    datasets = {"d": {"path": str(path), **(dataset or {})}}
    return trackway.load({"datasets": datasets, "batch_size": 64, "normalize": "none", **config})


def held_out_ids(data):
    return {int(n) for batch in data.validation("d") for n in batch["episode_id"]}


def random_split(rng, sizes):
    def bound(size, unit):
        numbers = {
            "%": [rng.randint(-105, 105), rng.randint(-40, 40) * 2.5, 50, 0, "1_0", ".5"],
            "shard": [rng.randint(-6, 6)],
            "": [rng.randint(-size - 1, size + 1), rng.randint(0, size), "0_1"],
        }[unit]
        written = rng.choice([unit] * 12 + ["", "%", "shard"])
        return "" if rng.random() < 0.3 else f"{rng.choice(numbers)}{written}"

    def term():
        split, unit = rng.choice([*sizes] * 6 + ["all", "other"]), rng.choice(["%", "shard", ""])
        count = rng.choice([0, 0, 1, *[2] * 12, 3])
        bounds = ":".join(bound(sizes.get(split, 3), unit) for _ in range(count))
        return f"{split}[{bounds}]" if count else split

    text = rng.choice(["+", " + ", "+\t"]).join(term() for _ in range(rng.choice([1, 1, 2, 3])))
    at = rng.randrange(len(text) + 1)
    return text[:at] + (rng.choice(" _.-+%:[]x") if rng.random() < 0.15 else "") + text[at:]


def test_slices_name_the_records_that_tfds_names_and_are_refused_where_it_refuses():
    import tensorflow_datasets as tfds

    rng, outcomes = random.Random(0), collections.Counter()
    template = tfds.core.ShardedFileTemplate(Path("/none"), dataset_name="d", filetype_suffix="x")
    for _ in range(40):
        counts = {
            split: [rng.choice([0, 1, 2, 3, 5, 10, 25]) for _ in range(rng.randint(1, 5))]
            for split in ("train", "extra-1", "a_b")
        }
        infos = [tfds.core.SplitInfo(split, c, 0, template) for split, c in counts.items()]
        listed = {i.name: list(map(Shard, i.filenames, i.shard_lengths)) for i in infos}
        for _ in range(60):
            text = random_split(rng, {split: sum(c) for split, c in counts.items()})
            try:
                files = tfds.core.SplitDict(infos)[text].file_instructions
            except (ValueError, TypeError, NotImplementedError):
                files = []
            # TFDS gives a negative `take` for a backward slice, and -1 then means the shard's rest.
            expected = [(Path(f.filename).name, f.skip, f.skip + f.take) for f in files]
            try:
                parts = Selection.of("d", DatasetConfig("", split=text), listed).shard_parts(
                    "train"
                )
            except TrackwayError as error:
                assert "Dataset 'd'" in str(error)
                assert not expected or "backwards" in str(error), (text, counts)
                outcomes["backwards" if expected else "refused"] += 1
            else:
                assert [(p.shard.name, p.start, p.stop) for p in parts] == expected, (text, counts)
                outcomes["accepted"] += 1
    assert min(outcomes["accepted"], outcomes["refused"]) > 600 > 10 * outcomes["backwards"]


@pytest.mark.parametrize(
    "split", ["train[:25%]", "train[2:4] + train[:3]", "val[-1shard]+train[-35%:]+test[1:]", "all"]
)
def test_a_slice_gives_the_episodes_that_tfds_reads_in_its_order(folder, split):
    import tensorflow_datasets as tfds

    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    stock = tfds.builder_from_directory(folder).as_dataset(split=split, read_config=in_order)
    ids = [int(next(iter(e["steps"]))["observation"]["state"][0]) for e in tfds.as_numpy(stock)]
    data = load(folder, {"split": split})
    columns = list(data.columns("d", "action"))
    assert [number for number, _ in columns] == ids
    assert all(np.array_equal(column, numbered(n)["action"]) for n, column in columns)
    batch = data.batch(0)
    assert (batch["observation"]["state"][:, 0, 0] == batch["episode_id"]).all()
    assert data.trace(batch, 0)["episode_id"] in ids


def test_a_slice_streams_the_same_episodes_and_statistics(folder):
    dataset = {"split": "test[1:3]+train[2:8]", "val_split": "train[8:]", "exclude": [3]}
    ids = [11, 12, 2, 4, 5, 6, 7]
    indexed, stream = (load(folder, dataset, feed=feed, normalize="gaussian") for feed in FEEDS)
    assert [int(episode["_traj_index"][0]) for episode in stream.episodes("d")] == ids
    actions = np.concatenate([numbered(number)["action"] for number in ids])
    for data in (indexed, stream):
        assert data.sizes == {"d": len(actions)} and held_out_ids(data) == {8, 9}
        assert set(next(data.batches())["episode_id"]) == set(ids)
        np.testing.assert_allclose(data.statistics["d"]["action"]["mean"], actions.mean(0), 1e-6)


def test_a_slice_counts_episodes_before_any_is_left_out(folder):
    for split, ids in {"train[:50%]": [2, 4], "train[50%:]": [7, 8]}.items():
        data = load(folder, {"split": split, "min_length": 3, "require_language": True})
        assert [number for number, _ in data.columns("d", "action")] == ids


def test_a_union_reads_every_encoding_from_a_disk_and_a_bucket(tmp_path, bucket):
    folder, _ = varied_rlds(tmp_path)
    config = {"images": {"front": [24, 32]}, "language": True, "n_obs": 2, "order": "runs"}
    union = load(folder, {"split": "val+train[1:]", "val_split": "train[:1]"}, **config)
    alone = {split: load(folder, {"split": split}, **config) for split in ("train", "val")}
    for number, step in [(4, 0), (4, 2), (1, 0), (2, 7)]:
        expected = alone["val" if number == 4 else "train"].sample("d", number, step)
        assert_same(union.sample("d", number, step), expected)
    far = load(
        bucket.upload(folder), {"split": "val+train[1:]", "val_split": "train[:1]"}, **config
    )
    assert_same(everything(far), everything(union))


def test_a_union_reads_indexes_of_the_first_format_but_not_of_two(tmp_path, bucket):
    folder = shutil.copytree(ROOT / "tests/stored/v1/corridor", tmp_path / "corridor")
    expected = [
        (n, a.tolist()) for s in (False, True) for n, a in load(folder).columns("d", "action", s)
    ]
    for path in (folder, bucket.upload(folder)):
        columns = load(path, {"split": "train+val"}).columns("d", "action")
        assert [(number, actions.tolist()) for number, actions in columns] == expected
    (folder / "index-val.zip").unlink()
    with pytest.raises(TrackwayError, match=r"different formats.*trackway index"):
        load(folder, {"split": "train+val"})


def test_the_device_feed_holds_a_slice_alone(folder):
    from train.common.device_feed import DeviceFeed
    from train.distributed.sharding import Placement

    data = load(folder, {"split": "test[:1]+train[7:]"}, feed="device")
    batch = DeviceFeed(data, Placement()).batch(0)
    assert set(np.asarray(batch["episode_id"]).tolist()) == {7, 8, 9, 10}
    assert (batch["observation"]["state"][:, 0, 0] == batch["episode_id"]).all()


@pytest.mark.parametrize("feed", FEEDS)
def test_a_slice_does_not_take_the_converters_statistics(tmp_path, feed):
    episodes = [demo(10, seed, scale=1 + seed) for seed in range(4)]
    data = load(make_dataset(tmp_path / "d", episodes), {"split": "train[:2]"}, feed=feed)
    actions = np.concatenate([episode["actions"] for episode in episodes[:2]])
    np.testing.assert_allclose(data.statistics["d"]["action"]["max"], actions.max(0))
    assert data.sizes == {"d": 20}


def test_a_streamed_slice_needs_no_other_shard_and_deals_out_its_own(folder, tmp_path):
    from pipelines.stream.trajectories import Trajectories

    copy = shutil.copytree(folder, tmp_path / "copy")
    next(copy.glob("*-train.tfrecord-00000*")).unlink()
    assert load(copy, {"split": "train[5:9]"}, feed="stream").sizes == {"d": 13}
    source = Trajectories("d", DatasetConfig(str(copy), split="train[5:9]"))
    dealt = [[int(i["id"]) for _, i in source.dataset("train", part=(n, 2))] for n in range(2)]
    assert source.files_to_deal == 2 and dealt == [[5, 6], [7, 8]]


@pytest.mark.parametrize(
    ("split", "remedy"),
    [
        ("train[95%:]", "holds no episodes .'train' has 10 episodes.. Widen"),
        ("train[:20]", "only 10 episodes. Keep"),
        ("train[3]", "Write it as TFDS does"),
        ("train[5:4]", "Swap the bounds"),
        ("all[:5%]", "Slice each split"),
        ("trian[:5%]", "choose from train, test, val"),
    ],
)
@pytest.mark.parametrize("feed", FEEDS)
def test_a_bad_split_is_refused_with_its_dataset_and_a_remedy(folder, feed, split, remedy):
    with pytest.raises(TrackwayError, match=f"Dataset 'd'.*{remedy}"):
        _ = load(folder, {"split": split}, feed=feed).sizes


@pytest.mark.parametrize("feed", FEEDS)
def test_an_empty_val_split_warns_and_cannot_be_read(folder, feed, caplog):
    data = load(folder, {"split": "train[:95%]", "val_split": "train[95%:]"}, feed=feed)
    assert data.sizes["d"] and "holds no episodes" in caplog.text
    with pytest.raises(TrackwayError, match=r"Dataset 'd': its `val_split`.*drop `val_split`"):
        next(data.validation("d"))


@pytest.mark.parametrize(
    ("dataset", "warns"),
    [
        ({}, False),
        ({"split": "train[:5]", "val_split": "train[5:]+test"}, False),
        ({"split": "train[:6]", "val_split": "train[5:]"}, True),
        ({"split": "all"}, True),
    ],
)
def test_splits_that_share_episodes_warn(folder, caplog, dataset, warns):
    with caplog.at_level(logging.WARNING):
        load(folder, dataset)
    assert ("share episodes" in caplog.text) == warns


def test_choose_splits_needs_only_the_names():
    config = DatasetConfig("", split="train[:90%]")
    assert choose_splits("d", config, iter(["train", "val"])) == {
        "train": config.split,
        "val": "val",
    }


def test_two_slices_of_a_split_open_its_index_once(folder, bucket):
    data = load(url := bucket.upload(folder), {"split": "train[:7]", "val_split": "train[7:]"})
    assert bucket.requests(url, INDEXES)
    bucket.forget()
    assert held_out_ids(data) == {7, 8, 9} and not bucket.requests(url, INDEXES)


@pytest.mark.parametrize(
    ("place", "feed", "split"),
    [
        ("disk", "indexed", "train[:75%]"),
        ("bucket", "indexed", "train[:75%]+val"),
        pytest.param("disk", "stream", "val+train[:75%]", marks=pytest.mark.long),
    ],
)
def test_a_slice_and_its_share_outlast_an_append(tmp_path, request, folder, place, feed, split):
    bucket = request.getfixturevalue("bucket") if place == "bucket" else None
    growing = Growing(tmp_path / "d", bucket).append()
    fields = {"state": {"state": "observation/state[0]"}, "action": {"action": "action[0]"}}
    datasets = {
        "d": {"path": growing.path, "split": split, "val_split": "train[75%:]", **fields},
        "other": {"path": str(folder), **fields},
    }
    settings = {"datasets": datasets, "state": ["state"], "weight_by_size": "all_splits"}
    config = parse(DataConfig, settings | {"feed": feed, "batch_size": 32})
    data = trackway.load(config)
    expected = [data.shares, *everything(data)]
    copy, saved = pickle.dumps(data), json.dumps(to_json_data(data.pin), sort_keys=True)
    growing.append()
    assert trackway.load(config).shares["d"] > data.shares["d"]
    for later in (pickle.loads(copy), open_data(config, None, parse(Pin, json.loads(saved)))):
        assert_same([later.shares, *everything(later)], expected)


def test_a_pin_from_before_slices_still_holds(tmp_path):
    growing = Growing(tmp_path / "d").append()
    data = load(growing.path)
    expected, saved = everything(data), to_json_data(data.pin)
    del saved["datasets"]["d"]["listed"]
    growing.append()
    assert_same(everything(open_data(data.config, None, parse(Pin, saved))), expected)


def sized(folder, **lengths):
    steps = {"observation": np.float32, "action": np.float32}
    splits = {
        split: [dict.fromkeys(steps, np.ones(n, np.float32)) for n in each]
        for split, each in lengths.items()
    }
    return str(write_rlds(folder, steps, splits))


@pytest.mark.parametrize(
    # The stream counts by reading at first, and then from the indexes that the other feed left.
    "feeds",
    [["indexed"], pytest.param(["stream", "indexed", "stream"], marks=pytest.mark.long)],
)
def test_all_splits_weighs_by_stored_steps_less_those_dropped(tmp_path, cache, feeds):
    first = {"path": sized(tmp_path / "a", train=[5, 3], val=[4], test=[2]), "exclude": [1]}
    second = {"path": sized(tmp_path / "b", train=[8, 7, 1], test=[7]), "split": "train[:1]"}
    datasets = {"a": first, "b": second | {"weight": 2, "drop_first": 1, "drop_last": 1}}
    for feed in feeds:
        shutil.rmtree(cache, ignore_errors=True)
        data = trackway.load({"datasets": datasets, "weight_by_size": "all_splits", "feed": feed})
        assert data.shares == pytest.approx({"a": 14 / 46, "b": 32 / 46})


def test_all_splits_asks_for_the_index_of_a_remote_split(folder, tmp_path, bucket):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "index-test.zip").unlink()
    with pytest.raises(
        TrackwayError, match=r"Dataset 'd'.*every split. Split test.*trackway index"
    ):
        load(bucket.upload(copy), weight_by_size="all_splits")


def test_opening_reads_each_metadata_file_once(folder, monkeypatch):
    names, read = [], schema.read_json
    monkeypatch.setattr(schema, "read_json", lambda path: names.append(path.name) or read(path))
    data = load(folder, {"split": "train[:5]"}, weight_by_size="all_splits")
    list(itertools.islice(data.validation("d"), 1))
    assert sorted(names) == [schema.INFO_FILE, schema.FEATURES_FILE]
