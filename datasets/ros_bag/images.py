"""`Image` and `CompressedImage` messages as frames: RGB or depth arrays, or JPEG or PNG bytes."""

import re
import struct
from typing import Any

import cv2
import numpy as np

from pipelines.sources import BadSource
from pipelines.sources.encoded import JPEG, JPEG_END, PNG, decode_unchanged

RAW, COMPRESSED = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"

_DEPTH_HEADER = struct.Struct("<4xff")
# OpenCV names a Bayer pattern from its second row and column, and ROS from its first.
_BAYER = {
    "rggb": cv2.COLOR_BayerBG2RGB,
    "bggr": cv2.COLOR_BayerRG2RGB,
    "gbrg": cv2.COLOR_BayerGR2RGB,
    "grbg": cv2.COLOR_BayerGB2RGB,
}
# The type of a value, the values in a pixel, and the conversion to RGB.
_ENCODINGS: dict[str, tuple[str, int, int | None]] = {
    "rgb8": ("u1", 3, None),
    "rgb16": ("u2", 3, None),
    "bgr16": ("u2", 3, cv2.COLOR_BGR2RGB),
    "rgba8": ("u1", 4, cv2.COLOR_RGBA2RGB),
    "rgba16": ("u2", 4, cv2.COLOR_RGBA2RGB),
    "bgra16": ("u2", 4, cv2.COLOR_BGRA2RGB),
    "32fc1": ("f4", 1, None),
    **dict.fromkeys(("bgr8", "8uc3"), ("u1", 3, cv2.COLOR_BGR2RGB)),
    **dict.fromkeys(("bgra8", "8uc4"), ("u1", 4, cv2.COLOR_BGRA2RGB)),
    **dict.fromkeys(("mono8", "8uc1"), ("u1", 1, None)),
    **dict.fromkeys(("mono16", "16uc1"), ("u2", 1, None)),
    **dict.fromkeys(("yuv422", "uyvy"), ("u1", 2, cv2.COLOR_YUV2RGB_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), ("u1", 2, cv2.COLOR_YUV2RGB_YUY2)),
    "nv12": ("u1", 1, cv2.COLOR_YUV2RGB_NV12),
    "nv21": ("u1", 1, cv2.COLOR_YUV2RGB_NV21),
    **{f"bayer_{name}8": ("u1", 1, code) for name, code in _BAYER.items()},
    **{f"bayer_{name}16": ("u2", 1, code) for name, code in _BAYER.items()},
}


def frame(message: Any) -> np.ndarray | bytes:
    return _raw(message) if hasattr(message, "encoding") else _compressed(message)


def doubt(message: Any) -> str | None:
    """Why the colours may be wrong."""
    if getattr(message, "encoding", "").lower() in ("8uc3", "8uc4"):
        return f"is {message.encoding}, which states no colour order. It is read as OpenCV's BGR"
    if re.search(r"compressed rgba?8", getattr(message, "format", "")):
        return f"is '{message.format}', which some publishers write with red and blue swapped"
    return None


def _raw(message: Any) -> np.ndarray:
    encoding = message.encoding.strip().lower()
    if encoding not in _ENCODINGS:
        raise BadSource(f"Its encoding '{message.encoding}' cannot be stored. Choose another topic")
    kind, channels, conversion = _ENCODINGS[encoding]
    dtype = np.dtype(f"{'>' if message.is_bigendian else '<'}{kind}")
    height = message.height * 3 // 2 if encoding in ("nv12", "nv21") else message.height
    row_bytes = message.width * channels * dtype.itemsize
    if not 0 < row_bytes <= message.step or not 0 < height * message.step <= len(message.data):
        raise BadSource(
            f"A frame of {message.height} by {message.width} {message.encoding} has "
            f"{len(message.data)} bytes in rows of {message.step}. Repair or remove the bag"
        )
    rows = message.data[: height * message.step].reshape(height, message.step)[:, :row_bytes]
    pixels = np.ascontiguousarray(rows).view(dtype).astype(kind, copy=False)
    pixels = pixels.reshape(height, message.width, channels)
    if conversion is not None:
        pixels = cv2.cvtColor(pixels, conversion)
    if kind == "f4":  # One NaN would make every loss NaN. 0 is how 16-bit depth says "missing".
        return np.nan_to_num(pixels, nan=0, posinf=0, neginf=0)
    return _eight_bits(pixels) if kind == "u2" and pixels.shape[2] == 3 else pixels


def _compressed(message: Any) -> np.ndarray | bytes:
    data, words = message.data.tobytes(), message.format.lower().replace(";", " ").split()
    is_rvl = words[-1:] == ["rvl"]
    # The header of compressed depth may hold anything, even another format's first bytes.
    if is_rvl or data.startswith(PNG, _DEPTH_HEADER.size):
        return _depth(data, is_rvl, is_inverse="32fc1" in words)
    if data.startswith(JPEG):
        if any(word.startswith("bayer_") for word in words):
            return _demosaic(data, words[0])
        # Some cameras send their whole buffer, with whatever follows the picture.
        end = data.rfind(JPEG_END)
        return data if end < 0 else data[: end + len(JPEG_END)]
    if data.startswith(PNG):
        return _demosaic(data, words[0]) if words and words[0].startswith("bayer_") else data
    raise BadSource(
        f"A frame in the format '{message.format}' is no JPEG, PNG or compressed depth. "
        "Choose another topic, or repair the bag"
    )


def _demosaic(data: bytes, encoding: str) -> np.ndarray | bytes:
    pixels, conversion = decode_unchanged(data), _ENCODINGS.get(encoding, ("", 0, None))[2]
    if pixels.ndim == 3 or conversion is None:  # The publisher has done it.
        return data
    return _eight_bits(cv2.cvtColor(pixels, conversion))


def _eight_bits(pixels: np.ndarray) -> np.ndarray:
    return (pixels >> 8 * (pixels.itemsize - 1)).astype(np.uint8)


def _depth(data: bytes, is_rvl: bool, is_inverse: bool) -> np.ndarray:
    body = data[_DEPTH_HEADER.size :]
    pixels = _decode_rvl(body) if is_rvl else decode_unchanged(body)
    if not is_inverse:
        return pixels
    scale, shift = _DEPTH_HEADER.unpack_from(data)
    with np.errstate(divide="ignore"):
        return np.where(pixels > 0, scale / (pixels.astype(np.float32) - shift), np.float32(0))


def _decode_rvl(data: bytes) -> np.ndarray:
    """Wilson's RVL: a count of zeros, a count of other pixels, their differences, and so on."""
    width, height = struct.unpack_from("<II", data)
    words = np.frombuffer(data, "<u4", (len(data) - 8) // 4, 8)
    nibbles = (words[:, None] >> np.arange(28, -1, -4)).ravel() & 15
    # Each number is three bits to a nibble, lowest first. The fourth bit says that more follow.
    ends = np.flatnonzero(nibbles < 8) + 1
    lengths = np.diff(ends, prepend=0)
    digits = np.arange(lengths.sum()) - np.repeat(ends - lengths, lengths)
    numbers = np.add.reduceat((nibbles[: len(digits)] & 7) << 3 * digits, ends - lengths)
    runs: list[int] = []
    is_difference = np.zeros(len(numbers), bool)
    position = filled = 0
    while filled < width * height and position + 2 <= len(numbers):
        zeros, others = numbers[position : position + 2].tolist()
        runs += zeros, others
        is_difference[position + 2 : position + 2 + others] = True
        position, filled = position + 2 + others, filled + zeros + others
    if not 0 < filled == width * height <= 1 << 28 or position > len(numbers):
        raise BadSource("An RVL frame is damaged. Repair or remove the bag")
    zigzag = numbers[is_difference]
    pixels = np.zeros(filled, np.uint16)
    pixels[np.repeat(np.arange(len(runs)) % 2 == 1, runs)] = np.cumsum(
        (zigzag >> 1) ^ -(zigzag & 1)
    )
    return pixels.reshape(height, width)
