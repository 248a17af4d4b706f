"""Conversion beside a stock TFDS builder and bare JPEG encoding: `python -m benchmarks.conversion`."""

import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2

from benchmarks import workload
from benchmarks.harness import Measured, isolated, megabytes, print_machine, print_table
from trackway.machine import usable_cores

STEPS, FRAMES, REPEATS = 4_000_000, 40_000, 3


def trackway_seconds(raw: Path, warm_up: Path, out: Path) -> float:
    """A small conversion first takes the imports and the kernel loading out of the timing."""
    from pipelines.conversion import convert

    for source in (warm_up, raw):
        start = time.perf_counter()
        convert(source, out)
        elapsed = time.perf_counter() - start
        shutil.rmtree(out)
    return elapsed


def stock_seconds(raw: Path, out: Path) -> float:
    from benchmarks.stock_builder import build

    for most_episodes in (1, None):
        start = time.perf_counter()
        build(raw, out, most_episodes)
        elapsed = time.perf_counter() - start
        shutil.rmtree(out)
    return elapsed


def bare_encoding_seconds(count: int) -> float:
    """Frames that are already in memory and in OpenCV's channel order, on every core."""
    from pipelines.conversion.frames import DEFAULT_QUALITY

    frames, cores = workload.photographs(500), usable_cores()

    def encode(first: int) -> None:
        for number in range(first, count, cores):
            cv2.imencode(
                ".jpg", frames[number % len(frames)], [cv2.IMWRITE_JPEG_QUALITY, DEFAULT_QUALITY]
            )

    start = time.perf_counter()
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(encode, range(cores)))
    return time.perf_counter() - start


def median(*call: object) -> Measured:
    runs = []
    for _ in range(REPEATS):
        os.sync()  # Writing back the last run's files would take from this one's cores.
        runs.append(isolated(*call))  # type: ignore[arg-type]
    return Measured(
        statistics.median(run.value for run in runs), max(run.peak_bytes for run in runs)
    )


def main() -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        out, tiny = folder / "out", workload.write_states(folder / "tiny.hdf5", 2000)
        states = [workload.write_states(folder / f"{n}.hdf5", n) for n in (STEPS, 10 * STEPS)]
        images = [workload.write_images(folder / str(n), n) for n in (FRAMES, 10 * FRAMES)]
        few_images = workload.write_images(folder / "few", 100)

        state = [median(trackway_seconds, raw, tiny, out) for raw in states]
        bare = median(bare_encoding_seconds, FRAMES)
        image = [median(trackway_seconds, raw, few_images, out) for raw in images]
        stock_state, stock_image = (
            isolated(stock_seconds, raw[0], out) for raw in (states, images)
        )

    rows = [
        (f"{STEPS:,} state steps", STEPS, state[0], "stock TFDS", stock_state, "at least 20"),
        (f"{FRAMES:,} raw frames", FRAMES, image[0], "bare JPEG encoding", bare, "at least 0.7"),
        (f"{FRAMES:,} raw frames", FRAMES, image[0], "stock TFDS", stock_image, ""),
    ]
    print_table(
        ("Data", "Trackway, per second", "Beside", "Its rate", "Ratio", "Target"),
        [
            (
                data,
                f"{n / ours.value:,.0f}",
                other,
                f"{n / theirs.value:,.0f}",
                f"{theirs.value / ours.value:.2f}",
                target,
            )
            for data, n, ours, other, theirs, target in rows
        ],
    )
    print_table(
        ("Data", "Time", "At ten times the data", "Peak memory", "At ten times the data"),
        [
            (
                data,
                f"{one.value:.1f} s",
                f"{ten.value:.1f} s ({ten.value / one.value:.1f} times)",
                megabytes(one),
                f"{megabytes(ten)} ({ten.peak_bytes / one.peak_bytes - 1:+.0%})",
            )
            for data, (one, ten) in {rows[0][0]: state, rows[1][0]: image}.items()
        ],
    )


if __name__ == "__main__":
    main()
