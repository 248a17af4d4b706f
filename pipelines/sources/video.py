"""Runs of frames from a video file, by frame number."""

from collections.abc import Iterator

import av
import numpy as np

from pipelines.sources.reader import BadSource
from trackway.data.storage.records import refuse_lfs_pointer
from trackway.files import AnyPath


def read_frames(path: AnyPath, fps: float, first: int, count: int) -> Iterator[np.ndarray]:
    """Yield RGB frames, or the stored integers of a depth video. A gap is an error."""
    refuse_lfs_pointer(path)
    with path.open("rb") as file, av.open(file, "r") as container:
        stream = container.streams.video[0]
        assert stream.time_base is not None
        start, tick = stream.start_time or 0, float(stream.time_base)
        if first:  # This lands on the key frame at or before it.
            container.seek(start + int(first / fps / tick), stream=stream)
        next_frame = first
        for frame in container.decode(stream):
            number = round(((frame.pts or 0) - start) * tick * fps)
            if number < first:
                continue
            if number != next_frame:
                break
            is_depth = frame.format.name.startswith("gray1")
            yield frame.to_ndarray() if is_depth else frame.to_ndarray(format="rgb24")
            next_frame += 1
            if next_frame == first + count:
                return
    raise BadSource(
        f"{path.name} has no frame {next_frame} at {fps:g} frames a second. "
        "Copy it again, or exclude the camera"
    )
