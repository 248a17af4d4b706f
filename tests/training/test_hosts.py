"""Real processes that train one run together, over loopback."""

import signal
import time

import numpy as np
import pytest

from tests.support import demo, make_dataset
from tests.support.hosts import run_two, start_two
from tests.support.training import metric, train
from train import tseq
from train.common.cli import parse_command


def stop_one(processes, once, how):
    """Signal the second process as soon as `once` exists. Return each one's exit code and log."""
    try:
        deadline = time.monotonic() + 300
        while not once.exists():
            assert time.monotonic() < deadline
            for process in processes:
                assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        processes[1].send_signal(how)
        return [(process.communicate(timeout=300)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.long
def test_two_processes_match_one_and_the_run_outlives_losing_one(tmp_path):
    dataset = make_dataset(tmp_path / "d", [demo(30, seed) for seed in range(8)], val_fraction=0.3)
    settings = {"steps": 1500, "log_freq": 50, "val_freq": 100, "save_freq": 100}
    flags = ["--data", dataset, "--path", tmp_path, "--config.data.batch_size=16"]
    flags += ["--config.network.hidden_dims=[16]", "--config.network.encoder.channels=[4]"]
    flags += [f"--config.{key}={value}" for key, value in settings.items()]
    folder = tmp_path / "bc"

    def latest():
        return max(int(path.name) for path in folder.glob("checkpoints/[0-9]*"))

    (log, code), (_, killed) = stop_one(
        start_two("bc", *flags), folder / "checkpoints/100", signal.SIGKILL
    )
    assert (
        (code, killed) == (1, -9) and "error: A process was lost" in log and "Traceback" not in log
    )
    # A SIGTERM to any one process saves the run and stops them all.
    ended = stop_one(
        start_two("bc", *flags), folder / f"checkpoints/{latest() + 100}", signal.SIGTERM
    )
    assert [code for _, code in ended] == [143, 143] and f"saved at step {latest()}" in ended[0][0]
    assert 200 <= latest() < 1500

    for name in ("bc", "alone"):
        train(tmp_path / name, {"d": dataset}, **settings | {"save_freq": 0})
    for name in ("loss", "val/d/loss", "val/d/action_rmse"):
        np.testing.assert_allclose(metric(folder, name), metric(tmp_path / "alone", name), 1e-3)


@pytest.mark.long
def test_two_processes_scan_the_device_feed_as_one_does(tmp_path):
    flags = ["--data", make_dataset(tmp_path / "d", [demo(30)]), "--path", str(tmp_path)]
    flags += ["--config.steps=6", "--config.log_freq=3", "--config.data.scales=[]"]
    run_two("tseq", *flags)
    tseq.train(*parse_command("tseq", tseq.TSeqConfig, [*flags, "--name", "alone"]))
    np.testing.assert_allclose(
        *(metric(tmp_path / name, "loss") for name in ("tseq", "alone")), 1e-4
    )
