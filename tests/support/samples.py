"""A small source in each shipped format, written into a given folder."""

import json

import numpy as np
import zarr

from tests.support import demo, smooth_frames, write_demos, write_hdf5
from tests.support.aloha import write_aloha
from tests.support.arrays import maniskill_sample
from tests.support.bags import arm_messages, write_bag
from tests.support.foreign import varied_rlds
from tests.support.lerobot import write_lerobot

ROWS = np.arange(9, dtype=np.float32)[:, None]


def flags(*rows, size=9):
    return np.isin(np.arange(size), rows)


def write_zarr(store, arrays, ends):
    root = zarr.open_group(store, mode="w", zarr_format=2)
    for name, values in arrays.items():
        root.create_array(f"data/{name}", data=values, chunks=(4, *values.shape[1:]))
    root.create_array("meta/episode_ends", data=np.int64(ends))


def write_minari(folder, episodes, observation_space=None):
    write_hdf5(folder / "data/main_data.hdf5", {f"episode_{n}": e for n, e in enumerate(episodes)})
    metadata = {"data_format": "hdf5", "observation_space": json.dumps(observation_space or {})}
    (folder / "data/metadata.json").write_text(json.dumps(metadata))


def minari_episode(observations, terminated=False):
    ending = {
        "terminations": flags(7, size=8) & terminated,
        "truncations": flags(7, size=8) & (not terminated),
    }
    return {"observations": observations, "actions": ROWS[:8] + 1, "rewards": np.ones(8), **ending}


SAMPLES = {
    "aloha_hdf5": lambda folder: write_aloha(folder / "episode_0.hdf5", smooth_frames(3)),
    "d4rl_hdf5": lambda folder: write_hdf5(
        folder / "a.hdf5",
        {
            "observations": ROWS,
            "actions": ROWS + 10,
            "rewards": ROWS + 20,
            "terminals": flags(2),
            "timeouts": flags(6),
        },
    ),
    "diffusion_policy_zarr": lambda folder: write_zarr(
        folder / "a.zarr", {"state": ROWS, "action": -ROWS}, [5, 9]
    ),
    "flat_arrays": lambda folder: np.savez(
        folder / "a.npz", obs=ROWS, actions=-ROWS, episode_starts=flags(0, 4)
    ),
    "lerobot_dataset": lambda folder: write_lerobot(folder, [3, 4], "v2.1"),
    "maniskill_hdf5": maniskill_sample,
    "minari_dataset": lambda folder: write_minari(folder, [minari_episode(ROWS)]),
    "ogbench_npz": lambda folder: np.savez_compressed(
        folder / "a.npz", observations=ROWS, actions=ROWS + 10, terminals=flags(3, 8)
    ),
    "rlds_tfrecord": varied_rlds,
    "robomimic_hdf5": lambda folder: write_demos(folder / "a.hdf5", [demo(4), demo(5, final=True)]),
    "ros_bag": lambda folder: write_bag(folder / "a", "mcap", arm_messages()),
    "table_logs": lambda folder: (folder / "a.csv").write_text(
        "episode,x,action\n0,1,2\n0,3,4\n1,5,6\n"
    ),
}
# What a format cannot be converted without.
SETTINGS = {"ros_bag": {"fps": 10, "observation": ["/joint_states"], "action": ["/command"]}}
