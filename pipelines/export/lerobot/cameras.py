"""A camera's frames, as images that LeRobot decodes to the stored pixels, or as H.264 video."""

import contextlib
import io
from collections.abc import Iterator
from fractions import Fraction
from typing import IO, Any

import numpy as np
from PIL import Image

from pipelines.conversion.frames import FrameEncoder
from pipelines.conversion.settings import ImageSettings, Limits
from pipelines.export.episode import EditedEpisode
from pipelines.sources.reader import BadSource
from trackway.data.images.stored_frames import decode_as_stored
from trackway.data.storage.schema import Field
from trackway.errors import TrackwayError

# LeRobot looks frames up by float32 seconds, to 0.1 ms. From 1,024 s on, they are coarser than that.
LONGEST_VIDEO_SECONDS = 1000
# A key frame every two, as in LeRobot's own videos, keeps random access quick. With more threads,
# the bytes would depend on the machine.
_X264 = {"crf": "23", "preset": "veryfast", "g": "2", "bf": "0", "threads": "1"}


class Camera:
    def __init__(self, key: str, field: Field, shape: tuple[int, ...]) -> None:
        self.key, self._field, self._shape = key, field, shape
        self._headers = FrameEncoder(None, ImageSettings(), Limits())

    def pixels(self, episode: EditedEpisode, step: int, frame: np.ndarray) -> np.ndarray:
        """[H, W, C] in the stored type."""
        pixels = decode_as_stored(frame, self._field)
        if pixels is None or (pixels := np.atleast_3d(pixels)).shape != self._shape:
            raise TrackwayError(
                f"Episode {episode.id}: frame {episode.steps[step]} of {self.key} is no image of "
                f"{self._field.dtype}{list(self._shape)}. Exclude the episode in the edits, or pass "
                f"--exclude {self.key}, and export into a new folder."
            )
        return pixels

    def image(self, episode: EditedEpisode, step: int, frame: np.ndarray) -> bytes:
        """The stored bytes, unless Pillow would make other pixels of them than TFDS does."""
        data = frame.tobytes()
        if self._field.dtype == "uint8":
            with contextlib.suppress(BadSource):
                if self._headers.inspect(data).shape == self._shape:
                    return data
        pixels = self.pixels(episode, step, frame)
        if pixels.dtype == np.uint16:
            return data
        file = io.BytesIO()
        image = Image.fromarray(pixels[..., 0] if self._shape[2] == 1 else pixels)
        if pixels.dtype == np.float32:  # TFDS keeps each float's four bytes as an RGBA pixel.
            image.save(file, "TIFF", compression="tiff_adobe_deflate")
        else:
            image.save(file, "PNG")
        return file.getvalue()


def video_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(10_000)


def video_info(shape: tuple[int, ...], fps: float) -> dict[str, Any]:
    """As LeRobot describes its own videos."""
    described = dict(zip(("height", "width", "channels"), shape, strict=True))
    more = {"codec": "h264", "pix_fmt": _pixel_format(shape), "is_depth_map": False, "fps": fps}
    return {f"video.{key}": value for key, value in (described | more).items()} | {
        "has_audio": False
    }


def _pixel_format(shape: tuple[int, ...]) -> str:
    """Halving the colour planes needs even sides."""
    return "yuv444p" if shape[0] % 2 or shape[1] % 2 else "yuv420p"


class Video:
    """The frames of several episodes, end to end."""

    def __init__(self, container: Any, shape: tuple[int, ...], fps: float) -> None:
        self._container, self._rate, self._count = container, video_rate(fps), 0
        self._stream = stream = container.add_stream("libx264", self._rate, _X264)
        stream.height, stream.width, stream.pix_fmt = shape[0], shape[1], _pixel_format(shape)

    @property
    def seconds(self) -> float:
        """Where the next frame will lie."""
        return float(self._count / self._rate)

    def add(self, pixels: np.ndarray) -> None:
        import av

        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame.pts, frame.time_base = self._count, 1 / self._rate
        self._container.mux(self._stream.encode(frame))
        self._count += 1

    def finish(self) -> None:
        self._container.mux(self._stream.encode())


@contextlib.contextmanager
def writing_video(file: IO[bytes], shape: tuple[int, ...], fps: float) -> Iterator[Video]:
    import av  # PyAV is slow to import.

    with av.open(file, "w", "mp4") as container:
        video = Video(container, shape, fps)
        yield video
        video.finish()
