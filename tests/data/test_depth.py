"""Depth cameras: measured values alone, in metres and masked, in every feed and in a policy."""

import jax
import numpy as np
import pytest

import trackway
from tests.support import assert_same, demo, make_dataset
from tests.support.foreign import write_rlds
from tests.support.training import metric, outputs, train
from trackway import TrackwayError
from trackway.data.images import depth
from trackway.policies.augment import augment_batch
from trackway.trees import map_leaves

STEPS, SIZE = 3, (24, 36)
FEEDS = ["indexed", "stream"]
CROP = {"scale_range": [0.4, 0.9], "aspect_ratio_range": [0.8, 1.25]}

# Each value is one more than its place, so it says where it came from. It needs both its bytes.
PLACES = np.arange(1, STEPS * 24 * 36 + 1).reshape(STEPS, *SIZE)
IS_HOLE = np.random.default_rng(0).random(PLACES.shape) < 0.3
MILLIMETRES = np.where(IS_HOLE, 0, PLACES).astype(np.uint16)
MILLIMETRES[0, 0, 0] = 65535
METRES = np.float32(np.where(IS_HOLE, np.take([np.nan, np.inf, -1, 0], PLACES % 4), PLACES / 7))
EXPECTED = dict.fromkeys(("png16", "integers"), MILLIMETRES * np.float32(0.001))
EXPECTED |= dict.fromkeys(("png32", "tensor", "packed"), np.where(IS_HOLE, 0, METRES))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As stock TFDS writes each form. `colour` shows each pixel's own row and column."""
    import tensorflow_datasets as tfds

    image, tensor = tfds.features.Image, tfds.features.Tensor
    y, x = np.mgrid[: SIZE[0], : SIZE[1]]
    colour = np.tile(np.uint8(np.stack([y, x, x], axis=-1)), (STEPS, 1, 1, 1))
    columns = {
        "png16": (image(shape=(*SIZE, 1), dtype=np.uint16), MILLIMETRES[..., None]),
        "png32": (image(shape=(*SIZE, 1), dtype=np.float32), METRES[..., None]),
        "tensor": (tensor(shape=SIZE, dtype=np.float32), METRES),
        "packed": (tensor(shape=(*SIZE, 1), dtype=np.float32, encoding="zlib"), METRES[..., None]),
        "integers": (tensor(shape=SIZE, dtype=np.int32), np.int32(MILLIMETRES)),
        "colour": (image(shape=(*SIZE, 3)), colour),
        "colour16": (image(shape=(*SIZE, 3), dtype=np.uint16), np.uint16(colour)),
        "labels": (tensor(shape=SIZE, dtype=np.uint8), colour[..., 0]),
        "state": (tensor(shape=(1,), dtype=np.float32), np.float32([[0], [1], [2]])),
    }
    features = {"observation": {name: feature for name, (feature, _) in columns.items()}}
    episode = {"observation": {name: values for name, (_, values) in columns.items()}}
    features["action"], episode["action"] = columns["state"]
    features["reward"], episode["reward"] = np.float32, np.zeros(STEPS, np.float32)
    return str(write_rlds(tmp_path_factory.mktemp("depth"), features, {"train": [episode]}))


def load(folder, images, own=None, **config):
    datasets = {"d": {"path": folder, "val_split": "train", **(own or {})}}
    return trackway.load(
        {"datasets": datasets, "images": images, "batch_size": 6, "state": ["state"], **config}
    )


def assert_holds(part, names, steps):
    expected = {name: EXPECTED[name][steps, ..., None] for name in names}
    assert "image" not in part
    assert {metres.dtype.name for metres in part["depth"].values()} == {"float32"}
    assert_same(part["depth"], expected)
    assert_same(part["depth_mask"], map_leaves(lambda metres: metres != 0, expected))


@pytest.mark.parametrize("feed", FEEDS)
def test_depth_is_lossless_and_masked_in_each_stored_form(folder, feed):
    data = load(folder, dict.fromkeys(EXPECTED, SIZE), feed=feed, augment={"brightness": 0.5})
    batch, (raw, _) = next(data.batches()), data.example("d")
    assert_holds(batch["observation"], EXPECTED, batch["step_id"][:, None])
    for name in EXPECTED:
        stored = MILLIMETRES if name in ("png16", "integers") else METRES
        np.testing.assert_array_equal(raw[f"observation/{name}"].squeeze(), stored[0])


@pytest.mark.parametrize(("feed", "name"), [("indexed", "png16"), ("stream", "tensor")])
def test_depth_reaches_the_history_the_goal_and_the_next_observation(folder, feed, name):
    config = {"feed": feed, "n_obs": 2, "goal": {}, "transitions": True, "image_cache_bytes": 10**5}
    batch = next(load(folder, {name: SIZE}, **config).batches())
    following = batch["step_id"][:, None] + np.arange(2)
    assert_holds(batch["observation"], [name], np.maximum(following - 1, 0))
    assert_holds(batch["next_observation"], [name], following)
    assert_holds(batch["goal"], [name], batch["goal"]["step_id"])


def test_a_depth_crop_takes_the_pixel_under_each_centre():
    frame = np.uint16([[9, 9, 9, 9, 9, 9], [9, 1, 2, 0, 4, 5], [9, 6, 7, 8, 9, 10]])
    metres = depth.crop(frame, (2, 5, 1, 1), (3, 3), 0.5)
    assert metres[..., 0].tolist() == [[0.5, 0, 2.5], [3, 4, 5], [3, 4, 5]]


@pytest.mark.parametrize("size", [[7, 10], [50, 41]])
def test_resized_depth_is_the_same_in_each_feed_and_holds_only_measured_values(folder, size):
    config = {"resize": "area", "augment": CROP, "batch_size": STEPS}
    loaders = [load(folder, {"png32": size}, feed=feed, **config) for feed in FEEDS]
    indexed, stream = (next(data.validation("d")) for data in loaders)
    order = indexed["step_id"].argsort()
    assert_same(map_leaves(lambda rows: rows[order], indexed), stream)
    assert np.isin(loaders[0].batch(0)["observation"]["depth"]["png32"], EXPECTED["png32"]).all()


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("on_device", [False, True])
def test_same_as_gives_depth_the_crop_of_its_colour_camera(folder, feed, on_device):
    images = {"colour": [12, 12], "png32": [12, 12]}
    augment = CROP | {"on_device": on_device, "same_as": {"png32": "colour"}}
    batch = next(load(folder, images, feed=feed, augment=augment).batches())
    seen = augment_batch(batch, images)["observation"]
    places = np.rint(seen["depth"]["png32"][..., 0] * 7).astype(int) - 1
    position = np.stack(np.divmod(places % (SIZE[0] * SIZE[1]), SIZE[1]), axis=-1)
    distance = np.abs(position - np.asarray(seen["image"]["colour"])[..., :2])
    assert distance[seen["depth_mask"]["png32"][..., 0]].max() <= 1


@pytest.mark.parametrize("feed", FEEDS)
def test_a_mixture_has_depth_in_metres_whatever_each_dataset_stores(folder, tmp_path, feed):
    datasets = {
        "a": {"path": folder, "images": {"cam": "png16"}, "depth_units": {"cam": 0.25}},
        "b": {"path": folder, "images": {"cam": "tensor"}},
        "c": {"path": folder},
    }
    data = load(folder, {"cam": SIZE}, datasets=datasets, feed=feed)
    batch = next(data.batches())
    seen, rows = batch["observation"], (batch["dataset_id"], batch["step_id"])
    expected = np.stack([MILLIMETRES / 4, EXPECTED["tensor"], 0 * PLACES])[rows]
    np.testing.assert_array_equal(seen["depth"]["cam"][:, 0, ..., 0], expected)
    assert set(rows[0]) == {0, 1, 2} and (seen["image_mask"]["cam"] == (rows[0] < 2)).all()
    data.save_processor(tmp_path)
    blind = trackway.load_processor(tmp_path, "c").preprocess({"state": [0]})
    assert blind["depth_mask"]["cam"].shape == (1, *SIZE, 1) and not blind["depth"]["cam"].any()


def test_a_depth_tensor_leaves_the_default_state_and_follows_a_transform(folder):
    def transform(trajectory):
        observed = trajectory["observation"]
        kept = {"state": observed["state"], "tensor": 2 * observed["tensor"]}
        return trajectory | {"observation": kept}

    data = load(folder, {"tensor": SIZE}, {"transform": transform}, state=None)
    assert data.structure.state == {"state": 1}
    seen = data.sample("d", 0, 1)["observation"]["depth"]["tensor"]
    np.testing.assert_array_equal(seen[0, 0, ..., 0], 2 * EXPECTED["tensor"][1])


@pytest.mark.parametrize(
    ("images", "own", "config", "words"),
    [
        ("colour16", {}, {}, r"uint16\[24, 36, 3\], which is no camera"),
        ("labels", {}, {}, r"uint8\[24, 36\], which is no camera"),
        ("colour", {"depth_units": {"colour": 1}}, {}, "`depth_units` names 'colour'"),
        ("png16", {}, {"augment": {"same_as": {"png16": "colour"}}}, "`augment.same_as` cannot"),
    ],
)
def test_a_wrong_depth_setting_is_refused_by_name(folder, images, own, config, words):
    with pytest.raises(TrackwayError, match=words):
        load(folder, {images: SIZE}, own, **config)


def test_one_name_for_depth_and_colour_is_refused(folder):
    datasets = {name: {"path": folder, "images": {"cam": name}} for name in ("colour", "png16")}
    with pytest.raises(TrackwayError, match="depth in dataset 'png16' and colour in 'colour'"):
        load(folder, {"cam": SIZE}, datasets=datasets)


def test_a_png_of_another_type_is_not_taken_for_depth(folder):
    source = load(folder, {}).train["d"].source
    colour, png16 = (
        source.frames(f"observation/{name}", *[[0]] * 2)[0] for name in ("colour", "png16")
    )
    assert depth.decode(colour, "uint16") is depth.decode(png16, "float32") is None


def test_a_processor_makes_of_raw_depth_what_conversion_and_the_loader_made(tmp_path):
    raw = np.random.default_rng(0).integers(0, 9, (2, 47, 61), np.uint16)
    path = make_dataset(tmp_path / "d", [demo(2, cam=raw)], images={"cam": {"size": [33, 40]}})
    data = load(path, {"cam": [13, 17]}, n_obs=2, augment=CROP)
    data.save_processor(tmp_path)
    processor = trackway.load_processor(tmp_path)
    seen = [processor.preprocess({"state": np.zeros(3), "cam": frame}) for frame in raw][-1]
    expected = map_leaves(lambda rows: rows[0], data.sample("d", 0, 1)["observation"])
    assert_same(seen | {"state": 0}, expected | {"state": 0})
    for wrong, words in [
        (raw[0] / 1000, "Pass uint16, in units of 0.001 m"),
        (np.uint8(raw[0]), "Pass uint16 depth"),
        (raw, "Pass uint16 depth"),
    ]:
        with pytest.raises(TrackwayError, match=words):
            processor.preprocess({"state": np.zeros(3), "cam": wrong})


@pytest.mark.long
def test_cloning_learns_from_depth_alone_and_ignores_what_is_masked(tmp_path):
    rng = np.random.default_rng(0)
    distance = np.float32(rng.uniform(0.5, 2, (40, 1)))
    frames = np.where(rng.random((40, 16, 16, 1)) < 0.2, np.nan, distance[:, None, None])
    path = make_dataset(tmp_path / "d", [{"obs": {"cam": frames}, "actions": distance}])
    config = {"images": {"cam": [8, 8]}, "goal": {}}
    network = {"encoder": {"pooling": "mean"}}
    train(
        tmp_path / "run",
        {"d": path},
        config,
        steps=150,
        network=network,
        optimizer={"learning_rate": 0.02},
    )
    assert np.isfinite(metric(tmp_path / "run", "loss")).all()
    policy = trackway.load_policy(tmp_path / "run")
    actions = [policy.act(frame, goal=frames[-1]) for frame in frames[:10]]
    np.testing.assert_allclose(actions, distance[:10], atol=0.2)

    batch = load(path, state=None, **config).batch(0)
    spoiled = jax.tree.map(np.copy, batch)
    for part in (spoiled["observation"], spoiled["goal"]):
        part["depth"]["cam"][~part["depth_mask"]["cam"]] = np.nan
    assert_same(outputs(policy, spoiled), outputs(policy, batch))
