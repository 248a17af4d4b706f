"""examples/train_torch.py and act_torch.py, run by the commands in docs/own-loop.md."""

import re
import shlex
import shutil
import socket
import sys

import numpy as np
import pytest
import torch
import train_torch

import trackway
from tests.support import ROOT, assert_same, run
from tests.support.commands import trackway_prints
from trackway.trees import map_leaves

PAGE = (ROOT / "docs/own-loop.md").read_text().replace("\\\n", " ")
RECORD, CONVERT, TRAIN, ACT = (
    shlex.split(line.replace("examples/", shlex.quote(f"{ROOT}/examples/")))
    for line in re.findall(r"^    ((?:trackway|torchrun|python) .*)", PAGE, re.M)
)
SCRIPT, STEPS = str(ROOT / "examples/train_torch.py"), 20


def torchrun(folder, *flags, script=SCRIPT):
    """The documented command, on a free port, and with gloo on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    words = [script if word == SCRIPT else word for word in TRAIN[1:]]
    local = ["--local-addr=127.0.0.1", f"--master-port={port}"]
    env = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    run("torchrun", *local, *words, *flags, cwd=folder, env=env)


def successes(folder):
    return int(re.search(r"(\d+) of 10 episodes", run(*ACT, cwd=folder).stdout)[1])


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("recorded"))
        for words in (RECORD, CONVERT):
            trackway_prints(*words[1:])
    return folder


@pytest.fixture
def folder(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "work")


def one_process(data):
    """The weights from a plain loop over whole batches."""
    torch.manual_seed(0)
    model = train_torch.make_model(4, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(STEPS):
        batch = map_leaves(torch.tensor, data.batch(step))
        errors = (model(batch["observation"]["state"]) - batch["action"])[batch["action_mask"]]
        optimizer.zero_grad()
        (errors.square().sum() / batch["action"].numel()).backward()
        optimizer.step()
    return model.state_dict()


def test_two_processes_that_stop_and_resume_share_each_batch_and_match_one_process(folder):
    config = {"datasets": {"demos": {"path": folder / "data/maze"}}, "n_action": 4}
    data = trackway.load(config)
    for steps in (range(7), range(7, STEPS)):
        torchrun(folder, "--steps", steps.stop, script=ROOT / "tests/pytorch/keep_rows.py")
        ranks = [torch.load(folder / f"rows-{rank}.pt", weights_only=True) for rank in range(2)]
        for step, *halves in zip(steps, *ranks, strict=True):
            assert [len(half["action"]) for half in halves] == [128, 128]
            assert not data.batch(step)["action_mask"].all()
            assert_same(map_leaves(lambda *rows: np.concatenate(rows), *halves), data.batch(step))
    saved = torch.load(folder / "my_model/checkpoint.pt", weights_only=True)
    assert saved["step"] == STEPS
    torch.testing.assert_close(saved["model"], one_process(data), rtol=0, atol=1e-4)


def test_the_saved_folder_alone_solves_the_maze_which_an_untrained_model_does_not(folder):
    torchrun(folder)
    shutil.rmtree(folder / "data")
    assert successes(folder) >= 8

    path = folder / "my_model/checkpoint.pt"
    torch.manual_seed(0)
    untrained = {"model": train_torch.make_model(4, 2).state_dict()}
    torch.save(torch.load(path, weights_only=True) | untrained, path)
    assert successes(folder) == 0
