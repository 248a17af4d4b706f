"""A loader, its copies and a resumed run stay on their episodes, whatever is appended."""

import importlib
import itertools
import json
import pickle
import shutil
import zipfile
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest

import trackway
from tests.stored import write
from tests.support import ROOT, assert_same, convert, demo, write_demos
from tests.support.arm import waves, write_arm
from tests.support.foreign import write_rlds
from tests.support.training import CONFIG_CLASSES
from trackway import TrackwayError
from trackway.checkpoints import list_checkpoints, write_checksums
from trackway.config import merged, parse
from trackway.files import read_json

PLACES = [
    ("disk", "indexed"),
    ("bucket", "indexed"),
    pytest.param("disk", "stream", marks=pytest.mark.long),
]
QUIET = {"tensorboard": False, "curves": False}


class Growing:
    """A dataset on a disk, and any copy of it in a bucket."""

    def __init__(self, folder, bucket=None, **settings):
        self.folder, self._bucket, self._settings = folder, bucket, {"val_fraction": 0.3} | settings
        self.path, self._files = None if bucket else str(folder), itertools.count()

    def append(self, seed=None):
        number, raw = next(self._files), self.folder.with_name(f"{self.folder.name}-raw")
        seeds = range(first := 10 * (seed or number), first + 8)
        episodes = [
            demo(30, n, state=1, action=1, final=True, scale=0.3, qpos=np.float32(waves(1, n)[0]))
            for n in seeds
        ]
        write_demos(raw / f"{number}.hdf5", episodes)
        convert(raw, self.folder, **self._settings)
        if self._bucket:
            self.path = self._bucket.upload(self.folder, self.path)
        return self


def load(path, own=None, **config):
    datasets = {"d": {"path": str(path), **(own or {})}}
    return trackway.load({"datasets": datasets, "batch_size": 32, **config})


def everything(data):
    batches = list(itertools.islice(data.batches(), 3))
    return [data.sizes, data.fingerprints, *batches, *data.validation("d")]


def doubled(trajectory):
    return trajectory | {"action": 2 * trajectory["action"]}


@pytest.mark.parametrize(("place", "feed"), PLACES)
def test_a_loader_and_its_copies_do_not_see_an_append(tmp_path, bucket_server, place, feed):
    dataset = Growing(tmp_path / "d", bucket_server if place == "bucket" else None).append()
    expected = everything(used := load(dataset.path, feed=feed))
    unused = load(dataset.path, feed=feed)  # Its validation split is not open yet.
    early = pickle.dumps(unused)
    dataset.append()
    later = load(dataset.path, feed=feed)
    assert later.sizes["d"] > expected[0]["d"]
    assert len(list(later.validation("d"))) > len(expected[5:]) > 0
    for data in (unused, pickle.loads(early), pickle.loads(pickle.dumps(used))):
        assert_same(everything(data), expected)


def test_a_stream_and_its_copies_count_no_appended_episode(tmp_path):
    dataset = Growing(tmp_path / "d").append()
    sizes, unopened = load(dataset.path).sizes, load(dataset.path, feed="stream")
    remote = pickle.dumps(load(f"file://{dataset.path}", feed="stream"))
    dataset.append()
    copy = pickle.loads(pickle.dumps(unopened))
    assert copy.sizes == unopened.sizes == pickle.loads(remote).sizes == sizes


def test_a_copy_keeps_its_selection_and_its_transformed_episodes(tmp_path):
    dataset = Growing(tmp_path / "d").append()
    own = {"transform": doubled, "exclude": [1], "fraction": 0.9}
    expected = everything(data := load(dataset.path, own))
    dataset.append()
    assert_same(everything(pickle.loads(pickle.dumps(data))), expected)


def test_a_copy_refuses_other_data_at_the_same_path(tmp_path):
    copy = pickle.dumps(load(Growing(tmp_path / "d").append().path))
    other = Growing(tmp_path / "other/d").append(seed=5).append(seed=6)
    shutil.rmtree(tmp_path / "d")
    other.folder.rename(tmp_path / "d")
    with pytest.raises(TrackwayError, match="is not what the process that loaded it saw"):
        pickle.loads(copy)


def train(trainer, settings, run):
    config = parse(CONFIG_CLASSES[trainer], settings)
    importlib.import_module(f"train.{trainer}").train(config, run)
    return jax.device_get(trackway.load_policy(run).params)


def settings_of(trainer, path, feed):
    """Those of the stored runs, on the state alone."""
    settings = {key: value for key, value in write.RUNS[trainer].items() if key != "skills"}
    data = {"datasets": {"d": {"path": path}}}
    if trainer != "ppo":
        data |= {"state": ["state"], "batch_size": 8} | (
            {"feed": feed} if feed != "indexed" else {}
        )
    more = {
        "tseq": {"data": {"scales": [2]}, "action_fraction": 0.5},
        "supe": {"pretrain": {"steps": 2, "network": write.SKILLS} | QUIET},
        "spirl": {"pretrain": QUIET},
    }
    return merged(settings | QUIET | {"data": data}, more.get(trainer, {}))


def stop_at_first_checkpoint(run):
    _, *later = list_checkpoints(run)
    assert later
    for checkpoint in later:
        shutil.rmtree(checkpoint)


@pytest.mark.parametrize(
    ("trainer", "places", "feed"),
    [
        ("bc", "bucket", "indexed"),
        pytest.param("bc", "disk", "indexed", marks=pytest.mark.long),
        pytest.param("bc", "disk", "stream", marks=pytest.mark.long),
        *(
            pytest.param(trainer, "bucket and disk", "indexed", marks=pytest.mark.long)
            for trainer in write.RUNS
            if trainer != "bc"
        ),
    ],
)
def test_a_run_resumes_after_an_append_as_it_would_have_without(
    tmp_path, monkeypatch, bucket_server, trainer, places, feed
):
    monkeypatch.chdir(tmp_path)
    write_arm(tmp_path)
    datasets = [
        Growing(tmp_path / place, bucket_server if place == "bucket" else None).append()
        for place in places.split(" and ")
    ]
    settings, run = settings_of(trainer, datasets[0].path, feed), tmp_path / "run"
    for second in datasets[1:]:
        same_robot = {} if trainer == "ppo" else {"statistics_of": "d"}
        settings["data"]["datasets"]["second"] = {"path": second.path, **same_robot}
    expected = train(trainer, settings, run)
    stop_at_first_checkpoint(run)
    if feed == "stream" or trainer in ("supe", "spirl"):  # These do not resume exactly.
        expected = train(trainer, settings, run)
        stop_at_first_checkpoint(run)
    for dataset in datasets:
        dataset.append()
    assert_same(train(trainer, settings, run), expected)


@pytest.mark.long
def test_a_streamed_run_from_before_pins_resumes_after_an_append(tmp_path):
    dataset = Growing(tmp_path / "d").append()
    settings, run = settings_of("bc", dataset.path, "stream"), tmp_path / "run"
    train("bc", settings, run)
    stop_at_first_checkpoint(run)
    progress = json.loads((path := run / "checkpoints/2/progress.json").read_text())
    pins = progress.pop("pins")
    path.write_text(json.dumps(progress))
    write_checksums(path.parent)
    dataset.append()
    train("bc", settings, run)
    now = read_json(run / "checkpoints/4/progress.json")["pins"]["training"]["streams"]["d"]
    assert now["shards"]["train"] == pins["training"]["streams"]["d"]["shards"]["train"] == 1


def index_version(path):
    return json.loads(zipfile.ZipFile(path).read("index.json"))["format_version"]


@pytest.mark.long
def test_a_run_and_a_dataset_of_the_first_release_outlast_an_append(tmp_path, monkeypatch, cache):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "stored"))
    run, index = Path("runs/bc"), Path("corridor/index-train.zip")
    settings = read_json(run / "config.json")
    expected = train("bc", settings, run)
    stop_at_first_checkpoint(run)
    data, batches = load("corridor"), everything(load("corridor"))
    assert index_version(index) == 1

    # The recording goes on in a second file, so that the first shards stay as they are.
    Path("raw").mkdir()
    Path("corridor.hdf5").rename("raw/corridor.hdf5")
    with h5py.File("raw/corridor.hdf5") as old, h5py.File("raw/more.hdf5", "w") as new:
        old.copy("data", new)
    convert("raw", "corridor", **read_json(Path("corridor/manifest.json"))["settings"])
    assert index_version(index) == 2 and load("corridor").sizes["d"] > data.sizes["d"]
    assert_same([*everything(data), *everything(pickle.loads(pickle.dumps(data)))], 2 * batches)
    assert_same(train("bc", settings, run), expected)


def test_episodes_without_ids_are_renumbered_when_an_earlier_split_has_grown(tmp_path):
    def build(name, count):
        steps = {"observation": np.zeros(2, "f4"), "action": np.zeros(2, "f4")}
        features = dict.fromkeys(steps, np.float32)
        return write_rlds(tmp_path / name, features, {"train": [steps] * count, "val": [steps]})

    def held_out_id(folder):
        data = trackway.load({"datasets": {"d": {"path": folder}}, "batch_size": 2})
        return next(data.validation("d"))["episode_id"][0]

    small, grown = build("small", 1), build("grown", 3)
    assert held_out_id(small) == 1
    shutil.copy(small / "index-val.zip", grown)
    assert held_out_id(grown) == 3
