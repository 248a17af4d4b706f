"""`trackway.open_x`: the config that it returns, and what it refuses."""

import json
import shlex
import shutil

import numpy as np
import pytest

import trackway
from tests.support import ROOT, assert_same
from tests.support.open_x import write_open_x
from tests.support.training import train
from trackway import TrackwayError
from trackway.data.open_x.mixtures import MIXTURES
from trackway.flags import read_config

MIXTURE = {"kuka": 1, "bridge_dataset": 2, "utaustin_mutex": 1}
SMALL = {"images": {"primary": [8, 8], "wrist": [8, 8]}, "batch_size": 8}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_open_x(tmp_path_factory.mktemp("open_x"), MIXTURE)


def test_the_config_is_json_and_shares_nothing_with_the_tables(root):
    config = trackway.open_x(MIXTURE, root)
    saved = json.loads(json.dumps(config, sort_keys=True))
    assert saved == config and config["datasets"]["kuka"]["fps"] == 10
    assert_same(*(trackway.load(one | SMALL).batch(0) for one in (config, saved)))
    config["datasets"]["kuka"]["action"]["gripper"]["ops"].append("invert")
    config["images"]["primary"][0] = 1
    assert trackway.open_x(MIXTURE, root) == saved


def test_the_gripper_is_not_normalised_and_an_absent_camera_is_masked(root):
    config = trackway.open_x("kuka", root) | SMALL
    batch, raw = (trackway.load(config | more).batch(0) for more in ({}, {"normalize": "none"}))
    assert (batch["action"][..., 6] == raw["action"][..., 6]).all()
    assert (batch["action"][..., :6] != raw["action"][..., :6]).all()
    images, masks = (batch["observation"][key] for key in ("image", "image_mask"))
    assert masks["primary"].all() and not masks["wrist"].any() and not images["wrist"].any()


def test_every_absent_dataset_is_named_with_where_to_get_it(root):
    with pytest.raises(TrackwayError) as raised:
        trackway.open_x("octo_rtx", root)
    lines = str(raised.value).splitlines()
    assert len(lines) == 10 and "'kuka'" not in str(raised.value)
    assert "'toto' is not in" in lines[8] and "gs://gresearch/robotics/toto/0.1.0" in lines[8]
    absent = [name for name in MIXTURES["octo_rtx"] if name not in MIXTURE]
    assert list(trackway.open_x("octo_rtx", root, without=absent)["datasets"]) == [*MIXTURE][:2]


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("utaustin_mutex", '"7"', '"8"', "its action has 8 values, and not 7"),
        ("kuka", '"3"', '"4"', "world_vector has 4 values, and not 3"),
        ("kuka", '"gripper_closed"', '"closed"', "no .* field 'gripper_closed'"),
        ("bridge_dataset", '"image_0"', '"image"', "no camera 'image_0'.*rail.eecs.berkeley.edu"),
    ],
)
def test_another_versions_schema_is_refused(root, tmp_path, name, old, new, cause):
    path = next(shutil.copytree(root / name, tmp_path / name).rglob("features.json"))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(TrackwayError, match=f"'{name}' is not as it was published: .*{cause}"):
        trackway.open_x(name, tmp_path)


def test_folders_are_found_under_openvlas_name_and_another_version(root, tmp_path, caplog):
    shutil.copytree(root / "bridge_dataset", tmp_path / "bridge_orig")
    shutil.copytree(root / "kuka/0.1.0", tmp_path / "kuka/0.2.0")
    datasets = trackway.open_x({"bridge_orig": 1, "kuka": 1, "toto": 0}, tmp_path)["datasets"]
    paths = [dataset["path"].removeprefix(str(tmp_path)) for dataset in datasets.values()]
    assert paths == ["/bridge_orig/1.0.0", "/kuka/0.2.0"]
    assert caplog.text.count("may hold other values") == 1


def test_a_misspelt_name_gets_a_hint(root):
    with pytest.raises(TrackwayError, match="Did you mean austin_buds_dataset_converted"):
        trackway.open_x({"austin_buds": 1}, root)
    with pytest.raises(TrackwayError, match=r"Did you mean .*octo_magic_soup"):
        trackway.open_x("oxe_magic_soup", root)


def test_a_root_in_a_bucket_gives_the_local_batches(root, bucket):
    local = trackway.load(trackway.open_x(MIXTURE, root) | SMALL | {"order": "runs"})
    url = bucket.upload(root)
    assert_same(trackway.load(trackway.open_x(MIXTURE, url) | SMALL).batch(3), local.batch(3))


def test_every_unindexed_dataset_in_a_bucket_is_named(tmp_path, bucket):
    url = bucket.upload(write_open_x(tmp_path, MIXTURE))
    config = trackway.open_x(MIXTURE, url)
    assert len(bucket.requests(url, "dataset_info")) == len(MIXTURE)
    with pytest.raises(TrackwayError, match=r"bridge_dataset.*same for kuka, utaustin_mutex\."):
        trackway.load(config)


def test_indexes_are_found_in_their_own_folder_or_their_commands_are_given(tmp_path, bucket):
    root, indexes = write_open_x(tmp_path / "root", MIXTURE), tmp_path / "my indexes"
    url = bucket.upload(root)
    local = trackway.load(trackway.open_x(MIXTURE, root) | SMALL | {"order": "runs"})
    with pytest.raises(TrackwayError, match="lacks the index of 3 datasets") as raised:
        trackway.open_x(MIXTURE, url, indexes=indexes)
    for command in str(raised.value).splitlines()[1:]:
        _, _, dataset, _, out = shlex.split(command)
        scanned = dataset.replace(url, str(root))  # Loading it has left its indexes there.
        shutil.copytree(scanned, out, ignore=shutil.ignore_patterns("*.tfrecord*", "*.json"))
    remote = trackway.load(trackway.open_x(MIXTURE, url, indexes=indexes) | SMALL)
    assert_same(remote.batch(3), local.batch(3))


def test_a_mixture_takes_its_own_exported_statistics(root, tmp_path):
    first = trackway.load(trackway.open_x(MIXTURE, root, like="openvla") | SMALL)
    first.save_statistics(tmp_path, "openvla")
    again = trackway.open_x(MIXTURE, root, like="openvla", statistics=tmp_path)
    assert_same(trackway.load(again | SMALL).batch(0), first.batch(0), 1e-5)


@pytest.mark.parametrize("preset", ["octo_magic_soup", "octo_rtx", "openvla_magic_soup_plus_minus"])
def test_a_preset_looks_under_its_root(preset, root, monkeypatch):
    monkeypatch.setenv("OPEN_X_ROOT", str(root))
    with pytest.raises(TrackwayError) as raised:
        read_config(str(ROOT / f"configs/mixtures/{preset}.py"))
    missing = str(raised.value).count(f"is not in {root}")
    assert missing == len(MIXTURES[preset].keys() - MIXTURE.keys())


@pytest.mark.long
def test_a_policy_trains_on_a_mixture_and_acts_in_one_robots_stored_units(root, tmp_path):
    config = trackway.open_x(MIXTURE, root, language=False) | SMALL
    train(tmp_path, config.pop("datasets"), config, steps=2)
    policy = trackway.load_policy(tmp_path, "utaustin_mutex")
    observation = {n: np.zeros(f.shape, f.dtype) for n, f in policy.observation_fields.items()}
    assert list(observation) == ["state", "image", "wrist_image"]
    assert policy.act(observation).shape == (7,)
