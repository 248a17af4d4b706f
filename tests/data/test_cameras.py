import colorsys
import gc
import tracemalloc

import cv2
import numpy as np
import pytest

import trackway
from tests.support import assert_same, demo, make_dataset, smooth_frames, solid
from trackway.data.images import frames
from trackway.data.images.cache import FrameCache
from trackway.policies.augment import augment_batch
from trackway.trees import map_leaves

COLOUR = {
    "brightness": 0.1,
    "contrast_range": [0.8, 1.2],
    "saturation_range": [0.8, 1.2],
    "hue": 0.05,
}
CROP = {"scale_range": [0.5, 0.9], "aspect_ratio_range": [0.8, 1.25]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`grid` shows each pixel's own row and column. Only `moving` changes from step to step."""
    y, x = np.mgrid[:100, :200]
    grid = np.tile(np.uint8(np.stack([y, x, 0 * x], axis=-1)), (6, 1, 1, 1))
    episodes = [
        demo(6, n, grid=grid, flat=solid((150, 100, 100), 6), moving=smooth_frames(6, seed=n))
        for n in range(4)
    ]
    return make_dataset(
        tmp_path_factory.mktemp("cameras") / "d",
        episodes,
        images={"*": {"encoding": "png"}},
        val_fraction=0.3,
    )


def load(folder, camera, size, **config):
    return trackway.load(
        {"datasets": {"d": {"path": folder}}, "images": {camera: size}, "batch_size": 64, **config}
    )


@pytest.fixture
def decoded(monkeypatch):
    shapes, decode = [], frames.decode
    monkeypatch.setattr(
        frames, "decode", lambda *data: shapes.append(decode(*data).shape) or decode(*data)
    )
    return shapes


def test_only_the_named_camera_and_the_drawn_frames_are_decoded(folder, decoded):
    assert (
        "image" not in trackway.load({"datasets": {"d": {"path": folder}}}).batch(0)["observation"]
    )
    batch = load(folder, "moving", [48, 64], batch_size=5).batch(0)
    assert decoded == [(48, 64, 3)] * 5
    for row, (episode, step) in enumerate(zip(batch["episode_id"], batch["step_id"], strict=True)):
        np.testing.assert_array_equal(
            batch["observation"]["image"]["moving"][row, 0], smooth_frames(6, seed=episode)[step]
        )


def test_crops_cover_their_range_and_validation_takes_the_centre(folder):
    data = load(folder, "grid", [200, 400], augment={"scale_range": [0.5, 0.9]})
    frames = data.batch(0)["observation"]["image"]["grid"][:, 0].astype(int)
    first, last = frames[:, 0, 0, :2], frames[:, -1, -1, :2]
    scales = (last - first + 1) / [100, 200]
    np.testing.assert_allclose(scales[:, 0], scales[:, 1], atol=0.011)
    assert 0.5 <= scales.min() < 0.55 and 0.85 < scales.max() <= 0.9
    assert first[:, 1].min() < 5 and last[:, 1].max() > 195
    centre = next(data.validation("d"))["observation"]["image"]["grid"][:, 0]
    assert (centre[:, 0, 0, :2] == [15, 30]).all() and (centre[:, -1, -1, :2] == [84, 169]).all()


@pytest.mark.parametrize(
    ("setting", "measure", "low", "high"),
    [
        ({"brightness": 0.2}, lambda r, g, b: (r - 150) / 255, -0.2, 0.2),
        ({"contrast_range": [0.5, 2]}, lambda r, g, b: (127.5 - g) / 27.5, 0.5, 2),
        ({"saturation_range": [0, 2]}, lambda r, g, b: (r - g) / 50, 0, 2),
        ({"hue": 0.25}, lambda *rgb: (colorsys.rgb_to_hsv(*rgb)[0] + 0.5) % 1 - 0.5, -0.25, 0.25),
    ],
)
def test_each_colour_change_spans_its_range(folder, setting, measure, low, high):
    pixels = load(folder, "flat", [2, 2], augment=setting, batch_size=512).batch(0)["observation"][
        "image"
    ]["flat"]
    values = [measure(*pixel) for pixel in pixels[:, 0, 0, 0].astype(float)]
    assert (min(values), max(values)) == pytest.approx((low, high), abs=0.03 * (high - low))


@pytest.mark.parametrize("aligned", [True, False])
def test_one_draw_is_shared_across_a_history_and_an_aligned_goal(folder, aligned):
    batch = load(
        folder, "grid", [16, 16], n_obs=3, augment=CROP | COLOUR, goal={"aligned": aligned}
    ).batch(0)
    frames = batch["observation"]["image"]["grid"]
    assert (frames == frames[:, :1]).all() and len(np.unique(frames, axis=0)) == 64
    assert (batch["goal"]["image"]["grid"] == frames[:, 0]).all() == aligned


def test_augmentation_is_the_same_on_any_number_of_processes(folder):
    data = load(folder, "moving", [16, 16], augment=CROP | COLOUR, transitions=True)
    assert_same(
        map_leaves(lambda *p: np.concatenate(p), *(data.batch(5, n, 4) for n in range(4))),
        data.batch(5),
    )


@pytest.mark.long
def test_the_accelerator_augments_as_the_host_does(folder):
    config = {"n_obs": 2, "goal": {}, "transitions": True}
    host = load(folder, "moving", [32, 40], augment=CROP | COLOUR, **config).batch(3)
    deferred = load(
        folder, "moving", [32, 40], augment=CROP | COLOUR | {"on_device": True}, **config
    ).batch(3)
    assert deferred["observation"]["image"]["moving"].shape == (64, 2, 48, 64, 3)
    device = augment_batch(deferred, {"moving": [32, 40]})
    for part in ("observation", "goal", "next_observation"):
        assert np.abs(device[part]["image"]["moving"] - host[part]["image"]["moving"]).max() < 2.5


def test_the_decoded_cache_is_off_by_default_and_keeps_to_its_budget(folder, decoded):
    frame_bytes, batches, repeats = 48 * 64 * 3, [], []
    for budget in (0, 10 * frame_bytes, 100 * frame_bytes):
        data = load(folder, "moving", [16, 16], augment=CROP | COLOUR, image_cache_bytes=budget)
        data = load(
            folder,
            "moving",
            [16, 16],
            augment=CROP | COLOUR,
            image_cache_bytes=budget,
            batch_size=data.sizes["d"],
        )
        data.batch(0)
        decoded.clear()
        batches.append(data.batch(1))
        repeats.append(data.sizes["d"] - len(decoded))
    assert repeats[0] == 0 < repeats[1] <= 9 and repeats[2] == data.sizes["d"]
    assert_same(batches[1:], batches[:2])


def hit_rate(cache, keys, frame):
    hits = 0
    for key in keys:
        if cache.get(key) is None:
            cache.offer(key, frame)
        else:
            hits += 1
    return hits / len(keys)


def test_a_full_frame_cache_evicts_what_is_no_longer_read_and_stays_within_its_limit():
    cache, frame = FrameCache(105_000), np.zeros(10_000, np.uint8)
    hit_rate(cache, range(50), frame)
    hit_rate(cache, [*range(100, 108)] * 30, frame)
    assert hit_rate(cache, range(100, 108), frame) == 1
    cache.offer("too large", np.zeros(105_000, np.uint8))
    assert sum(cache.get(key) is not None for key in range(108)) == 10
    cache.offer("large", np.zeros(100_000, np.uint8))
    assert [key for key in (*range(108), "large") if cache.get(key) is not None] == ["large"]


def test_a_frame_cache_of_half_the_data_serves_nearly_half_of_each_epoch():
    cache, frame = FrameCache(500 * 10_400), np.zeros(10_000, np.uint8)
    epochs = [np.random.default_rng(epoch).permutation(1000).tolist() for epoch in range(4)]
    assert min([hit_rate(cache, keys, frame) for keys in epochs][1:]) > 0.45


@pytest.mark.long
def test_memory_is_flat_over_passes_and_reopened_validation(folder):
    import psutil

    process = psutil.Process()
    datasets = {f"d{number}": {"path": folder} for number in range(8)}
    data = trackway.load(
        {
            "datasets": datasets,
            "images": {"moving": [32, 32]},
            "augment": CROP | COLOUR,
            "batch_size": 16,
        }
    )
    steps_per_pass = sum(data.sizes.values()) // 16

    def work(first, passes):
        for number in range(first, first + passes):
            for step in range(steps_per_pass):
                data.batch(number * steps_per_pass + step)
            for name in ("d0", f"d{number % 8}"):
                assert list(data.validation(name))
        gc.collect()
        return process.memory_info().rss, process.num_fds(), tracemalloc.get_traced_memory()[0]

    work(0, 8)
    tracemalloc.start()
    resident, files, held = work(8, 2)
    resident_after, files_after, held_after = work(10, 50)
    tracemalloc.stop()
    assert resident_after < 1.05 * resident and files_after <= files
    assert held_after - held < 16 * 32 * 32 * 3 * 4  # four batches, out of hundreds


def test_crop_and_resize_is_within_two_levels_of_opencv_in_floats():
    rng = np.random.default_rng(0)
    for _ in range(300):
        size = rng.integers(1, 90, 2)
        frame = rng.integers(0, 256, (*size, 3), np.uint8)
        height, width = rng.integers(1, size + 1).tolist()
        top, left = rng.integers(0, size - (height, width) + 1).tolist()
        padded = np.full(
            (
                3,
                *np.maximum(1, rng.choice([1, 0.3, 0.95, 1.1, 4], 2) * (height, width)).astype(int),
                3,
            ),
            7,
            np.uint8,
        )
        frames.crop_into(padded[1], frame, (height, width, top, left))
        region = np.float32(frame[top : top + height, left : left + width])
        assert np.abs(padded[1] - cv2.resize(region, padded.shape[2:0:-1])).max() < 2
        assert (padded[[0, 2]] == 7).all()


def test_a_batch_is_never_overwritten_while_any_part_of_it_is_held(folder):
    data = load(folder, "moving", [16, 16], augment=CROP)
    view = data.batch(0)["observation"]["image"]["moving"][3, 0, :2]
    before = view.copy()
    addresses = {
        data.batch(step)["observation"]["image"]["moving"].ctypes.data for step in range(1, 9)
    }
    np.testing.assert_array_equal(view, before)
    assert len(addresses) <= 2


def test_whole_jpegs_of_two_sizes_are_delivered_at_the_larger(tmp_path):
    frames = {"small": smooth_frames(2, (36, 48)), "large": smooth_frames(2, (48, 64))}
    datasets = {
        name: {"path": make_dataset(tmp_path / name, [demo(2, cam=f)])}
        for name, f in frames.items()
    }
    config = {"datasets": datasets, "batch_size": 4, "n_obs": 2}
    whole = trackway.load(
        config | {"images": {"cam": [32, 32]}, "augment": {"on_device": True}}
    ).batch(0)
    assert_same(
        whole["observation"]["image"],
        trackway.load(config | {"images": {"cam": [48, 64]}}).batch(0)["observation"]["image"],
    )
