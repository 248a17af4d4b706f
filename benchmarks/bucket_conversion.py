"""Requests, bytes and memory of a conversion between buckets: `python -m benchmarks.bucket_conversion`."""

import argparse
import dataclasses
import functools
import logging
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks import bags, workload
from benchmarks.harness import folder_bytes, isolated, print_machine, print_table
from benchmarks.slow_bucket import bucket, served
from pipelines.conversion import convert, rehearse
from pipelines.conversion.pipeline import Launch
from pipelines.conversion.run import Conversion
from pipelines.conversion.work import Work
from pipelines.conversion.worker import Job, Worker, assignments
from pipelines.sources.listing import absolute
from pipelines.sources.range_cache import range_cache
from trackway.text import in_bytes

TASK_COUNTS = (8, 60, 480)
BAG = {"fps": 30, "action": ["/command"], "observation": bags.STATES + bags.CAMERAS}


class MachinePerTask(Launch):
    """The worst that a cluster can do: no task finds anything that another has fetched."""

    def run(self, job: Job, *_: Any, **__: Any) -> None:
        for assignment in assignments(job.out):
            range_cache().clear()
            worker = Worker(job)
            worker.run(*assignment)
            worker.close()


def write_demos(path: Path, episodes: int, steps: int, **observations: Any) -> None:
    """A robomimic file. Each further observation is `(rows, h5py's options)`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(episodes):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = rng.random((steps, 7), np.float32)
            demo["obs/state"] = rng.random((steps, 32), np.float32)
            for name, (rows, options) in observations.items():
                demo.create_dataset(
                    f"obs/{name}", data=np.resize(rows, (steps, *rows.shape[1:])), **options
                )


def write_files(folder: Path, count: int, steps: int, **observations: Any) -> None:
    for number in range(count):
        write_demos(folder / f"{number}.hdf5", 1, steps + number % 7, **observations)


def sources() -> dict[str, tuple[Callable[[Path], object], dict[str, Any]]]:
    """How to write each into a folder, and the settings that convert it."""
    small, large = workload.photographs(200, (84, 84)), workload.photographs(100)
    gzip = {"compression": "gzip", "chunks": (1, 84, 84, 3)}
    return {
        "robomimic, 20 camera episodes": (
            lambda to: write_demos(to / "a.hdf5", 20, 200, camera=(small, {})),
            {},
        ),
        "The same, gzip": (
            lambda to: write_demos(to / "a.hdf5", 20, 200, camera=(small, gzip)),
            {},
        ),
        "HDF5, a file for each of 16 episodes": (
            lambda to: write_files(to, 16, 100, camera=(large, {})),
            {},
        ),
        "D4RL, a million steps": (lambda to: workload.write_states(to / "a.hdf5", 10**6), {}),
        "robomimic, 500 state episodes": (lambda to: write_demos(to / "a.hdf5", 500, 200), {}),
        "MCAP, one minute in 6 episodes": (
            lambda to: bags.write_recording(to / "bag", "mcap", 60),
            BAG | {"options": {"max_seconds": 10}},
        ),
    }


def new_output() -> str:
    return f"s3://out/{uuid.uuid4().hex}/1.0.0"


def counted_run(port: int, run: Callable[[], object]) -> tuple[int, int, int]:
    """The requests to OUT, those to the source, and the bytes that the source sent."""
    served(port, "raw"), served(port, "out")
    run()
    requests, size = served(port, "raw")
    return served(port, "out")[0], requests, size


def task_rows(root: Path, port: int) -> Iterator[tuple[Any, ...]]:
    for tasks in TASK_COUNTS:
        write_files(folder := root / f"raw/tasks-{tasks}", tasks, 100)
        url, total = f"s3://raw/{folder.name}", folder_bytes(folder)
        run = functools.partial(convert, url, new_output(), {"shard_bytes": 1})
        first, requests, size = counted_run(port, run)
        again, *_ = counted_run(port, run)
        yield tasks, first, f"{first / tasks:.1f}", requests, f"{size / total:.2f}", again


def source_row(root: Path, port: int, number: int, name: str) -> tuple[Any, ...]:
    write, settings = sources()[name]
    (folder := root / f"raw/source-{number}").mkdir(parents=True)
    write(folder)
    url, total, out = f"s3://raw/{folder.name}", folder_bytes(folder), new_output()
    _, requests, size = counted_run(port, lambda: convert(url, out, settings))
    conversion = lambda: Conversion(url, new_output(), settings, None, False)  # noqa: E731
    _, far_requests, far_size = counted_run(port, lambda: conversion().run(MachinePerTask([]), 1))
    tasks = len(Work(absolute(out)).finished())
    ratios = f"{size / total:.2f}", f"{far_size / total:.2f}"
    return name, in_bytes(total), tasks, requests, ratios[0], far_requests, ratios[1]


def rehearsal_row(root: Path, port: int) -> Iterator[tuple[Any, ...]]:
    """The estimate beside a conversion by one worker, whose time starts after planning."""
    write_files(root / "raw/many", 64, 100, camera=(workload.photographs(100), {}))
    estimate = rehearse("s3://raw/many", out := new_output())

    class Timed(MachinePerTask):
        def run(self, job: Job, *_: Any, **__: Any) -> None:
            served(port, "raw")
            start = os.times().elapsed
            super().run(job)
            self.seconds = os.times().elapsed - start

    conversion, launch = Conversion("s3://raw/many", out, {}, None, False), Timed([])
    to_out, to_source, _ = counted_run(port, lambda: conversion.run(launch, 1))
    shards = sum(path.stat().st_size for path in (root / out[5:]).glob("*.tfrecord-*"))
    yield "Output size", in_bytes(estimate.output_bytes), in_bytes(shards)
    yield "Worker-seconds", f"{estimate.worker_hours * 3600:.1f}", f"{launch.seconds:.1f}"
    yield "Requests to the source", estimate.source_requests, to_source
    yield "Requests to OUT", estimate.output_writes + estimate.output_reads, to_out


def resident_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) << 10


def worker_memory(warm_up: Job, job: Job) -> int:
    """The peak above what a worker holds once a small task has loaded its code."""
    for assignment in assignments(warm_up.out):
        Worker(warm_up).run(*assignment)
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    idle, worker = resident_bytes("VmRSS:"), Worker(job)
    for assignment in assignments(job.out):
        worker.run(*assignment)
    return resident_bytes("VmHWM:") - idle


def planned(source: str, out: str, settings: dict[str, Any]) -> Job:
    conversion = Conversion(source, out, settings | {"shard_bytes": 1 << 30}, None, False)
    plan, _ = conversion.plan_only()
    Work(absolute(out)).write_plan(plan)
    return dataclasses.replace(conversion.job(plan), cache="")


def memory_rows(root: Path) -> Iterator[tuple[Any, ...]]:
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 256, (8, 480, 640, 3), np.uint8)
    kinds: dict[str, tuple[int, dict[str, Any]]] = {
        "JPEGs of 360 kB": (600, {"camera": (noise, {})}),
        "JPEGs of 3 kB": (30_000, {"camera": (workload.photographs(64, (84, 84)), {})}),
        "float32 point clouds": (2000, {"points": (rng.random((8, 8192, 3), np.float32), {})}),
        "float64 point clouds": (1000, {"points": (rng.random((8, 8192, 3)), {})}),
    }
    writers: dict[str, tuple[Callable[..., object], int, dict[str, Any]]] = {
        name: (lambda to, n, more=more: write_demos(to / "a.hdf5", 2, n, **more), steps, {})
        for name, (steps, more) in kinds.items()
    }
    writers["A bag's JPEGs"] = (lambda to, n: bags.write_recording(to / "bag", "mcap", n), 150, BAG)
    for number, (name, (write, length, settings)) in enumerate(writers.items()):
        folders = [root / f"raw/memory-{number}-{size}" for size in (2, length)]
        for folder, size in zip(folders, (2, length), strict=True):
            folder.mkdir(parents=True)
            write(folder, size)
        ratios = []
        for place in (str(root) + "/", "s3://"):
            outs = [new_output().replace("s3://", place) for _ in folders]
            urls = [f"{place}raw/{folder.name}" for folder in folders]
            jobs = [planned(*pair, settings) for pair in zip(urls, outs, strict=True)]
            peak = isolated(worker_memory, *jobs).value
            largest = max(Work(absolute(outs[1])).record_sizes(0).values())
            ratios.append(f"{peak / largest:.2f}")
        yield name, in_bytes(largest), *ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ("tasks", "sources", "memory", "rehearsal")
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    logging.getLogger("trackway.convert").setLevel(logging.ERROR)  # The episodes repeat.
    print_machine()
    with tempfile.TemporaryDirectory() as folder, bucket(root := Path(folder), 0) as port:
        if only in (None, "tasks"):
            header = "Requests to OUT", "For each task", "To the source", "Source bytes read"
            print_table(("Tasks", *header, "To OUT, repeated"), task_rows(root, port))
        if only in (None, "sources"):
            header = "Requests", "Bytes read", "Cluster: requests", "Bytes read"
            rows = (source_row(root, port, *entry) for entry in enumerate(sources()))
            print_table(("Source", "Size", "Tasks", *header), rows)
        if only in (None, "memory"):
            print_table(("Episodes", "Largest", "On a disk", "Between buckets"), memory_rows(root))
        if only in (None, "rehearsal"):
            print_table(("", "Rehearsal", "Conversion"), rehearsal_row(root, port))


if __name__ == "__main__":
    main()
