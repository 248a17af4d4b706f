"""Small files for the paths that the docs' examples name."""

import numpy as np

from tests.inspection.robots import arm, waiting
from tests.support import demo, make_dataset, smooth_frames, write_demos, write_hdf5
from tests.support.aloha import write_aloha
from tests.support.bags import widowx_messages, write_bag
from tests.support.language import instructed_dataset
from tests.support.lerobot import write_lerobot
from tests.support.open_x import write_open_x
from tests.support.recordings import READER, write_recordings
from tests.support.samples import write_zarr
from tests.support.training import train


def episodes(steps=20, **settings):
    return [demo(steps, seed, **settings) for seed in range(20)]


def dataset(**settings):
    return lambda path: make_dataset(path, episodes(**settings)[:3])


def cartpole(path):
    make_dataset(path, [demo(20, state=4) | {"actions": np.arange(20)[:, None] % 2}])


def maze2d(path):
    rows = demo(400, state=4)
    arrays = {"observations": rows["obs"]["state"], "actions": rows["actions"]}
    arrays["infos/goal"] = rows["actions"][::-1]
    write_hdf5(path, arrays | {"rewards": rows["rewards"], "terminals": np.arange(400) % 20 == 19})


def navigate(path):
    rows = demo(40, state=2)
    arrays = {"observations": rows["obs"]["state"], "actions": rows["actions"].clip(-1, 1)}
    np.savez(path, **arrays, terminals=np.arange(40) % 20 == 19)


def pusht(path):
    rows = demo(40, state=5, scale=100)
    arrays = {"state": rows["obs"]["state"], "action": rows["actions"]}
    write_zarr(path, arrays | {"img": smooth_frames(40)}, np.arange(2, 41, 2))


def teleoperation(path):
    for number in range(10):
        write_aloha(path / f"episode_{number}.hdf5", smooth_frames(4, seed=number))


def reaches(path):
    """Twelve episodes: one starts idle, one has a sensor that sticks, and one is a copy."""
    rng = np.random.default_rng(0)
    made = [arm(rng, 100, joints=3, lag=2) for _ in range(11)]
    made[3] = waiting(made[3], before=30)
    made[5]["state"][40:70] = made[5]["state"][40]
    demos = [{"obs": {"state": own["state"]}, "actions": own["action"]} for own in [*made, made[8]]]
    make_dataset(path, demos, fps=20)


def maze_run(path):
    data = make_dataset(
        path.with_name(f"{path.name}_data"), episodes(state=2, goal=np.ones((20, 2)))[:3]
    )
    env = {"env": "pointmaze-medium-v0", "env_options": {"max_episode_steps": 3}}
    train(path, {"d": data}, steps=1, eval=env | {"episodes": 1, "videos": 0})


STAND_INS = {
    "demos.hdf5": lambda path: write_demos(path, episodes()),
    "maze2d.hdf5": maze2d,
    "arm.bag": lambda path: write_bag(path.with_suffix(""), "ros1", widowx_messages()),
    "pointmaze-medium-navigate-v0.npz": navigate,
    "pusht.zarr": pusht,
    "episodes/": teleoperation,
    "lerobot_pick": lambda path: write_lerobot(path, [30, 24, 36], "v3.0"),
    "recordings/": lambda path: write_recordings(path, 2),
    "teleop.py": lambda path: path.write_text(READER),
    **dict.fromkeys(("data/demos", "data/x", "data/y"), dataset()),
    **dict.fromkeys(("data/maze2d-medium", "data/maze2d-umaze"), dataset(state=4)),
    **dict.fromkeys(("data/pendulum", "data/play"), dataset(action=1)),
    **dict.fromkeys(("data/a", "data/b"), dataset(wrist=smooth_frames(20))),
    "data/arm": dataset(action=7, pose=np.eye(7)[np.arange(20) % 4 + 3]),
    "data/bridge_dataset": dataset(state=7, action=7, image_0=smooth_frames(20)),
    "data/rgbd": dataset(top=smooth_frames(20), top_depth=np.ones((20, 48, 64), np.uint16)),
    "data/cartpole": cartpole,
    "data/reach": reaches,
    "data/clips": lambda path: make_dataset(path, [{"obs": own["obs"]} for own in episodes()[:3]]),
    "data/pusht": dataset(state=5, scale=100),
    "data/open_x": write_open_x,
    "data/told": instructed_dataset,
    "runs/data/pointmaze-large": dataset(state=2, goal=np.ones((20, 2))),
    **dict.fromkeys(("runs/demo", "runs/maze"), maze_run),
}
