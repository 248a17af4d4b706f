"""Encodes a camera's frames as they are read, so that raw video is never held in memory."""

import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from pipelines.conversion.selection import SettingMismatch
from pipelines.conversion.settings import ImageSettings, Limits
from pipelines.sources.columns import rows_per_block
from pipelines.sources.encoded import JPEG, JPEG_END, PNG, PNG_END, decode_unchanged
from pipelines.sources.reader import BadSource, Column, Frames, Numbers
from trackway.data.images import frames
from trackway.data.storage.schema import Field

DEFAULT_QUALITY = 95

_MOST_FRAMES_AT_ONCE = 32
_LEAST_PHOTOGRAPH_SIDE = 32  # Smaller "frames" are usually grids of codes.
_FLIP_CODES = {"vertical": 0, "horizontal": 1, "rotate_180": -1}
_CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}
_ENDINGS = {"jpeg": JPEG_END, "png": PNG_END}


def is_camera(column: Column) -> bool:
    """Tell images from other tensors by their shape and type."""
    if isinstance(column, Frames | Numbers):
        return isinstance(column, Frames)
    if len(column.shape) < 3:
        return False
    shape, dtype = column.shape[1:], np.dtype(column.dtype)
    if len(shape) == 3 and _is_channels_first(shape):
        shape = (*shape[1:], shape[0])
    is_depth = dtype.name in ("uint8", "uint16", "float32")
    if len(shape) == 2:
        return is_depth and min(shape) >= 32
    if len(shape) != 3 or shape[2] not in (1, 3, 4):
        return False
    if dtype == np.uint8:
        return min(shape[:2]) > 1
    return min(shape[:2]) >= 16 and (is_depth if shape[2] == 1 else dtype.kind == "f")


def _unpadded(frame: bytes) -> bytes:
    """Without the run of one byte that fills it to a column's width."""
    ending = _ENDINGS["png" if frame.startswith(PNG) else "jpeg"]
    if frame.endswith(ending) or not frame.startswith((JPEG, PNG)):
        return frame
    return frame.rstrip(frame[-1:])


def raw_blocks(column: Column, count: int, limits: Limits) -> Iterator[Sequence[Any]]:
    """The first `count` frames, a few at a time."""
    if isinstance(column, Frames):
        yield from ([frame] for frame in itertools.islice(column.read(), count))
        return
    _check_side(column.shape[1:3], limits)
    block = min(rows_per_block(column), _MOST_FRAMES_AT_ONCE)
    for start in range(0, count, block):
        yield column[start : min(count, start + block)]


class FrameEncoder:
    def __init__(self, column: Column, settings: ImageSettings, limits: Limits) -> None:
        if isinstance(column, Frames) and column.unknown_color_order and not settings.color_order:
            raise SettingMismatch(
                "Its JPEGs may have red and blue swapped. Pass --color-order bgr if stock "
                "ACT/ALOHA scripts wrote them, or --color-order rgb if a viewer shows true colours"
            )
        self._settings, self._limits = settings, limits
        self._flip = _FLIP_CODES.get(settings.flip or "none")
        self._last_jpeg: tuple[bytes, Field] | None = None  # its header, and what that says

    def encode(self, block: Sequence[Any]) -> tuple[Field, list[bytes]]:
        """Encode frames that are known to be of one shape and type."""
        field, first = self._encode_one(block[0])
        if (
            len(block) > 1
            and field == Field(block[0].shape, block[0].dtype.name, "jpeg")
            and self._flip is None
        ):
            # The usual case needs no check for each frame, which would hold the GIL.
            quality = self._settings.quality or DEFAULT_QUALITY
            is_bgr = self._settings.color_order == "bgr"
            return field, [first, *(encode_jpeg(frame, quality, is_bgr) for frame in block[1:])]
        return field, [first, *(self._encode_one(frame)[1] for frame in block[1:])]

    def _encode_one(self, frame: np.ndarray | bytes) -> tuple[Field, bytes]:
        settings, encoding = self._settings, self._settings.encoding
        if not isinstance(frame, bytes):
            return self._encode_pixels(self._pixels(np.asarray(frame)), encoding, is_bgr=False)
        frame = _unpadded(frame)
        stored = self.inspect(frame)
        unchanged = (
            settings.size in (None, stored.shape[:2])
            and encoding in (None, stored.encoding)
            and (settings.quality is None or stored.encoding == "png")
            and settings.color_order != "bgr"
            and self._flip is None
        )
        if unchanged and stored.dtype == "uint8":
            return stored, frame
        pixels = np.atleast_3d(decode_unchanged(frame))
        return self._encode_pixels(pixels, encoding or stored.encoding, is_bgr=True)

    def inspect(self, frame: bytes) -> Field:
        """Read an encoded frame's header alone. The dtype is "other" unless it can be copied."""
        # A camera's JPEGs usually share one header, and parsing it takes longer than copying them.
        last = self._last_jpeg
        if last and frame.startswith(last[0]) and frame.endswith(_ENDINGS["jpeg"]):
            return last[1]
        try:
            file = io.BytesIO(frame)
            image = Image.open(file, formats=("JPEG", "PNG", "TIFF", "WEBP", "BMP"))
        except (OSError, Image.DecompressionBombError):
            raise BadSource(
                "A frame is no sound JPEG, PNG or TIFF. Repair or remove the episode"
            ) from None
        encoding = "jpeg" if frame.startswith(JPEG) else "png"
        can_be_copied = frame.startswith((JPEG, PNG))
        if can_be_copied and not frame.endswith(_ENDINGS[encoding]):
            raise BadSource(f"A {image.format} frame is cut short. Repair or remove the episode")
        _check_side(image.size, self._limits)
        shape = (image.height, image.width, _CHANNELS.get(image.mode, 0))
        field = Field(shape, "uint8" if shape[2] and can_be_copied else "other", encoding)
        if image.format == "JPEG":  # Opening it has read up to the first pixels.
            self._last_jpeg = frame[: file.tell()], field
        return field

    def _pixels(self, frame: np.ndarray) -> np.ndarray:
        frame = np.atleast_3d(frame)
        if _is_channels_first(frame.shape):
            frame = frame.transpose(1, 2, 0)
        _check_side(frame.shape[:2], self._limits)
        if frame.dtype.kind != "f" or frame.shape[2] == 1:
            return frame
        white = self._settings.float_max
        scaled = np.rint(frame * (255 / white)) if white else frame
        with np.errstate(invalid="ignore"):
            pixels = scaled.astype(np.uint8)
        if not np.array_equal(pixels, scaled):
            raise BadSource(
                f"Its float frames span {frame.min():g} to {frame.max():g}, and are not whole numbers "
                "from 0 to 255. Set `images.<camera>.float_max` to the value of white, or "
                "`images.<camera>.encoding` to `numbers` if it is no camera"
            )
        return pixels

    def _encode_pixels(
        self, pixels: np.ndarray, encoding: str | None, is_bgr: bool
    ) -> tuple[Field, bytes]:
        settings, channels = self._settings, pixels.shape[2]
        field = _stored_field(pixels.shape, pixels.dtype, settings.size, encoding)
        if settings.size and channels == 1:  # Averaging depths or labels would invent values.
            pixels = cv2.resize(pixels, settings.size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        elif settings.size:
            pixels = frames.resize(pixels, settings.size)
        if self._flip is not None:
            pixels = cv2.flip(pixels, self._flip)

        is_bgr = is_bgr != (settings.color_order == "bgr")
        if field.encoding == "jpeg":
            return field, encode_jpeg(pixels, settings.quality or DEFAULT_QUALITY, is_bgr)
        if field.dtype == "float32":  # TFDS keeps each float's four bytes as an RGBA pixel.
            pixels = np.ascontiguousarray(pixels).view(np.uint8).reshape(*field.shape[:2], 4)
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGRA)
        elif channels > 1 and not is_bgr:
            pixels = cv2.cvtColor(
                pixels, cv2.COLOR_RGB2BGR if channels == 3 else cv2.COLOR_RGBA2BGRA
            )
        return field, cv2.imencode(".png", pixels)[1].tobytes()


def encode_jpeg(pixels: np.ndarray, quality: int, is_bgr: bool = False) -> bytes:
    order = "BGR" if is_bgr else "RGB"
    return simplejpeg.encode_jpeg(
        np.ascontiguousarray(pixels), quality, order, "420", fastdct=False
    )


def _stored_field(
    shape: tuple[int, ...], dtype: np.dtype, size: tuple[int, int] | None, encoding: str | None
) -> Field:
    """Only 8-bit colour may become a JPEG: depth and labels must stay exact."""
    is_depth = shape[2:] == (1,) and dtype in (np.uint8, np.uint16, np.float32)
    if not is_depth and (shape[2:] not in ((3,), (4,)) or dtype != np.uint8):
        raise BadSource(f"Frames of {dtype}{list(shape)} are no images. Give uint8 RGB")
    usual = "jpeg" if min(shape[:2]) >= _LEAST_PHOTOGRAPH_SIDE else "png"
    stored_as = (encoding or usual) if shape[2] == 3 else "png"
    return Field((*(size or shape[:2]), shape[2]), dtype.name, stored_as)


def _is_channels_first(shape: tuple[int, ...]) -> bool:
    return shape[0] in (1, 3) and shape[2] > 4 and shape[1] > 4


def _check_side(sides: tuple[int, ...], limits: Limits) -> None:
    if max(sides) > limits.image_side:
        raise BadSource(
            f"A frame is {max(sides)} pixels across, past the limit of {limits.image_side}. "
            "If that is right, raise `limits.image_side`"
        )
