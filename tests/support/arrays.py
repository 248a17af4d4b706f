"""Sources in the array formats, and their episodes as a conversion would store them."""

import json
from types import SimpleNamespace

import numpy as np

from pipelines.conversion.settings import Settings
from pipelines.conversion.steps import Steps
from pipelines.sources.formats import detect
from pipelines.sources.listing import Listing
from tests.support import write_hdf5
from trackway.config import parse


def read_source(source, **settings):
    """Detect and read without writing a dataset, which takes seconds."""
    settings, listing = parse(Settings, settings), Listing(source)
    source_format, episodes, entries, warnings = detect(listing), [], [], []
    for file in listing.sources(source_format.reader):
        with source_format.open(listing.locate(file), settings.options, settings.request) as reader:
            listed = [entry.name for entry in reader.entries()]
            warnings += reader.warnings
        # A worker opens the file afresh, and lists nothing.
        with source_format.open(listing.locate(file), settings.options, settings.request) as reader:
            episodes += [Steps(reader.read(name), settings, False) for name in listed]
        entries += listed
    warnings += [warning for episode in episodes for warning in episode.warnings]
    return SimpleNamespace(
        format=source_format.name,
        entries=entries,
        episodes=episodes,
        first=episodes[0],
        warnings=" ".join(dict.fromkeys(warnings)),
        column=lambda key: [np.ravel(episode.columns[key]).tolist() for episode in episodes],
        terminated=[episode.terminated for episode in episodes],
    )


def maniskill_episode(steps, **more):
    rows = np.arange(steps + 1, dtype=np.float32)[:, None]
    return {
        "actions": rows[:-1] + 10,
        "obs/agent/qpos": rows,
        "env_states/actors/cube": -rows,
        "terminated": np.zeros(steps, bool),
        "truncated": np.arange(steps) == steps - 1,
    } | more


def write_maniskill(path, episodes, control_mode="pd_joint_pos", **env_kwargs):
    listed = [
        {"episode_id": n, "episode_seed": 7 + n, "control_mode": control_mode, "reset_kwargs": {}}
        for n in range(len(episodes))
    ]
    write_hdf5(path, {f"traj_{n}": episode for n, episode in enumerate(episodes)})
    environment = {"env_id": "PickCube-v1", "env_kwargs": env_kwargs}
    path.with_suffix(".json").write_text(json.dumps({"env_info": environment, "episodes": listed}))
    return path


def maniskill_sample(folder):
    return write_maniskill(folder / "a.h5", [maniskill_episode(4), maniskill_episode(5)])
