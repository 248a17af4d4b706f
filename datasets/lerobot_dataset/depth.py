"""Depth in millimetres, as LeRobot gives it, from its 12-bit videos and its images."""

import functools
import io
from typing import Any

import numpy as np
from PIL import Image

from pipelines.sources import BadSource

_TOP_CODE = 4095
# LeRobot's own, for a feature that states none. Lengths are in metres.
_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


class Depth:
    """How one camera's feature says that its depth is stored."""

    def __init__(self, feature: dict[str, Any]) -> None:
        self._info = (feature.get("video_info") or {}) | (feature.get("info") or {})
        self.is_declared = any(self._info.get(f"{p}is_depth_map") for p in ("", "video."))
        self.is_in_metres = self.is_declared and self._info.get("depth_unit") == "m"

    def of_video(self, frame: Any) -> tuple[np.ndarray | None, str | None]:
        """A frame's depth, or None if it holds no codes, and a warning if that is a guess."""
        if frame.format.components[0].bits != 12:
            return (
                None,
                "its depth is not in LeRobot's 12-bit codes, so its pixels are stored as they are",
            )
        # The first plane holds the codes, and a conversion to grey could rescale them.
        plane = frame.planes[0]
        codes = np.frombuffer(plane, "<u2").reshape(plane.height, -1)[:, : plane.width]
        is_stated = self._info.get("video.depth_max") is not None
        guess = "meta/info.json gives no range for its depth, so LeRobot's 0.01 to 10 m is assumed"
        return self._millimetres.take(codes, mode="clip"), None if is_stated else guess

    @functools.cached_property
    def _millimetres(self) -> np.ndarray:
        """For each code. They are evenly spaced in depth, or in log(depth + shift)."""
        stated = {key: self._info.get(f"video.{key}") for key in _DEFAULTS}
        near, far, shift, is_log = (_DEFAULTS[k] if v is None else v for k, v in stated.items())
        if near >= far or (is_log and near + shift <= 0):
            raise BadSource(
                f"meta/info.json gives its depth as {near} to {far} m with a shift of {shift}, "
                "which cannot be. Correct that file"
            )
        spaced = np.geomspace if is_log else np.linspace
        values = np.rint(1000 * (spaced(near + shift, far + shift, _TOP_CODE + 1) - shift))
        return values.astype(np.uint16 if values[0] >= 0 and values[-1] < 1 << 16 else np.float32)


def from_metres(image: bytes) -> np.ndarray:
    try:
        return np.asarray(Image.open(io.BytesIO(image), formats=("TIFF", "PNG")), np.float32) * 1000
    except OSError:
        raise BadSource("A frame is no sound TIFF or PNG. Repair or remove the episode") from None
