"""`trackway.episodes` gives what stock TFDS gives, and reads no more than it is asked for."""

import pickle
import shutil

import numpy as np
import pytest

import trackway
from pipelines.indexing import index
from tests.support import assert_same, demo, make_dataset, run, smooth_frames
from tests.support.bucket import SHARDS
from tests.support.foreign import varied_rlds, write_rlds
from trackway import TrackwayError
from trackway.trees import flatten

IMAGES = {
    "grey": ((6, 8, 1), np.uint8),
    "rgba": ((6, 8, 4), np.uint8),
    "millimetres": ((6, 8, 1), np.uint16),
    "deep": ((6, 8, 3), np.uint16),
    "metres": ((6, 8, 1), np.float32),
    "any_size": ((None, None, 3), np.uint8),
}


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """A dataset with no index, and a folder with its index."""
    root = tmp_path_factory.mktemp("varied")
    folder, _ = varied_rlds(root)
    index(folder, out=root / "index", workers=1)
    return folder, root / "index"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Five episodes in two shards."""
    import tensorflow_datasets as tfds

    rng = np.random.default_rng(0)
    kinds = {key: tfds.features.Image(shape=s, dtype=d) for key, (s, d) in IMAGES.items()}
    features = {"observation": kinds, "odd/name": np.int32}

    def episode():
        pixels = {
            key: rng.uniform(0, 255 if dtype == np.uint8 else 6e4, (3, 6, 8, shape[2])).astype(
                dtype
            )
            for key, (shape, dtype) in IMAGES.items()
        }
        metadata = {"goal": smooth_frames(1)[0], "tags": ["a", "b"]}
        return {
            "observation": pixels,
            "odd/name": np.int32([1, 2, 3]),
            "episode_metadata": metadata,
        }

    metadata = {
        "goal": tfds.features.Image(shape=(48, 64, 3)),
        "tags": tfds.features.Sequence(tfds.features.Text()),
    }
    splits = {"train": [episode() for _ in range(5)]}
    return write_rlds(tmp_path_factory.mktemp("images"), features, splits, metadata, shards=2)


def stock(folder, split):
    import tensorflow_datasets as tfds

    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    dataset = tfds.builder_from_directory(folder).as_dataset(split=split, read_config=in_order)
    whole = dataset.map(lambda e: e | {"steps": e["steps"].batch(100).get_single_element()})
    return [flatten(e.pop("steps") | e) for e in whole.as_numpy_iterator()]


def assert_as_stock(episodes, expected):
    assert len(episodes) == len(expected)
    for episode, fields in zip(episodes, expected, strict=True):
        fields.pop("episode_metadata/tags", None)
        assert flatten(episode).keys() == fields.keys()
        for key, value in fields.items():
            ours, theirs = np.asarray(episode[key]), np.asarray(value)
            assert ours.shape == theirs.shape, key
            if theirs.dtype.kind in "OS":
                assert ours.ravel().tolist() == [text.decode() for text in theirs.ravel()]
            elif key == "observation/front":  # JPEG decoders round differently.
                assert ours.dtype == np.uint8 and np.abs(ours - theirs.astype(int)).mean() < 2
            else:
                assert ours.dtype == theirs.dtype and np.array_equal(ours, theirs), key


@pytest.mark.parametrize("place", ["disk", "bucket"])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_episodes_are_those_of_stock_tfds(varied, bucket, place, is_indexed):
    folder, indexes = varied
    path, split = bucket.upload(folder) if place == "bucket" else folder, "val + train[25%:]"
    episodes = trackway.episodes(path, split, index=indexes if is_indexed else None)
    assert_as_stock(episodes, stock(folder, split))
    assert [(e.id, e.length, e.has_filler) for e in episodes[::-1]] == [
        (number, length, True) for number, length in [(3, 5), (2, 9), (1, 2), (4, 4)]
    ]
    assert_same(episodes[-1].metadata, {"robot": "arm 1", "target": [3, -3]})
    assert not list(folder.glob("index-*"))


def test_images_of_every_kind_keep_their_stored_shape_and_dtype(images, tmp_path):
    index(images, out=tmp_path, workers=1)
    for episodes in (trackway.episodes(images), trackway.episodes(images, index=tmp_path)):
        assert_as_stock(episodes, stock(images, "train"))
        assert episodes[0]["observation"]["any_size"].shape == (3, 6, 8, 3)
        with pytest.raises(TrackwayError, match=r"tags' in episode 0 .* Read it with TFDS"):
            episodes[0].metadata["tags"]


def test_frames_are_indexed_as_an_array_is(varied):
    frames = trackway.episodes(varied[0])[2]["observation"]["side"]
    array = smooth_frames(9, seed=52)
    assert (len(frames), frames.shape, frames.dtype) == (9, array.shape, array.dtype)
    at = np.s_
    for place in (
        *(3, np.int64(-1), at[2:7:2], at[::-1], at[4:4], [8, 0, 0], [], np.arange(9) > 6),
        *(at[1, 2:5], at[:2, ..., 0], at[..., 1], at[[1, 2], [3, 4]], np.array([[0, 1], [2, 3]])),
    ):
        assert_same({"frames": frames[place]}, {"frames": array[place]})
    assert np.array_equal(list(frames), array)
    assert np.asarray(frames, np.float32).dtype == np.float32
    with pytest.raises(IndexError):
        frames[9]


def test_an_indexed_episode_reads_only_what_is_asked_for(varied, bucket):
    episodes = trackway.episodes(url := bucket.upload(varied[0]), index=varied[1])
    bucket.forget()
    episode = episodes[2]
    frames = episode["observation"]["side"]
    assert "action" in episode and frames.shape and repr(episode) and episode.id == 2
    assert not bucket.requests(url, SHARDS)
    assert frames[4].shape == (48, 64, 3)
    one = sum(request.size for request in bucket.requests(url, SHARDS))
    np.asarray(frames)
    assert 0 < 3 * one < sum(request.size for request in bucket.requests(url, SHARDS))


def test_a_slice_of_a_partial_download_is_read_and_damage_is_named(images, tmp_path):
    folder = shutil.copytree(images, tmp_path / "copy")
    first, second = sorted(folder.glob("*.tfrecord*"))
    second.unlink()
    assert [episode.id for episode in trackway.episodes(folder, "train[:1shard]")] == [0, 1]
    episodes = trackway.episodes(folder)
    with pytest.raises(TrackwayError, match="is missing"):
        episodes[4]["odd/name"]
    second.write_bytes(content := first.read_bytes())
    with pytest.raises(TrackwayError, match="holds 2 episodes where"):
        episodes[4]["odd/name"]
    first.write_bytes(content[:50] + bytes([content[50] ^ 1]) + content[51:])
    with pytest.raises(TrackwayError, match="fails its checksum"):
        episodes[0]["odd/name"]


def test_a_wrong_split_index_place_or_field_is_refused(images, tmp_path):
    with pytest.raises(TrackwayError, match=r"no split 'test'.*choose from train"):
        trackway.episodes(images, "test")
    with pytest.raises(TrackwayError, match="has no index of split train"):
        trackway.episodes(images, index=tmp_path)
    with pytest.raises(IndexError, match="has 5 episodes"):
        trackway.episodes(images)[5]
    with pytest.raises(KeyError, match="Choose from: episode_metadata, observation, odd"):
        trackway.episodes(images)[0]["action"]


def test_converted_episodes_tell_their_filler_and_need_no_tensorflow(tmp_path):
    raw = [demo(5, seed, final=True) for seed in range(3)]
    episodes = trackway.episodes(folder := make_dataset(tmp_path / "d", raw), "train[1:]")
    for episode, source in zip(pickle.loads(pickle.dumps(episodes)), raw[1:], strict=True):
        assert episode.has_filler and episode.length == 6
        assert np.array_equal(episode["action"][:-1], source["actions"])
    code = f"import sys, trackway; trackway.episodes({folder!r})[0]['action']; print(*sys.modules)"
    assert not {"tensorflow", "jax"} & set(run("python", "-c", code).stdout.split())
