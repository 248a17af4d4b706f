"""Starting a trainer, or the path of a script, as two real processes, over loopback."""

import os
import socket
import subprocess
from pathlib import Path

from tests.support import BIN, ROOT


def start_two(trainer, *flags, devices=1):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    program = [trainer] if isinstance(trainer, Path) else ["-m", f"train.{trainer}"]
    command = [BIN / "python", *program, "--coordinator", coordinator]
    return [
        subprocess.Popen(
            [*command, "--process-count", "2", "--process-index", str(index), *map(str, flags)],
            cwd=ROOT,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "JAX_NUM_CPU_DEVICES": str(devices)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]


def run_two(trainer, *flags, devices=1, timeout=600):
    processes = start_two(trainer, *flags, devices=devices)
    try:
        for process in processes:
            log = process.communicate(timeout=timeout)[1]
            assert process.returncode == 0, log
    finally:
        for process in processes:
            process.kill()
