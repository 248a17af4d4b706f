"""Reduced decoding and area resizing: the same pixels in every feed, the processor and a policy."""

import io
import json

import cv2
import numpy as np
import pytest
from PIL import Image

import trackway
from tests.support import assert_same, demo, make_dataset, read_episodes, smooth_frames
from tests.support.training import train
from trackway.data.images import frames
from trackway.files import fingerprint
from trackway.policies.augment import augment_batch

SIZE = (96, 128)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`photo` is a JPEG with fine detail, and `noise` a PNG."""
    noise = np.random.default_rng(0).integers(0, 256, (3, *SIZE, 3), np.uint8)
    photo = np.uint8(0.7 * smooth_frames(3, SIZE) + 0.3 * noise[..., :1])
    episode = demo(3, photo=photo, noise=noise, odd=photo[:, :94, :126])
    path = tmp_path_factory.mktemp("resizing") / "d"
    return make_dataset(path, [episode], images={"noise": {"encoding": "png"}})


def load(folder, camera, size, **config):
    datasets = {"d": {"path": folder, "val_split": "train"}}
    return trackway.load(
        {"datasets": datasets, "images": {camera: size}, "batch_size": 3, **config}
    )


def in_order(batch, camera):
    return np.float32(batch["observation"]["image"][camera])[batch["step_id"].argsort(), 0]


@pytest.mark.parametrize(
    ("camera", "size", "config", "reduction"),
    [
        ("photo", [12, 16], {}, 8),
        ("photo", [12, 17], {}, 4),
        ("photo", [48, 48], {}, 2),
        ("photo", [49, 8], {}, 1),
        ("photo", [24, 24], {"augment": {"scale_range": [0.9, 1]}}, 2),
        ("photo", [24, 24], {"augment": {"aspect_ratio_range": [1, 1.2]}}, 2),
        ("photo", [24, 24], {"augment": {"aspect_ratio_range": [0.8, 1]}}, 4),
        ("photo", [24, 24], {"resize": "area"}, 2),
        ("photo", [12, 16], {"reduced_decoding": False}, 1),
        ("odd", [8, 8], {}, 2),
        ("noise", [12, 16], {}, 1),
    ],
)
def test_the_reduction_leaves_the_smallest_crop_enough_pixels(
    folder, camera, size, config, reduction
):
    layout = load(folder, camera, size, **config).structure.layouts["d"]
    assert layout.cameras[camera].reduction == reduction


@pytest.mark.parametrize("feed", ["indexed", "stream"])
@pytest.mark.parametrize("reduction", [2, 4, 8])
def test_reduced_frames_are_those_of_pillows_draft_mode(folder, feed, reduction):
    size = [side // reduction for side in SIZE]
    batch = next(load(folder, "photo", size, feed=feed).validation("d"))
    jpegs = read_episodes(folder, decode_images=False)[0]["observation/photo"]
    for pixels, jpeg in zip(in_order(batch, "photo"), jpegs, strict=True):
        image = Image.open(io.BytesIO(jpeg))
        image.draft("RGB", tuple(size[::-1]))
        np.testing.assert_array_equal(pixels, image)


def test_reduced_frames_are_the_same_from_the_cache_and_beside_a_larger_view(folder):
    config = {
        "datasets": {"d": {"path": folder, "images": {"small": "photo", "large": "photo"}}},
        "images": {"small": [16, 16], "large": [64, 64]},
        "augment": {"scale_range": [0.7, 1]},
        "batch_size": 8,
    }
    plain, cached = trackway.load(config), trackway.load(config | {"image_cache_bytes": 1 << 20})
    assert_same([cached.batch(0), cached.batch(1)], [plain.batch(0), plain.batch(1)])


def test_the_stream_feed_reduces_each_dataset_of_a_mixture_by_its_own_factor(folder):
    datasets = {name: {"path": folder, "images": {"cam": name}} for name in ("photo", "noise")}
    config = {"datasets": datasets, "images": {"cam": [20, 20]}, "batch_size": 4}
    data, batch = trackway.load(config), next(trackway.load(config | {"feed": "stream"}).batches())
    for row, frame in enumerate(np.float32(batch["observation"]["image"]["cam"])):
        sample = data.sample(data.names[batch["dataset_id"][row]], 0, batch["step_id"][row])
        assert np.abs(frame - sample["observation"]["image"]["cam"][0]).max() <= 2


def test_area_weighs_each_pixel_by_its_overlap_and_interpolates_an_axis_that_grows():
    frame = np.uint8([[0, 30, 90], [40, 70, 130]])[..., None].repeat(3, axis=2)
    out = np.empty((4, 2, 3), np.uint8)
    frames.crop_into(out, frame, (2, 3, 0, 0), method="area")
    assert out[..., 0].tolist() == [[10, 70], [20, 80], [40, 100], [50, 110]]


def test_area_is_opencvs_and_writes_nothing_beside_its_output():
    rng = np.random.default_rng(0)
    for _ in range(200):
        size = rng.integers(2, 60, 2)
        frame = rng.integers(0, 256, (*size, 3), np.uint8)
        height, width = rng.integers(2, size + 1).tolist()
        top, left = rng.integers(0, size - (height, width) + 1).tolist()
        padded = np.full((3, *rng.integers(1, (height, width)), 3), 7, np.uint8)
        frames.crop_into(padded[1], frame, (height, width, top, left), method="area")
        region = np.float32(frame[top : top + height, left : left + width])
        expected = cv2.resize(region, padded.shape[2:0:-1], interpolation=cv2.INTER_AREA)
        assert np.abs(padded[1] - expected).max() < 0.51 and (padded[[0, 2]] == 7).all()


@pytest.mark.parametrize("feed", ["indexed", "stream"])
@pytest.mark.parametrize("size", [[13, 23], [47, 5], [1, 1]])
def test_area_is_tensorflows_area_resize_of_the_crop(folder, feed, size):
    import tensorflow as tf

    config = {"resize": "area", "feed": feed, "augment": {"scale_range": [0.5, 0.5]}}
    batch = next(load(folder, "noise", size, **config).validation("d"))
    crop = read_episodes(folder)[0]["observation/noise"][:, 24:72, 32:96]
    expected = tf.image.resize(crop, size, "area")
    np.testing.assert_allclose(in_order(batch, "noise"), expected, atol=0.51)


@pytest.mark.long
@pytest.mark.parametrize("feed", ["indexed", "stream"])
@pytest.mark.parametrize(("camera", "size"), [("noise", [100, 21]), ("photo", [9, 9])])
def test_area_on_the_accelerator_is_area_on_the_host(folder, feed, camera, size):
    crop = {"scale_range": [0.5, 0.9]}
    host, deferred = (
        next(load(folder, camera, size, resize="area", feed=feed, augment=augment).batches())
        for augment in (crop, crop | {"on_device": True})
    )
    device = augment_batch(deferred, {camera: size})
    np.testing.assert_allclose(in_order(device, camera), in_order(host, camera), atol=0.51)


@pytest.mark.parametrize(
    ("camera", "resize", "tolerance"), [("noise", "area", 0), ("photo", "bilinear", 2)]
)
def test_a_processor_resizes_as_its_loader_did(folder, tmp_path, camera, resize, tolerance):
    data = load(folder, camera, [20, 20], resize=resize, augment={"scale_range": [0.9, 1]})
    data.save_processor(tmp_path)
    frame = frames.decode(data.train["d"].source.frames(f"observation/{camera}", *[[0]] * 2)[0])
    seen = trackway.load_processor(tmp_path).preprocess({"state": np.zeros(3), camera: frame})
    difference = seen["image"][camera][0] - in_order(data.sample("d", 0, 0), camera)[0]
    assert np.abs(difference).mean() <= tolerance


@pytest.mark.long
def test_a_checkpoint_keeps_its_resize_and_an_older_run_keeps_its_full_size_decoding(
    folder, tmp_path
):
    def camera_of(spec):
        return spec["structure"]["layouts"]["d"]["cameras"]["photo"]

    data = {"images": {"photo": [12, 12]}, "resize": "area"}
    train(tmp_path, {"d": folder}, data, steps=1)
    policy = trackway.load_policy(tmp_path)
    raw, batch = load(folder, "photo", [12, 12], resize="area").example("d")
    policy.observe({key.removeprefix("observation/"): value for key, value in raw.items()})
    assert_same(policy.network_input()["observation"], batch["observation"])

    checkpoint = tmp_path / "checkpoints/1"
    saved = json.loads((checkpoint / "policy.json").read_text())
    assert (saved["spec"].pop("resize"), camera_of(saved["spec"]).pop("reduction")) == ("area", 4)
    saved["spec_fingerprint"] = fingerprint(saved["spec"])
    (checkpoint / "policy.json").write_text(json.dumps(saved))
    (checkpoint / "checksums.json").unlink()
    assert trackway.load_processor(tmp_path).spec.resize == "bilinear"
    train(tmp_path, {"d": folder}, data, steps=2)
    resumed = json.loads((tmp_path / "checkpoints/2/policy.json").read_text())
    assert camera_of(resumed["spec"])["reduction"] == 1
