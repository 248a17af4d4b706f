import json
import shutil

import numpy as np
import pytest

from pipelines.conversion.settings import Settings
from pipelines.conversion.source import Rejected, Source
from pipelines.sources.formats import Format
from tests.support import assert_same, convert, demo, make_dataset, read_episodes
from tests.support.arrays import read_source
from tests.support.foreign import envlogger_rlds, sequences_rlds, varied_rlds, write_rlds
from trackway import TrackwayError


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    return varied_rlds(tmp_path_factory.mktemp("foreign"))


def test_resizing_and_adding_features_keeps_everything_else(foreign, tmp_path):
    folder, splits = foreign
    convert(
        folder,
        tmp_path / "out",
        chunk=2,
        scales=[1],
        delta_fields=["plain"],
        images={"front": {"size": [24, 32]}},
    )
    for split, originals in splits.items():
        for stored, original in zip(read_episodes(tmp_path / "out", split), originals, strict=True):
            for name, values in original["observation"].items():
                if name not in ("front", "natural_language_instruction"):
                    np.testing.assert_array_equal(stored[f"observation/{name}"], values)
            action = np.column_stack([original["action"]["grip"], original["action"]["move"]])
            np.testing.assert_array_equal(stored["action"], action)
            np.testing.assert_array_equal(stored["reward"], original["reward"])
            np.testing.assert_array_equal(stored["is_terminal"], original["is_terminal"])
            np.testing.assert_array_equal(
                stored["delta"][:-1, 0], np.diff(original["observation"]["plain"], axis=0)
            )
            assert stored["observation/front"].shape[1:] == (24, 32, 3)
            assert stored["robot"].decode() == original["episode_metadata"]["robot"]
            # RLDS calls the action at `is_last` invalid, so no chunk counts it.
            assert stored["action_chunk_mask"][-2:].tolist() == [[True, False], [False, False]]


def test_an_observation_that_is_one_image_is_a_camera(tmp_path):
    import tensorflow_datasets as tfds

    features = {"observation": tfds.features.Image(shape=(8, 8, 1)), "action": np.int64}
    episode = {"observation": np.zeros((3, 8, 8, 1), np.uint8), "action": np.arange(3)}
    steps = read_source(write_rlds(tmp_path, features, {"train": [episode]})).first
    assert steps.fields["observation/image"].is_image and steps.length == 3


def test_our_own_output_converts_to_itself(tmp_path):
    depth = np.random.default_rng(0).random((4, 32, 32, 1), np.float32)
    more = {"depth": depth, "observation": np.arange(4.0)}  # Gymnasium-Robotics has that name.
    episodes = [demo(4, final=True, terminal=True, **more), demo(4, 1, **more)]
    first = read_episodes(make_dataset(tmp_path / "a", episodes, chunk=2))
    convert(tmp_path / "a", tmp_path / "b", chunk=2)
    second = read_episodes(tmp_path / "b")
    keys = [key for key in first[0] if not key.startswith("source_")]
    assert_same(
        *([{key: e[key] for key in keys} for e in episodes] for episodes in (first, second))
    )


DAMAGE = {
    "git lfs pull": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "is missing": lambda data: None,
    "truncated": lambda data: data[:-100],
    # In a frame that is read. TFDS orders a record's fields anew in each process.
    "fails its checksum": lambda data: data.replace(b"JFIF", b"JFIG", 1),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_shards_are_named_by_the_converter_and_the_loader(foreign, tmp_path, message):
    import trackway

    folder = shutil.copytree(foreign[0], tmp_path / "copy")
    config = {"datasets": {"d": {"path": folder}}}
    trackway.load(config)  # The damage comes after the index.
    [shard] = folder.glob("*train.tfrecord*")
    damaged = DAMAGE[message](shard.read_bytes())
    shard.unlink() if damaged is None else shard.write_bytes(damaged)
    for attempt in (
        lambda: convert(folder, tmp_path / "out"),
        lambda: trackway.load(config | {"images": {"front": [8, 8]}}).batch(0),
    ):
        with pytest.raises(TrackwayError, match=message) as raised:
            attempt()
        assert shard.name in str(raised.value)
        assert "again" in str(raised.value) or "Run" in str(raised.value)


def read_all(folder):
    """Each episode's `Steps`, and the warnings about the dataset."""
    source = Source(str(folder), Format.find("rlds_tfrecord"), Settings())
    entries, warnings = source.entries(".")
    return [source.steps(".", entry.name, None) for entry in entries], warnings


def test_features_of_every_kind_are_stored_or_listed(tmp_path):
    [steps], [warning] = read_all(sequences_rlds(tmp_path))
    stored = {k[12:]: v.tolist() for k, v in steps.columns.items() if k.startswith("observation/")}
    assert stored == {
        "joints": [[t, 1, 2] for t in range(4)],
        "grid": (100 * np.arange(24).reshape(4, 3, 2)).tolist(),
        "fingers/touch": [[0, 1]] * 4,
        "height": [0, 0.5, 1, 1.5],
        "holding": [0, 1, 0, 1],
    }
    assert steps.metadata["episode_metadata/goal"][1].tolist() == [[7, 8]]
    lost = [f"observation/{name}" for name in ("clip", "contacts", "exact", "maybe")]
    assert sorted(steps.unused) == ["episode_metadata/photo", *lost] and lost[1] in warning


def test_envlogger_episodes_end_in_a_filler_and_an_unlisted_shard_is_read(tmp_path):
    endings = ["terminal", "cut", "timeout", "cut", "timeout", "terminal"]
    folder = envlogger_rlds(tmp_path / "log", endings, crashed=1)
    episodes, [warning] = read_all(folder)
    assert "logged-train.tfrecord-00002" in warning and "2 episodes" in warning
    assert [steps.terminated for steps in episodes] == [e == "terminal" for e in endings]
    for number, steps in enumerate(episodes):
        assert steps.has_filler and not steps.warnings
        assert steps.columns["observation/state"].tolist() == [[number, t] for t in range(3)]
        assert steps.metadata["episode_metadata/operator"][1] == [b"ada"]

    shard = folder / "logged-train.tfrecord-00002"
    shard.write_bytes(shard.read_bytes()[:-20])
    shutil.copy(shard, folder / "logged-train.tfrecord-00000-of-00001")
    episodes, warnings = read_all(folder)
    assert len(episodes) == 5 and "cut short" in warnings[0] and "00000-of-00001" in warnings[1]

    info = json.loads((folder / "dataset_info.json").read_text())
    info["splits"][0]["shardLengths"][0] = "1"
    (folder / "dataset_info.json").write_text(json.dumps(info))
    with pytest.raises(Rejected, match=r"holds 2 episodes where dataset_info\.json lists 1"):
        read_all(folder)


def test_fillers_and_flags_that_break_the_convention_are_reported(tmp_path):
    features = dict.fromkeys(("observation", "action", "delta"), np.float32)
    features |= dict.fromkeys(("is_last", "is_terminal"), np.bool_)
    usual = dict.fromkeys(features, (0, 0, 1)) | {"action": [1, 2, 0]}
    changes = [{"action": [1, 2, np.nan]}, {"action": [1, 2, 3]}, {"is_terminal": [0, 1, 0]}]
    changes += [{"is_last": [1, 0, 1]}, {"is_last": [0, 0, 0]}]
    folder = write_rlds(tmp_path, features, {"train": [usual | change for change in changes]})
    not_finite, real, early, joined, unflagged = read_all(folder)[0]
    assert not_finite.columns["action"].ravel().tolist() == [1, 2, 0] and not not_finite.warnings
    assert "last_action" in real.warnings[0] and "`is_terminal`" in early.warnings[0]
    assert "several episodes" in joined.warnings[0]
    assert not unflagged.has_filler and unflagged.unused == ["the source's delta"]


def test_the_rate_names_and_timestamps_that_we_wrote_are_read_back(tmp_path):
    (tmp_path / "log.csv").write_text("t_ms,x,cmd_v,cmd_w\n500,1,2,3\n550,2,3,4\n600,3,4,5\n")
    convert(tmp_path / "log.csv", tmp_path / "out")
    [steps], _ = read_all(tmp_path / "out")
    assert steps.fps == 20 and steps.columns["timestamp"].tolist() == [0, 0.05, 0.1]
    assert steps.names == {"observation/x": ["x"], "action": ["cmd_v", "cmd_w"]}
