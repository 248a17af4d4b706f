import io
import tracemalloc

import cv2
import h5py
import numpy as np
import pytest
from PIL import Image

import trackway
from pipelines.conversion.settings import Settings
from pipelines.conversion.steps import Steps
from pipelines.sources import Episode, Numbers
from tests.support import (
    convert,
    demo,
    make_dataset,
    read_episodes,
    smooth_frames,
    solid,
    write_demos,
)
from tests.support.aloha import write_aloha
from trackway import TrackwayError
from trackway.config import parse
from trackway.data.storage.schema import Schema

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)


def corners(frame):
    picked = frame[[4, 4, -5, -5], [4, -5, 4, -5]]
    return [tuple(255 * (int(value) > 127) for value in pixel) for pixel in picked]


def test_png_is_lossless_and_jpeg_quality_matters(tmp_path):
    frames = smooth_frames(3)
    errors = []
    for name, settings in {"png": {"encoding": "png"}, "high": {}, "low": {"quality": 10}}.items():
        [stored] = read_episodes(
            make_dataset(tmp_path / name, [demo(3, cam=frames)], images={"cam": settings})
        )
        errors.append(np.abs(stored["observation/cam"].astype(int) - frames).mean())
    assert errors[0] == 0 < errors[1] < 3 < errors[2]


def test_depth_stays_lossless_whatever_the_settings(tmp_path):
    rng = np.random.default_rng(0)
    depths = {
        "metres": rng.random((2, 32, 40, 1), np.float32),
        "millimetres": rng.integers(0, 65536, (2, 32, 40), np.uint16),
    }
    settings = {"*": {"encoding": "jpeg", "quality": 5}}
    [stored] = read_episodes(make_dataset(tmp_path / "d", [demo(2, **depths)], images=settings))
    for name, depth in depths.items():
        np.testing.assert_array_equal(stored[f"observation/{name}"].squeeze(), depth.squeeze())
    [small] = read_episodes(
        make_dataset(tmp_path / "e", [demo(2, **depths)], images={"*": {"size": [16, 16]}})
    )
    assert np.isin(small["observation/metres"], depths["metres"]).all()


@pytest.mark.parametrize(
    ("flip", "expected"),
    [
        ("none", [RED, GREEN, BLUE, WHITE]),
        ("vertical", [BLUE, WHITE, RED, GREEN]),
        ("horizontal", [GREEN, RED, WHITE, BLUE]),
        ("rotate_180", [WHITE, BLUE, GREEN, RED]),
    ],
)
def test_flips_are_distinct_recorded_and_applied_once(tmp_path, flip, expected):
    top, bottom = (
        np.concatenate([solid(a), solid(b)], axis=2) for a, b in ((RED, GREEN), (BLUE, WHITE))
    )
    raw = write_demos(tmp_path / "raw.h5", [demo(4, cam=np.concatenate([top, bottom], axis=1))])
    for _ in range(2):
        manifest = convert(
            raw, tmp_path / "d", images={"*": {"flip": flip}, "cam": {"size": [32, 48]}}
        )
    assert manifest["settings"]["images"]["*"]["flip"] == flip
    frame = read_episodes(tmp_path / "d")[0]["observation/cam"][0]
    assert (frame.shape, corners(frame)) == ((32, 48, 3), expected)
    data = trackway.load(
        {"datasets": {"d": {"path": tmp_path / "d"}}, "images": {"cam": [32, 32]}, "batch_size": 1}
    )
    assert corners(data.batch(0)["observation"]["image"]["cam"][0, 0]) == expected


def test_jpegs_are_copied_when_nothing_changes_them(tmp_path):
    jpegs = write_aloha(tmp_path / "raw/episode_0.hdf5", smooth_frames(3), "rgb")
    convert(
        tmp_path / "raw", tmp_path / "same", images={"*": {"color_order": "rgb", "size": [48, 64]}}
    )
    assert (
        read_episodes(tmp_path / "same", decode_images=False)[0]["observation/top"].tolist()
        == jpegs
    )
    convert(
        tmp_path / "raw", tmp_path / "small", images={"*": {"color_order": "rgb", "size": [24, 32]}}
    )
    resized = read_episodes(tmp_path / "small", decode_images=False)[0]["observation/top"]
    expected = cv2.resize(smooth_frames(3)[0], (32, 24), interpolation=cv2.INTER_AREA)
    assert np.abs(np.asarray(Image.open(io.BytesIO(resized[0])), int) - expected).mean() < 5


def test_float_and_channel_first_frames(tmp_path):
    frames = smooth_frames(2)
    cameras = {
        "whole": np.float32(frames),
        "first": frames.transpose(0, 3, 1, 2),
        "unit": np.float32(frames / 255),
    }
    with pytest.raises(TrackwayError, match=r"obs/unit.*float_max"):
        make_dataset(tmp_path / "d", [demo(2, **cameras)])
    settings = {"*": {"encoding": "png"}, "unit": {"float_max": 1}}
    [stored] = read_episodes(make_dataset(tmp_path / "d", [demo(2, **cameras)], images=settings))
    for name in cameras:
        np.testing.assert_array_equal(stored[f"observation/{name}"], frames)


def test_a_misspelt_camera_is_refused(tmp_path):
    with pytest.raises(TrackwayError, match=r"'wirst'.*wrist"):
        make_dataset(
            tmp_path / "d", [demo(4, wrist=solid(RED))], images={"wirst": {"size": [8, 8]}}
        )


@pytest.mark.long
def test_memory_follows_neither_the_episodes_nor_their_raw_size(tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.sources.doubles._linked", lambda *_: [])  # Read every link.
    frames = solid(RED, steps=200, size=(256, 256))
    write_demos(tmp_path / "first.h5", [demo(200, cam=frames)])
    convert(tmp_path / "first.h5", tmp_path / "warm-up")
    peaks = []
    for count in (10, 100):
        raw = tmp_path / f"raw{count}"
        raw.mkdir()
        for number in range(count):
            (raw / f"{number}.h5").symlink_to(tmp_path / "first.h5")
        tracemalloc.start()
        convert(raw, tmp_path / f"out{count}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0] < frames.nbytes / 2


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}, {"chunks": (2, 80, 80, 3)}])
def test_frames_are_the_same_however_hdf5_stores_them(tmp_path, storage):
    frames = smooth_frames(5, (80, 80))
    with h5py.File(tmp_path / "raw.h5", "w", userblock_size=1024) as file:
        file["data/demo_0/actions"] = np.zeros((4, 1))
        file.create_dataset("data/demo_0/obs/cam", data=frames[:4], **storage)
        file.create_dataset("data/demo_0/next_obs/cam", data=frames[1:], **storage)
    convert(tmp_path / "raw.h5", tmp_path / "d", images={"cam": {"encoding": "png"}})
    np.testing.assert_array_equal(read_episodes(tmp_path / "d")[0]["observation/cam"], frames)


def test_a_small_grid_of_codes_is_kept_exactly(tmp_path):
    grid = np.random.default_rng(0).integers(0, 10, (3, 7, 7, 3), np.uint8)
    [stored] = read_episodes(make_dataset(tmp_path / "d", [demo(3, grid=grid)]))
    np.testing.assert_array_equal(stored["observation/grid"], grid)


def steps_of(observation, **settings):
    return Steps(Episode(observation), parse(Settings, settings), False)


def encoded_columns(file, images):
    width = max(map(len, images)) + 5
    yield file.create_dataset("fixed", data=np.array(images))
    yield file.create_dataset("opaque", data=np.array(images, f"S{width}").view(f"V{width}"))
    for fill in (b"\0", b"\xff"):
        rows = [np.frombuffer(image.ljust(width, fill), np.uint8) for image in images]
        yield file.create_dataset(f"padded {fill[0]}", data=rows)
    ragged = file.create_dataset("ragged", (len(images),), h5py.vlen_dtype(np.uint8))
    for row, image in enumerate(images):
        ragged[row] = np.frombuffer(image, np.uint8)
    yield from (ragged, images, np.array(images, object)[:, None])
    yield np.array([{"bytes": image, "path": None} for image in images])


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_encoded_frames_are_a_camera_in_any_kind_of_column(tmp_path, suffix):
    images = [cv2.imencode(suffix, frame)[1].tobytes() for frame in smooth_frames(3)]
    with h5py.File(tmp_path / "raw.h5", "w") as file:
        for column in encoded_columns(file, images):
            steps = steps_of({"head": column})
            assert steps.fields["observation/head"].shape == (48, 64, 3)
            assert steps.columns["observation/head"] == images
            assert "--color-order" in steps.warnings[0]
    assert not steps_of({"head": images}, images={"*": {"color_order": "rgb"}}).warnings
    for damaged, cause in ((images[0][:-40], "cut short"), (b"", "no sound")):
        with pytest.raises(TrackwayError, match=cause):
            steps_of({"head": [damaged, images[1]]})


def test_text_and_rows_of_bytes_are_no_camera():
    steps = steps_of({"note": [b"left", b""], "ram": np.full((2, 128), 255, np.uint8)})
    assert [str(steps.fields[f"observation/{k}"]) for k in ("note", "ram")] == [
        "string[]",
        "uint8[128]",
    ]


def test_a_grid_that_is_guessed_to_be_depth_is_reported_and_can_be_numbers(tmp_path):
    grid = np.random.default_rng(0).random((2, 32, 32), np.float32)
    steps = steps_of({"pad": grid, "depth": grid, "tactile": grid, "declared": Numbers(grid)})
    assert [key[12:] for key, f in steps.fields.items() if f.is_image] == ["pad", "depth"]
    [warning] = steps.warnings
    assert "--config.images.pad.encoding=numbers" in warning
    path = make_dataset(
        tmp_path / "d", [demo(2, pad=grid)], images={"pad": {"encoding": "numbers"}}
    )
    config = {"datasets": {"d": {"path": path}}, "state": ["pad"], "normalize": "none"}
    state = trackway.load(config | {"batch_size": 1}).batch(0)["observation"]["state"][0, 0]
    assert state.tolist() in grid.reshape(2, -1).tolist()


def test_a_grid_stays_a_camera_in_a_dataset_that_has_it_as_one():
    grid = np.ones((2, 32, 32), np.float32)
    before = steps_of({"tactile": grid, "top": solid(RED, 2)}, images={"tactile": {}})
    steps = steps_of({"tactile": grid, "top": solid(RED, 2)})
    steps.leave_out_additions(Schema(before.fields, {}), ())
    assert (steps.fields, steps.digest) == (before.fields, before.digest)
