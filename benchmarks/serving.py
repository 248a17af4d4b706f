"""What `trackway serve` adds to calling a policy directly: `python -m benchmarks.serving`.

The server is the real command, in a process of its own on loopback, and the client is openpi's.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil
from openpi_client.websocket_client_policy import WebsocketClientPolicy

import trackway
from benchmarks.harness import TRACKWAY_COMMAND, print_machine, print_table

CAMERAS, ROUNDS, CLIENTS = ("top", "wrist"), 10, 8
MODELS: dict[str, dict[str, Any]] = {
    "state": {},
    "two cameras": {"data": {"images": dict.fromkeys(CAMERAS, (96, 96))}},
    "ddpm": {"network": {"head": {"kind": "ddpm", "denoiser": {"kind": "unet"}}}},
}


def observation_for(model: str) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    frames = {name: rng.integers(256, size=(480, 640, 3), dtype=np.uint8) for name in CAMERAS}
    return {"state": np.zeros(14, np.float32)} | (frames if model == "two cameras" else {})


def make_runs(folder: Path) -> None:
    """After one update, since time does not depend on the weights."""
    from pipelines.conversion import convert
    from trackway.config import merged, parse
    from train import bc

    rng = np.random.default_rng(0)
    with h5py.File(folder / "raw.hdf5", "w") as file:
        for name in ("actions", "obs/state"):
            file[f"data/demo_0/{name}"] = rng.normal(size=(20, 14)).astype(np.float32)
        for name in CAMERAS:
            file[f"data/demo_0/obs/{name}"] = np.zeros((20, 480, 640, 3), np.uint8)
    convert(folder / "raw.hdf5", folder / "data", workers=1)
    data = {"datasets": {"d": {"path": folder / "data"}}, "n_action": 16, "batch_size": 2}
    for name, model in MODELS.items():
        bc.train(parse(bc.BCConfig, merged({"steps": 1, "data": data}, model)), folder / name)


@contextlib.contextmanager
def serving(run: Path) -> Iterator[tuple[str, psutil.Process]]:
    command = [*TRACKWAY_COMMAND, "serve", str(run), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stdout or () if "ws://" in line).split()[-1]
            yield url, psutil.Process(process.pid)
        finally:
            process.terminate()


def milliseconds(call: Callable[[], Any], count: int, period: float = 0.0) -> list[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(elapsed := time.perf_counter() - start)
        if period > elapsed:
            time.sleep(period - elapsed)
    return [1000 * seconds for seconds in times]


def directly(policy: trackway.Policy, observation: Any) -> None:
    policy.observe(observation)
    policy.chunk()


def one_client(url: str, model: str, count: int, period: float, start_at: float) -> list[float]:
    request = functools.partial(WebsocketClientPolicy(url).infer, observation_for(model))
    time.sleep(max(start_at - time.time(), 0))
    return milliseconds(request, count, period)


def latency(run: Path, pool: ProcessPoolExecutor) -> list[str]:
    policy, observation = trackway.load_policy(run), observation_for(run.name)
    with serving(run) as (url, _):
        calls = [
            functools.partial(directly, policy, observation),
            functools.partial(WebsocketClientPolicy(url).infer, observation),
        ]
        # In turns, so that both meet the same drift of the machine.
        times = np.array([[milliseconds(call, 100) for call in calls] for _ in range(ROUNDS + 1)])
        direct, served = np.median(times[1:], axis=(0, 2))
        tails = []
        for count, period in ((200, 0.1), (500, 0.0)):
            starts = time.time() + 3 + np.random.default_rng(0).uniform(0, period, CLIENTS)
            client = functools.partial(one_client, url, run.name, count, period)
            tails.append(np.quantile(list(pool.map(client, starts)), 0.99))
    return [f"{value:.2f} ms" for value in (direct, served, served - direct, *tails)]


def memory(run: Path, requests: int) -> Iterator[tuple[str, str]]:
    """Each thousand requests come over a new connection."""
    with serving(run) as (url, server):
        for done in range(1000, requests + 1, 1000):
            client = WebsocketClientPolicy(url)
            milliseconds(functools.partial(client.infer, observation_for(run.name)), 1000)
            if done in (1000, 10_000, requests // 2, requests):
                yield f"{done:,}", f"{server.memory_info().rss / 1e6:.1f} MB"
            client._ws.close()


def sampling(run: Path) -> Iterator[tuple[str, str]]:
    for steps in (None, 10):
        policy = trackway.load_policy(run, execution={"denoising_steps": steps})
        times = milliseconds(functools.partial(directly, policy, observation_for(run.name)), 6)
        yield (
            f"DDIM, {steps} steps" if steps else "ancestral, 100 steps",
            f"{np.median(times[1:]):.0f} ms",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000, help="over which to watch memory")
    parsed = parser.parse_args()
    os.environ["no_proxy"] = "*"
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(CLIENTS, spawn) as pool:
        folder = Path(scratch)
        with ProcessPoolExecutor(1, spawn) as trainer:
            trainer.submit(make_runs, folder).result()
        print_machine()
        header = ("Policy", "Direct", "Served", "Added")
        tails = (f"99th percentile, {CLIENTS} clients at 10 Hz", "and without pause")
        print_table(
            (*header, *tails), ([n, *latency(folder / n, pool)] for n in ("state", "two cameras"))
        )
        print_table(("Requests", "The server's memory"), memory(folder / "state", parsed.requests))
        print_table(("A U-Net's sampler", "For each chunk"), sampling(folder / "ddpm"))


if __name__ == "__main__":
    main()
