"""The examples in docs/own-loop.md, run as they are printed. tests/pytorch runs PyTorch's."""

import pickle
import re

import h5py
import numpy as np
import pytest

import trackway
from tests.support import ROOT, assert_same, convert, demo, write_demos

JAX, DEVICE, _, TRACING = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/own-loop.md").read_text(), re.S
)
MATRIX = np.float32([[1, 0], [2, -1], [0, 3]])


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    root = tmp_path_factory.mktemp("own_loop")
    for file in range(3):
        episodes = [demo(16, 2 * file + number) for number in range(2)]
        write_demos(
            root / f"raw/{file}.h5", [e | {"actions": e["obs"]["state"] @ MATRIX} for e in episodes]
        )
    convert(root / "raw", root / "arm")
    return {"datasets": {"arm": {"path": root / "arm"}}, "batch_size": 48, "normalize": "none"}


def run_example(code, config):
    names = {"config": config}
    exec(code, names)
    return names


def test_the_jax_loop_learns(config):
    np.testing.assert_allclose(run_example(JAX, config)["weights"], MATRIX, atol=1e-3)


def test_the_scanned_loop_sees_every_sample_equally_often(config):
    names = run_example(DEVICE, config)
    np.testing.assert_allclose(
        names["total"] / 100, names["data"].statistics["arm"]["action"]["mean"], atol=1e-5
    )


def test_a_loader_can_be_sent_to_a_worker_process(config):
    data = trackway.load(config)
    message, expected = pickle.dumps(data), data.batch(7)
    del data
    assert len(message) < 10_000
    assert_same(pickle.loads(message).batch(7), expected)


def test_a_row_leads_back_to_its_file_and_frame(config):
    names = run_example(TRACING, config)
    origin, action = names["origin"], names["batch"]["action"][5, 0]
    with h5py.File(
        config["datasets"]["arm"]["path"].parent / "raw" / origin["source_file"]
    ) as file:
        np.testing.assert_array_equal(
            file["data"][origin["source_episode"]]["actions"][origin["frame"]], action
        )
    np.testing.assert_array_equal(names["again"]["action"][0, 0], action)
