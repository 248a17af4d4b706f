"""Shared by the tests: writing raw files, reading datasets with stock TFDS, running commands."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np

from pipelines import conversion
from trackway.trees import flatten

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent


def write_hdf5(path, arrays, attrs=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in flatten(arrays).items():
            file[name] = values
        for node, values in (attrs or {}).items():
            file[node].attrs.update(values)
    return path


def write_demos(path, episodes):
    """Each episode is a robomimic group: `obs`, `actions`, and any of `next_obs`, `dones`..."""
    return write_hdf5(path, {"data": {f"demo_{n}": episode for n, episode in enumerate(episodes)}})


def demo(length, seed=0, state=3, action=2, final=False, terminal=False, scale=1.0, **more_obs):
    rng = np.random.default_rng(seed)
    states = (scale * rng.normal(size=(length + 1, state))).astype(np.float32)
    episode = {
        "obs": {"state": states[:-1], **more_obs},
        "actions": (scale * rng.normal(size=(length, action))).astype(np.float32),
        "rewards": rng.normal(size=length).astype(np.float32),
        "dones": (np.arange(length) == length - 1) & terminal,
    }
    if final:
        episode["next_obs"] = {"state": states[1:], **more_obs}
    return episode


def convert(source, out, skip_bad=False, format=None, workers=1, beam_options=None, **settings):
    return conversion.convert(
        source,
        out,
        settings,
        format=format,
        workers=workers,
        skip_bad=skip_bad,
        beam_options=beam_options,
    )


def make_dataset(folder, episodes, **settings):
    convert(write_demos(folder.with_suffix(".hdf5"), episodes), folder, **settings)
    return str(folder)


def read_episodes(folder, split="all", decode_images=True):
    """Read with stock TFDS. Each episode is a flat dict of step columns and metadata."""
    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(str(folder))
    decoders = None
    if not decode_images:
        steps = builder.info.features["steps"]["observation"]
        cameras = [name for name in steps if isinstance(steps[name], tfds.features.Image)]
        decoders = {"steps": {"observation": {c: tfds.decode.SkipDecoding() for c in cameras}}}
    dataset = builder.as_dataset(split=split, decoders=decoders).map(
        lambda episode: (
            episode["steps"].batch(1 << 16).get_single_element(),
            episode["episode_metadata"],
        )
    )
    episodes = [flatten(steps) | metadata for steps, metadata in dataset.as_numpy_iterator()]
    return sorted(episodes, key=lambda episode: episode["episode_id"])


def assert_same(first, second, tolerance=0.0):
    """Nested dicts, or lists of them, with the same keys, shapes and values."""
    if isinstance(first, list):
        assert len(first) == len(second)
        for pair in zip(first, second, strict=True):
            assert_same(*pair, tolerance)
        return
    first, second = flatten(first), flatten(second)
    assert first.keys() == second.keys()
    for key in first:
        a, b = np.asarray(first[key]), np.asarray(second[key])
        assert a.shape == b.shape, key
        if tolerance and a.dtype.kind == "f":
            np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=key)
        else:
            np.testing.assert_array_equal(a, b, err_msg=key)


def run(*command, cwd=ROOT, env=None, check=True):
    """Run a program of this environment, such as `python` or `trackway`."""
    return run_exactly([BIN / command[0], *command[1:]], cwd, os.environ | (env or {}), check)


def run_exactly(command, cwd, env, check, timeout=600):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def assert_one_line_error(result, *words):
    assert result.returncode != 0
    lines = (result.stdout + result.stderr).strip().splitlines()
    assert len(lines) == 1 and lines[0].startswith("error: "), lines
    assert all(word in lines[0] for word in words), lines


def solid(colour, steps=4, size=(32, 32)):
    return np.tile(np.uint8(colour), (steps, *size, 1))


def smooth_frames(steps, size=(48, 64), seed=0):
    """Frames that differ from each other and from place to place, and that JPEG keeps well."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[: size[0], : size[1]] / max(size)
    phase = rng.uniform(0, 6, (steps, 1, 1, 3))
    wave = np.sin(phase + (5 * y)[..., None] * [1, 0.3, -1] + (6 * x)[..., None] * [0.2, 1, 1])
    return (127 + 90 * wave).astype(np.uint8)
