"""The fast PNG decoder equals OpenCV, and leaves to it whatever it does not know."""

import cv2
import numpy as np
import pytest

from trackway.data.images import frames, png


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, 256, shape, dtype)


@pytest.mark.parametrize("name", ["NONE", "SUB", "UP", "AVG", "PAETH"])
@pytest.mark.parametrize("size", [(1, 1), (3, 2), (200, 301)])
def test_png_of_each_filter_decodes_exactly(name, size):
    settings = [cv2.IMWRITE_PNG_FILTER, getattr(cv2, f"IMWRITE_PNG_FILTER_{name}")]
    for pixels in (noise(*size, 3), noise(*size, 3) % 4):  # The second has many ties.
        encoded = cv2.imencode(".png", pixels, [cv2.IMWRITE_PNG_COMPRESSION, 6, *settings])[1]
        np.testing.assert_array_equal(png.decode(encoded.ravel()), pixels[..., ::-1])


@pytest.mark.parametrize("pixels", [noise(4, 5), noise(4, 5, 4), noise(4, 5, 3, dtype=np.uint16)])
def test_png_of_another_kind_goes_to_opencv(pixels):
    encoded = cv2.imencode(".png", pixels)[1].ravel()
    assert png.decode(encoded) is None and frames.decode(encoded).shape == (4, 5, 3)


def test_png_that_is_damaged_never_gives_other_pixels():
    pixels = noise(6, 5, 3)
    encoded = cv2.imencode(".png", pixels)[1].ravel()
    for at in range(len(encoded)):
        flipped = encoded.copy()
        flipped[at] ^= 0x10
        for frame in map(png.decode, (flipped, encoded[:at])):
            assert frame is None or np.array_equal(frame, pixels[..., ::-1])
