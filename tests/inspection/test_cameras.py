"""The checks of one episode's frames."""

import cv2
import numpy as np
import pytest

from tests.support import smooth_frames
from trackway.data.storage.schema import Field
from trackway.inspection.cameras import check_camera

MOVING = np.linspace(0, 1, 60)[:, None]


@pytest.fixture(scope="module")
def frames():
    return [cv2.imencode(".jpg", frame)[1] for frame in smooth_frames(60)]


def seen(frames, state=MOVING):
    field = Field((48, 64, 3), "uint8", "jpeg")
    return [(own.kind, own.step) for own in check_camera("wrist", field, frames, state)]


def test_a_camera_is_frozen_only_while_the_state_moves(frames):
    held = [*frames[:20], *[frames[20]] * 15, *frames[35:]]
    assert seen(held) == [("frozen_camera", 20)]
    assert seen(held, np.where(np.arange(60)[:, None] < 40, 0.0, 1.0)) == []


def test_a_camera_that_is_slower_than_the_steps_is_not_frozen(frames):
    assert seen([frames[step // 10] for step in range(60)]) == []


def test_one_broken_or_noisily_black_frame_is_found_at_any_step(frames):
    dark = np.random.default_rng(0).integers(0, 10, (48, 64, 3), np.uint8)
    for kind, frame in (
        ("bad_frame", frames[7][:-20]),
        ("bad_frame", np.zeros_like(frames[7])),
        ("black_camera", cv2.imencode(".jpg", dark, [cv2.IMWRITE_JPEG_QUALITY, 100])[1]),
    ):
        assert seen([*frames[:7], frame, *frames[8:]]) == [(kind, 7)]
    assert seen([*frames[:7], np.pad(frames[7], (0, 9)), *frames[8:]]) == []
