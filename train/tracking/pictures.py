"""Tracked against reference: a plot of the joints, and a video with the reference as a ghost."""

import importlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import mujoco
import numpy as np

from train.envs import video
from train.runs.figures import grid_of_axes, save_figure
from train.tracking.body import Body
from train.tracking.hooks import Callback, Evaluation

_MOST_JOINTS = 35
_WIDTH, _HEIGHT, _MOST_FRAMES = 400, 300, 100
_GHOST = (0.2, 0.5, 1.0, 0.35)


class Pictures(Callback):
    """The callback that every evaluation has. It plots the first clip, and films the first `videos`."""

    def __init__(self, videos: int) -> None:
        self._videos = videos

    def on_evaluation(self, evaluation: Evaluation) -> list[str]:
        body, seconds, folder = evaluation.body, evaluation.seconds, evaluation.folder
        name, poses, targets, rewards = evaluation.clips[0]
        draw_joints(body, poses, targets, rewards, seconds, name, folder / "joints.png")
        filmed = [(clip.poses, clip.target_poses) for clip in evaluation.clips[: self._videos]]
        has_video = filmed and film(body, filmed, seconds, folder / "video.mp4")
        return ["joints.png", "video.mp4"] if has_video else ["joints.png"]


def draw_joints(
    body: Body,
    poses: np.ndarray,
    targets: np.ndarray,
    rewards: np.ndarray,
    seconds: float,
    clip: str,
    path: Path,
) -> None:
    joints = list(body.plotted_joints().items())[:_MOST_JOINTS]
    count = len(joints) + 1
    figure, (*panels, last) = grid_of_axes(count, math.ceil(math.sqrt(count)), (3.2, 2.2))
    times = seconds * np.arange(1, len(poses) + 1)
    for axes, (name, at) in zip(panels, joints, strict=True):
        axes.set_title(name)
        axes.plot(
            times, targets[:, at], color="0.6", label="reference" if axes is panels[0] else None
        )
        axes.plot(times, poses[:, at], label="tracked" if axes is panels[0] else None)
    last.set_title("reward")
    last.plot(times, rewards, color="tab:green")
    figure.suptitle(f"Held-out clip {clip}: joints in radians, over seconds")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    save_figure(figure, path)


def film(
    body: Body, episodes: Sequence[tuple[np.ndarray, np.ndarray]], seconds: float, path: Path
) -> bool:
    """Each episode is its poses and the reference's. False where MuJoCo cannot render."""
    backend = video.mujoco_backend()
    if backend is None:
        return False
    every = math.ceil(max(len(poses) for poses, _ in episodes) / _MOST_FRAMES)
    pairs = [
        pair
        for poses, targets in episodes
        for pair in zip(poses[::every], targets[::every], strict=True)
    ]
    # MuJoCo chose its own backend when it was imported, before any had been tried.
    context = importlib.import_module(f"mujoco.{backend}").GLContext(_WIDTH, _HEIGHT)
    try:
        context.make_current()
        # A fast motion plays slowed down.
        video.write_video(path, _frames(body, pairs), min(30, 1 / (seconds * every)))
    finally:
        context.free()
    return True


def _frames(body: Body, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Iterator[np.ndarray]:
    model, data = body.model, mujoco.MjData(body.model)
    scene, options, camera = mujoco.MjvScene(model, 10_000), mujoco.MjvOption(), mujoco.MjvCamera()
    for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
        scene.flags[effect] = 0
    options.sitegroup[:] = 0
    renderer = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, renderer)
    view, categories = mujoco.MjrRect(0, 0, _WIDTH, _HEIGHT), mujoco.mjtCatBit
    camera.azimuth, camera.elevation, camera.distance = 150, -20, 0
    for pose, target in pairs:
        data.qpos = pose
        mujoco.mj_forward(model, data)
        moving = data.xpos[model.body_weldid > 0]
        camera.lookat = moving[0]  # the base, or where a fixed one's first limb hinges
        size = np.linalg.norm(np.ptp(moving, axis=0))
        camera.distance = camera.distance or 3 * max(size, model.stat.meansize)
        mujoco.mjv_updateScene(model, data, options, None, camera, categories.mjCAT_ALL, scene)
        solid, data.qpos = scene.ngeom, target
        mujoco.mj_forward(model, data)
        mujoco.mjv_addGeoms(
            model, data, options, mujoco.MjvPerturb(), categories.mjCAT_DYNAMIC, scene
        )
        for geom in scene.geoms[solid : scene.ngeom]:
            geom.rgba, geom.transparent = _GHOST, 1
        frame = np.empty((_HEIGHT, _WIDTH, 3), np.uint8)
        mujoco.mjr_render(view, scene, renderer)
        mujoco.mjr_readPixels(frame, None, view, renderer)
        yield frame[::-1]
    renderer.free()
