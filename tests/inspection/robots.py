"""Made-up robots, and the checks run on them in memory."""

from pathlib import Path

import numpy as np

from trackway.data.storage.schema import Field, Schema
from trackway.inspection.calibration import calibrate
from trackway.inspection.overview import Overview
from trackway.inspection.reading import Episode


def reach(rng, steps, joints=6, noise=0.0):
    """Smooth joint angles, through the same motions whatever the number of steps."""
    time = np.linspace(0, 1, steps)[:, None]
    waves = [
        size * np.sin(rng.uniform(speed, 2 * speed, joints) * time + rng.uniform(0, 7, joints))
        for size, speed in ((1, 3), (0.15, 9))
    ]
    return sum(waves) + rng.normal(0, noise, (steps, joints))


def arm(rng, steps=200, joints=6, noise=0.0, lag=1, command="position"):
    """Its state follows its commands `lag` steps later, where 1 is the next step."""
    pad = abs(lag) + 1
    path = reach(rng, steps + 2 * pad, joints)
    targets = path if command == "position" else 30 * np.diff(path, axis=0, prepend=0)
    state = path[pad:-pad] + rng.normal(0, noise, (steps, joints))
    return {"state": state, "action": targets[pad + lag :][:steps].copy()}


def with_gripper(rng, episode, fingers=2, closing=(1,), noise=1e-4):
    """It closes and opens again. `closing` is how far it has come after each step."""
    steps = len(episode["state"])
    closes, opens = (int(rng.uniform(low, low + 0.15) * steps) for low in (0.25, 0.65))
    closed, command = np.zeros(steps), np.zeros(steps)
    closed[closes:opens], command[closes - 1 : opens - 1] = 1, 1
    closed[closes : closes + len(closing)] = closing
    closed[opens : opens + len(closing)] = 1 - np.array(closing)
    widths = 0.04 * (1 - closed)[:, None] + rng.normal(0, noise, (steps, fingers))
    return {"state": np.c_[episode["state"], widths], "action": np.c_[episode["action"], command]}


def joined(*episodes):
    return {key: np.concatenate([own[key] for own in episodes]) for key in episodes[0]}


def waiting(episode, before=0, after=0):
    length = len(episode["state"])
    rows = np.arange(-before, length + after).clip(0, length - 1)
    return {key: column[rows] for key, column in episode.items()}


def checked(episodes, fps=None):
    """The checks, and what they see in each episode. Keys are observations, but for a few."""
    read = []
    for number, columns in enumerate(episodes):
        numbers = {}
        for name, column in columns.items():
            is_observed = name not in ("action", "reward", "timestamp")
            column = column if "stamp" in name else np.float32(column)
            numbers["observation/" * is_observed + name] = column.reshape(len(column), -1)
        read.append(Episode("train", number, len(column), False, numbers, {}, {}, {}))
    fields = {key: Field.tensor(own.shape[1:], own.dtype) for key, own in numbers.items()}
    checks = calibrate(Overview(Path(), "", Schema(fields, {}), {}, {}, {"fps": fps}), read)
    return checks, [checks.look(episode) for episode in read]


def seen(episodes, fps=None):
    """{(episode, kind): step}"""
    return {
        (number, sighting.kind): sighting.step
        for number, sightings in enumerate(checked(episodes, fps)[1])
        for sighting in sightings
    }
