"""Tiny datasets in the schemas of Open X-Embodiment, whose frames say where they are from."""

import functools

import numpy as np

from benchmarks import open_x_data
from benchmarks.open_x_schemas import SCHEMAS, SECOND_SPLITS
from trackway.trees import flatten

SIZE = (8, 8)
# With twelve episodes, `train[:95%]` leaves one. The first eight fit the scripted gripper commands.
TRAIN_LENGTHS = (6, 6, 5, 7, 1, 2, 1, 4, 3, 3, 3, 4)
SECOND_LENGTHS = (5, 3)
BLANK = (3, 9)  # the episodes with no instruction


def schema_of(name):
    return open_x_data.with_frames_of(SIZE, SCHEMAS[name])


def colour(name, key, number, step):
    """Red tells the camera, green the episode and blue the step."""
    cameras = [k for k, field in flatten(SCHEMAS[name]["steps"]).items() if field.is_image]
    return 20 + 60 * cameras.index(key), 20 + 16 * number, 20 + 30 * step


@functools.cache
def episodes_of(name):
    """The stored columns of each episode, in the order of their ids."""
    lengths = TRAIN_LENGTHS + (SECOND_LENGTHS if name in SECOND_SPLITS else ())
    schema = schema_of(name)
    return [
        open_x_data.make_episode(
            name,
            schema,
            number,
            length,
            functools.partial(_frames, name, number),
            "" if number in BLANK else f"tâche {number}",
        )
        for number, length in enumerate(lengths)
    ]


def write_open_x(root, names=SCHEMAS):
    for name in names:
        episodes = episodes_of(name)
        splits = {"train": episodes[: len(TRAIN_LENGTHS)]}
        if name in SECOND_SPLITS:
            splits[SECOND_SPLITS[name]] = episodes[len(TRAIN_LENGTHS) :]
        open_x_data.write_dataset(root, name, splits, schema_of(name))
    return root


def _frames(name, number, key, field, length):
    return [_solid(colour(name, key, number, step), field) for step in range(length)]


@functools.cache
def _solid(levels, field):
    return open_x_data.encode_frame(np.full((*SIZE, 3), levels, np.uint8), field)
