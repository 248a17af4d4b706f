"""Rendering where the machine can, and writing MP4."""

import functools
import logging
import os
import subprocess
import sys
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from trackway.files import atomic_file

log = logging.getLogger("trackway.train")

_TRY_RENDERING = """
import mujoco
mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8).render()
"""


@functools.cache
def mujoco_backend() -> str | None:
    """The first that works. Each is tried in a process of its own, since a failure can abort."""
    preferred = os.environ.get("MUJOCO_GL")
    for backend in [preferred] if preferred else ["egl", "osmesa", "glfw"]:
        command, env = [sys.executable, "-c", _TRY_RENDERING], os.environ | {"MUJOCO_GL": backend}
        if subprocess.run(command, env=env, capture_output=True).returncode == 0:
            os.environ["MUJOCO_GL"] = backend
            return backend
    _warn_once("MuJoCo finds no OpenGL. Install EGL or OSMesa, such as Debian's libosmesa6")
    return None


def render(env: Any) -> np.ndarray | None:
    """A frame, or None with a warning: a missing video should not cost a run its evaluation."""
    if env.render_mode != "rgb_array":
        _warn_once("the environment has no `rgb_array` render mode")
        return None
    simulator = env.unwrapped
    needs_gl = hasattr(simulator, "mujoco_renderer") and not hasattr(simulator, "maze_map")
    if needs_gl and not mujoco_backend():
        return None
    try:
        return np.array(env.render(), np.uint8)
    except Exception as error:  # Every simulator fails in its own way.
        _warn_once(str(error).strip().rstrip("."))
        return None


def write_video(path: Path, frames: Iterable[np.ndarray], frames_per_second: float) -> None:
    with atomic_file(path) as file, av.open(file, "w", "mp4") as container:
        rate = Fraction(frames_per_second).limit_denominator(100)
        stream = container.add_stream("libx264", rate, {"preset": "veryfast"})
        for number, frame in enumerate(frames):
            # H.264 as players know it needs even sides.
            even = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
            if not number:
                stream.height, stream.width, stream.pix_fmt = *even.shape[:2], "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))
        container.mux(stream.encode())


@functools.cache
def _warn_once(cause: str) -> None:
    log.warning("There will be no video: %s.", cause)
