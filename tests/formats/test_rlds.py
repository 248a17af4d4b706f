import shutil

import numpy as np
import pytest

from tests.support import assert_same, convert, demo, make_dataset, read_episodes
from tests.support.foreign import varied_rlds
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
    "fails its checksum": lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:],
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
