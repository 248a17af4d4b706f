"""A user's field or folder may share a name with ours."""

import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds

import pipelines
import trackway
from tests.support import convert, demo, make_dataset, read_episodes, smooth_frames, write_demos
from tests.support.foreign import write_rlds

THEIRS = {"episode_id": 70, "has_filler": True, "shard": 5, "dataset": 6, "frame": 7}


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    steps = {"observation": {"pos[0]": np.float32}, "action": np.float32, "_length": np.float32}
    columns = {"observation": {"pos[0]": np.float32([1, 2, 3])}, "action": np.float32([4, 5, 6])}
    episode = columns | {"_length": np.float32([7, 8, 9]), "episode_metadata": THEIRS}
    metadata = dict.fromkeys(THEIRS, np.int64) | {"has_filler": np.bool_}
    return write_rlds(tmp_path_factory.mktemp("names"), steps, {"train": [episode] * 2}, metadata)


@pytest.mark.parametrize("feed", ["indexed", "stream"])
def test_another_tools_metadata_and_fields_are_not_taken_for_ours(foreign, feed):
    config = {"normalize": "none", "feed": feed, "batch_size": 6, "extra": ["_length"]}
    data = trackway.load({"datasets": {"d": {"path": foreign, "transform": dict}}, **config})
    batch = next(data.batches())
    assert data.sizes == {"d": 6} and set(batch["episode_id"]) == {0, 1}
    assert (batch["observation"]["state"].ravel() == batch["step_id"] + 1).all()
    assert (batch["extra"]["_length"] == batch["step_id"] + 7).all()


def test_a_trace_has_the_loaders_ids_and_keeps_the_datasets_apart(foreign):
    data = trackway.load({"datasets": {"d": {"path": foreign}}, "batch_size": 6})
    batch = data.batch(0)
    for row in range(6):
        origin = data.trace(batch, row)
        ids = "d", batch["episode_id"][row], batch["step_id"][row]
        assert (origin["dataset"], origin["episode_id"], origin["frame"]) == ids
        assert origin["metadata"] == THEIRS and "tfrecord" in origin["shard"]


def test_converting_keeps_a_sources_metadata_beside_ours(foreign, tmp_path):
    convert(foreign, tmp_path / "d")
    keys = ("episode_id", "source_episode_id", "has_filler", "source_has_filler")
    stored = [[episode[key] for key in keys] for episode in read_episodes(tmp_path / "d")]
    assert stored == [[0, 70, False, True], [1, 70, False, True]]


def test_a_slash_in_a_name_does_not_nest_a_fed_batch(tmp_path):
    folder = make_dataset(tmp_path / "d", [demo(4, **{"cams/top": smooth_frames(4)})])
    config = {"images": {"cams/top": [8, 8]}, "extra": ["observation/state"], "batch_size": 2}
    batch = next(pipelines.batches(trackway.load({"datasets": {"d": {"path": folder}}, **config})))
    assert [*batch["observation"]["image"], *batch["extra"]] == ["cams/top", "observation/state"]


def test_tfds_loads_a_converted_dataset_by_its_folders_name(tmp_path):
    def counts(name):
        splits = tfds.load(name, data_dir=str(tmp_path), try_gcs=False)
        return {split: len(list(episodes)) for split, episodes in splits.items()}

    episodes, raw = [demo(3, seed) for seed in range(12)], tmp_path / "raw.h5"
    for count in (8, 12):
        manifest = convert(write_demos(raw, episodes[:count]), tmp_path / "demos", val_fraction=0.3)
        written = {split: totals["episodes"] for split, totals in manifest["splits"].items()}
        assert counts("demos") == written and sum(written.values()) == count
    shutil.copytree(tmp_path / "demos", tmp_path / "renamed")
    convert(raw, tmp_path / "versioned/2.0.0")
    assert counts("renamed") == written and counts("versioned") == {"train": 12}

    # The version folder is the same dataset, not a second one.
    sizes = [
        trackway.load({"datasets": {"d": {"path": tmp_path / name}}}).sizes["d"]
        for name in ("demos", "demos/1.0.0")
    ]
    assert sizes == [3 * written["train"]] * 2 and not list(tmp_path.glob("demos/1.0.0/*.zip"))
    assert convert(tmp_path / "demos", tmp_path / "again")["counts"]["written"] == 12


def test_converting_into_a_bucket_with_brackets_in_its_name(tmp_path):
    out = f"memory://{tmp_path.name}/lr[0.1]"
    convert(write_demos(tmp_path / "raw.h5", [demo(3), demo(4)]), out)
    data = trackway.load({"datasets": {"d": {"path": out}}}, open_store=trackway.FsspecStore)
    assert data.sizes == {"d": 7}
