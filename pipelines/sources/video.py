"""Frames from a video file, by their times."""

import contextlib
from collections.abc import Iterator, Sequence

import av
import numpy as np

from pipelines.sources.reader import BadSource
from trackway.data.storage.records import refuse_lfs_pointer
from trackway.data.stride import SAME_RATE
from trackway.files import AnyPath


class Video:
    """An open video, for steps at `fps`. Times are in seconds from its first frame."""

    def __init__(
        self, container: av.container.InputContainer, name: str, fps: float | None
    ) -> None:
        if not container.streams.video:
            raise BadSource(f"{name} holds no video. Copy it again, or exclude the camera")
        self.name, self._container = name, container
        self._stream = stream = container.streams.video[0]
        assert stream.time_base is not None
        self._start, self._tick = stream.start_time or 0, float(stream.time_base)
        # A dropped frame lowers the average, and jitter raises the base rate.
        rates = [float(rate) for rate in (stream.average_rate, stream.base_rate) if rate]
        is_alike = fps and any(abs(rate / fps - 1) < SAME_RATE for rate in rates)
        self.rate = fps if fps and (is_alike or not rates) else rates[0]
        self._fps = fps or self.rate

    def count(self) -> int:
        """Of its frames. Ask before decoding."""
        if self._stream.frames:
            return self._stream.frames
        count = sum(packet.size > 0 for packet in self._container.demux(self._stream))
        self._container.seek(self._start, stream=self._stream)
        return count

    def in_order(self) -> Iterator[tuple[float, av.VideoFrame]]:
        """Each frame with its time."""
        for frame in self._container.decode(self._stream):
            yield ((frame.pts or 0) - self._start) * self._tick, frame

    def at(self, times: Sequence[float]) -> Iterator[av.VideoFrame]:
        """The nearest frame to each rising time, or a slower camera's latest. A gap is an error."""
        period = 1 / self.rate
        slack = 0.49 * min(period, 1 / self._fps)  # A tie goes to the earlier frame.
        if times[0] > 0:  # This lands on the key frame at or before it.
            ticks = int(max(0, times[0] + slack - period) / self._tick)
            self._container.seek(self._start + ticks, stream=self._stream)
        frames, shown, frame = self.in_order(), -np.inf, None
        for time in times:
            while shown + period <= time + slack:
                shown, frame = next(frames, (np.inf, None))
            if frame is None or shown > time + 1.5 * slack:
                raise self._no_frame(time, has_ended=frame is None)
            yield frame

    def _no_frame(self, time: float, has_ended: bool) -> BadSource:
        cause = "it ends before the episode's rows do" if has_ended else "the recording skips it"
        rates = f", where the rows have {self._fps:g}" * (self._fps != self.rate)
        return BadSource(
            f"{self.name} has no frame {round(time * self.rate)} (at {time:.3f} s and "
            f"{self.rate:g} frames a second{rates}): {cause}. Remove the episode, or exclude the camera"
        )


@contextlib.contextmanager
def open_video(path: AnyPath, fps: float | None) -> Iterator[Video]:
    refuse_lfs_pointer(path)
    try:
        with path.open("rb") as file, av.open(file, "r") as container:
            yield Video(container, path.name, fps)
    except (av.InvalidDataError, av.EOFError) as error:
        raise BadSource(
            f"{path.name} is cut short or damaged ({error.strerror}). "
            "Copy it again, or exclude the camera"
        ) from None


def pixels(frame: av.VideoFrame) -> np.ndarray:
    """RGB, or the stored integers of a grey video of more than 8 bits."""
    is_depth = frame.format.name.startswith("gray1")
    return frame.to_ndarray() if is_depth else frame.to_ndarray(format="rgb24")


def read_frames(path: AnyPath, fps: float, first: int, count: int) -> Iterator[np.ndarray]:
    """Yield the pixels of `count` steps at `fps`, from step `first` on."""
    with open_video(path, fps) as video:
        yield from map(pixels, video.at([step / fps for step in range(first, first + count)]))
