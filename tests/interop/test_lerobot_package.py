"""The real `lerobot` package reads our exports, and trains on them. Run it with `make interop-lerobot`."""

import ctypes.util
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.export.exporting import EDITS, FRAMES, ROWS, arm_dataset, export, three_parts

FRONT, GRID = "observation.images.front", "observation.images.wrist.grid"
DECODERS = ["pyav", *["torchcodec"] * bool(ctypes.util.find_library("avutil"))]
FPS = 30000 / 1001
TASKS = ["öffne <b>"] * 3 + ["lift 0"] * 2 + ["reach"] * 3 + ["lift 1"] * 6
TASKS += ["reach"] * 3 + ["lift 0"] * 7


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lerobot")
    arm = arm_dataset(folder)
    for name, settings in {
        "images": {},
        "video": {"video": True, "fps": FPS},
        # lerobot cannot merge tensors of several axes, whoever wrote them.
        "colour": {"exclude": "*depth,wrist,skin"},
    }.items():
        export(arm, folder / name, "lerobot", EDITS, shard_bytes=three_parts(arm), **settings)
    images, video, colour = ({"root": str(folder / n)} for n in ("images", "video", "colour"))
    windows = {"delta_timestamps": {"action": [0, 1 / FPS, 2 / FPS], FRONT: [-1 / FPS, 0]}}
    request = {
        "images": images,
        "some": images | {"episodes": [1, 3]},
        "merged": colour | {"merge": True},
        "act": colour | {"policy": "act"},
        "diffusion": colour | {"policy": "diffusion"},
        **{name: video | windows | {"video_backend": name} for name in DECODERS},
    }
    script, saved = Path(__file__).with_name("read_with_lerobot.py"), folder / "answers.json"
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "cache")}
    result = subprocess.run(
        [os.environ["LEROBOT_PYTHON"], script, json.dumps(request), saved],
        cwd=folder,
        env=os.environ | offline,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return json.loads(saved.read_text())


def pixels(item):
    return np.moveaxis(np.array(item), -3, -1) * 255


def test_lerobot_gives_each_row_with_its_frames_and_its_task(answers):
    items = answers["images"]["items"]
    assert [item["task"] for item in items] == TASKS
    assert [row for row, item in enumerate(items) if item["next.done"]] == [4, 23]
    for row, (item, (e, t)) in enumerate(zip(items, ROWS, strict=True)):
        assert item["index"] == row and item["action"] == [e, -t - 1]
        assert item["observation.state"] == pytest.approx([e, t], abs=1e-6)
        assert item["observation.count"] == t * 10**17
        assert item["source.observation.mode"] == f"mode {t}"
        frame = FRAMES[e + t]
        np.testing.assert_array_equal(item["observation.skin"], frame[:4, :4])
        np.testing.assert_allclose(pixels(item[GRID]), frame[:9, :7], atol=1e-4)
        assert np.abs(pixels(item[FRONT]) - frame).mean() < 3
        assert (np.array(item["observation.images.depth"]) == 100 * t).all()
        np.testing.assert_allclose(item["observation.images.far_depth"][0], frame[..., 0] / 7, 1e-6)


def test_lerobot_selects_episodes_and_merges_exports(answers):
    actions = [[e, -t - 1] for e, t in ROWS]
    assert [item["action"] for item in answers["some"]["items"]] == actions[3:5] + actions[14:]
    merged = answers["merged"]["items"]
    assert [item["action"] for item in merged] == 2 * actions
    assert [item["task"] for item in merged] == 2 * TASKS


def test_lerobots_statistics_are_those_of_the_rows_that_it_gives(answers):
    items, stats = answers["images"]["items"], answers["images"]["stats"]
    for key in ("action", "observation.state", FRONT):
        values = np.array([item[key] for item in items])
        axes, shape = ((0, 2, 3), (3, 1, 1)) if key == FRONT else (0, (2,))
        expected = {name: getattr(values, name)(axes) for name in ("mean", "std", "min", "max")}
        expected |= {f"q{n:02}": np.quantile(values, n / 100, axes) for n in (1, 50, 99)}
        for name, value in expected.items():
            # OpenCV and Pillow round JPEG's colours differently.
            atol = 0.01 if key == FRONT else 1e-6
            np.testing.assert_allclose(stats[key][name], value.reshape(shape), 0, atol, strict=True)


@pytest.mark.parametrize("decoder", ["pyav", "torchcodec"])
def test_lerobot_finds_windows_of_video_frames_and_actions(answers, decoder):
    if decoder not in DECODERS:
        pytest.skip("torchcodec needs FFmpeg's shared libraries")
    for item, (e, t) in zip(answers[decoder]["items"], ROWS, strict=True):
        kept = [step for episode, step in ROWS if episode == e]
        ahead = [min(t + n, kept[-1]) for n in range(3)]
        assert item["action"] == [[e, -step - 1] for step in ahead]
        assert item["action_is_pad"] == [t + n > kept[-1] for n in range(3)]
        for shown, step in zip(pixels(item[FRONT]), (max(t - 1, kept[0]), t), strict=True):
            errors = np.abs(shown - FRAMES).mean(axis=(1, 2, 3))
            assert errors.argmin() == e + step and errors.min() < 8
        assert np.abs(pixels(item[GRID]) - FRAMES[e + t, :9, :7]).mean() < 8


def test_lerobots_policies_take_a_training_step(answers):
    features = answers["images"]["features"]
    assert features["action"] == ["ACTION", [2]] and features[FRONT] == ["VISUAL", [3, 32, 48]]
    assert features["observation.state"] == ["STATE", [2]]
    assert np.isfinite([answers["act"]["loss"], answers["diffusion"]["loss"]]).all()
    normalised = np.array(answers["act"]["action"])[:, 0]
    np.testing.assert_allclose([normalised.mean(0), normalised.std(0)], [[0, 0], [1, 1]], atol=1e-4)
