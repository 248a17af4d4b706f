"""A mixture from a loopback bucket, beside the same from a disk: `python -m benchmarks.buckets`."""

import argparse
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import trackway
from benchmarks import workload
from benchmarks.harness import isolated, median_and_range, print_machine, print_table
from benchmarks.slow_bucket import SCRIPT, bucket, served
from trackway.data.sampling import budget

FRAMES, STEPS = 40_000, 2_000_000  # in each of the two datasets
SECONDS, WARM_UP, ROUNDS = 4.0, 2.0, 5

STATE: dict[str, Any] = {"n_obs": 2, "n_action": 16, "shuffle_bytes": 128 << 20, "batch_size": 256}
CAMERA = STATE | {"images": {"camera": [224, 224]}, "augment": {"scale_range": [0.8, 1.0]}}
_NO_COLUMNS = "The same, with no columns kept"  # as for a dataset of millions of frames
WORKLOADS = {
    "Camera, batch 64": ("camera", CAMERA | {"batch_size": 64}),
    "Camera, batch 256": ("camera", CAMERA),
    _NO_COLUMNS: ("camera", CAMERA),
    "State, batch 256": ("state", STATE),
}


class Round(NamedTuple):
    rate: float  # samples a second
    requests: float  # for each sample
    size: float  # bytes, likewise
    episodes: float  # different ones in 64 rows


def load(folder: str, kind: str, config: dict[str, Any]) -> Any:
    datasets = {n: {"path": f"{folder}/{kind}-{n}", "weight": w} for n, w in (("a", 2), ("b", 1))}
    return trackway.load({"datasets": datasets, **config})


def measure(data: Any, start_step: int, port: int) -> Round:
    batches = data.batches(start_step)
    next(batches)
    for duration in (WARM_UP, SECONDS):
        served(port)
        start, ids = time.perf_counter(), []
        while (elapsed := time.perf_counter() - start) < duration:
            batch = next(batches)
            ids.append((batch["dataset_id"][:64], batch["episode_id"][:64]))
    (requests, size), samples = served(port), len(ids) * data.config.batch_size
    batches.close()
    while any(served(port)):  # Reads ahead must not run into the next contender's time.
        time.sleep(0.5)
    episodes = np.mean([np.unique(pair, axis=1).shape[1] for pair in ids[:200]])
    return Round(samples / elapsed, requests / samples, size / samples, float(episodes))


def compare(server: Path, root: Path, name: str, latency: float) -> list[str]:
    kind, config = WORKLOADS[name]
    if name == _NO_COLUMNS:
        budget.COLUMNS_SHARE = 0
    near = load(str(root / "bucket"), kind, config | {"shuffle_bytes": 256 << 20})
    with bucket(root, latency, server) as port:
        start = time.perf_counter()
        far = load("s3://bucket", kind, config)
        opening, opened = time.perf_counter() - start, served(port)[1]
        pairs = [
            (measure(near, step, port), measure(far, step, port))
            for step in itertools.islice(itertools.count(0, 10**6), ROUNDS)
        ]
    ratios = [remote.rate / local.rate for local, remote in pairs]
    local, remote = (Round(*np.median(rounds, axis=0)) for rounds in zip(*pairs, strict=True))
    step_bytes = far.schedule.footprints["a"].step_bytes
    return [
        name,
        f"{1000 * latency:.0f} ms",
        f"{far.pin.runs.lanes} of {far.pin.runs.run_lengths['a']}",
        f"{local.rate:,.0f}",
        f"{remote.rate:,.0f}",
        median_and_range(ratios),
        f"{remote.size / step_bytes:.2f}",
        f"{remote.requests:.3f}",
        f"{remote.episodes:.1f} ({local.episodes:.1f})",
        f"{opened / 1e6:.1f} MB, {opening:.1f} s",
    ]


def prepare(root: Path) -> None:
    from pipelines.conversion import convert

    if not (root / "bucket").exists():
        images = workload.write_images(root / "images", FRAMES)
        states = workload.write_states(root / "states.hdf5", STEPS)
        for name in "ab":
            convert(images, root / "bucket" / f"camera-{name}")
            convert(states, root / "bucket" / f"state-{name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", type=Path, default=SCRIPT, help="another with its interface")
    parser.add_argument("--folder", type=Path, help="where to keep the datasets for the next time")
    parser.add_argument("--latencies", type=float, nargs="+", default=[0.05, 0.15], help="seconds")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        root = options.folder or Path(scratch)
        root.mkdir(exist_ok=True)
        isolated(prepare, root)
        header = ["Workload", "Latency", "Lanes", "Disk, samples/s", "Bucket", "Ratio"]
        header += ["Steps' bytes a sample", "Requests a sample"]
        header += ["Episodes in 64 (global)", "To open"]
        cases = itertools.product(options.workloads, options.latencies)
        print_table(
            header, [isolated(compare, options.server, root, *case).value for case in cases]
        )


if __name__ == "__main__":
    main()
