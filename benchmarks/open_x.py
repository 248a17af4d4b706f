"""Octo's mixture of 25 datasets beside the conventional recipe: `python -m benchmarks.open_x`."""

import argparse
import functools
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import trackway
from benchmarks.harness import isolated, megabytes, print_machine, print_table, rate
from benchmarks.open_x_data import encode_frame, make_episode, write_dataset
from benchmarks.open_x_schemas import SCHEMAS, SECOND_SPLITS, SUFFIX
from benchmarks.workload import photographs
from trackway.data.storage.schema import Field
from trackway.machine import usable_cores

SETTINGS: dict[str, Any] = {
    "batch_size": 256,
    "n_obs": 2,
    "n_action": 4,
    "images": {"primary": [256, 256], "wrist": [128, 128]},
    "resize": "area",
}

# Roughly the real datasets' thousands of steps, and the steps of an episode.
SIZES = {
    "fractal20220817_data": (3800, 43),
    "kuka": (2450, 12),
    "bridge_dataset": (2100, 36),
    "taco_play": (240, 66),
    "jaco_play": (78, 72),
    "berkeley_cable_routing": (42, 26),
    "roboturk": (190, 94),
    "nyu_door_opening_surprising_effectiveness": (20, 42),
    "viola": (76, 510),
    "berkeley_autolab_ur5": (98, 98),
    "toto": (330, 325),
    "language_table": (7000, 16),
    f"stanford_hydra_dataset{SUFFIX}": (360, 630),
    f"austin_buds_dataset{SUFFIX}": (34, 680),
    f"nyu_franka_play_dataset{SUFFIX}": (45, 98),
    f"furniture_bench_dataset{SUFFIX}": (3900, 770),
    f"ucsd_kitchen_dataset{SUFFIX}": (4, 26),
    f"austin_sailor_dataset{SUFFIX}": (350, 1470),
    f"austin_sirius_dataset{SUFFIX}": (280, 500),
    "bc_z": (6000, 140),
    f"dlr_edan_shared_control{SUFFIX}": (9, 86),
    f"iamlab_cmu_pickup_insert{SUFFIX}": (150, 230),
    "utaustin_mutex": (360, 240),
    "berkeley_fanuc_manipulation": (63, 150),
    "cmu_stretch": (25, 185),
}
LEAST_EPISODES = 11  # for `train[95%:]` to have one
PICTURES = 5  # of each size and encoding


@functools.cache
def encoded_pictures(field: Field) -> list[bytes]:
    pictures = photographs(PICTURES, (field.shape[0], field.shape[1]))
    return [encode_frame(picture, field) for picture in pictures]


def frames(key: str, field: Field, length: int) -> list[bytes]:
    """Each camera starts at another picture, so that the check can tell them apart."""
    first = len(key)
    return [encoded_pictures(field)[(first + step) % PICTURES] for step in range(length)]


def prepare(root: Path, fraction: float) -> None:
    """Write and index the datasets. Small ones get shorter episodes rather than too few."""
    for name, (thousands, usual_length) in SIZES.items():
        steps = 1000 * thousands * fraction
        count = max(round(steps / usual_length), LEAST_EPISODES)
        length = max(round(steps / count), 2)
        episodes = [
            make_episode(name, SCHEMAS[name], number, length, frames, f"do task {number}")
            for number in range(count)
        ]
        splits = {"train": episodes}
        if name in SECOND_SPLITS:
            splits = {
                "train": episodes[: -count // 10],
                SECOND_SPLITS[name]: episodes[-count // 10 :],
            }
        write_dataset(root, name, splits)
    data = load(root)
    data.batch(0)  # Compiles the kernels, once for an installation.
    size = sum(path.stat().st_size for path in root.rglob("*.tfrecord-*"))
    print(f"{sum(data.sizes.values()):,} training samples in {size / 1e9:.2f} GB", flush=True)
    os.sync()


def load(root: Path) -> Any:
    return trackway.load(trackway.open_x("octo_magic_soup", root) | SETTINGS)
