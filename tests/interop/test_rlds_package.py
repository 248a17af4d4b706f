"""The real `rlds` package reads our output. Run it with `make interop`."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import demo, make_dataset, solid


def test_rlds_reads_episodes_images_chunks_and_float64(tmp_path):
    episodes = [
        demo(
            n,
            n,
            final=True,
            terminal=n % 2 == 0,
            exact=np.full((n, 2), 1 + 1e-12 * n),
            cam=solid((200, 30 * n, 0), n),
        )
        for n in range(2, 8)
    ]
    folder = make_dataset(
        tmp_path / "d", episodes, chunk=2, scales=[1], val_fraction=0.3, shard_bytes=1
    )
    command = [os.environ["RLDS_PYTHON"], Path(__file__).with_name("read_with_rlds.py"), folder]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for found, episode in zip(json.loads(result.stdout), episodes, strict=True):
        actions = episode["actions"].tolist()
        assert (found["length"], found["terminal"]) == (len(actions) + 1, episode["dones"][-1])
        assert found["return"] == pytest.approx(episode["rewards"].sum(), abs=1e-5)
        assert found["action_pairs"] == [
            list(pair) for pair in zip(actions, [*actions[1:], [0, 0]], strict=True)
        ]
        assert found["first_chunk"] == actions[:2]
        assert found["first_exact"] == episode["obs"]["exact"][0].tolist()
        assert found["first_colour"] == pytest.approx(episode["obs"]["cam"][0, 0, 0], abs=3)
