"""Conversion beside a stock TFDS builder and bare JPEG encoding: `python -m benchmarks.conversion`."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import workload
from benchmarks.harness import Measured, isolated, megabytes, print_machine, print_table
from trackway.machine import usable_cores

STEPS, FRAMES, ROUNDS = 4_000_000, 60_000, 3
STOCK_PART = 10  # The stock builder is slow and its rate is steady, so it converts a tenth.


def trackway_seconds(raw: Path, tiny: Path, out: Path) -> tuple[float, float]:
    """The time, and how much of it is start-up: a job of one episode for each worker process."""
    from pipelines.conversion import convert

    def timed(source: Path, *settings: Any, **options: Any) -> float:
        start = time.perf_counter()
        convert(source, out, *settings, **options)
        elapsed = time.perf_counter() - start
        shutil.rmtree(out)
        return elapsed

    timed(tiny)  # This process's own imports.
    start_up = timed(
        tiny, {"shard_bytes": 1}, beam_options=["--direct_running_mode=multi_processing"]
    )
    return timed(raw), start_up


def stock_seconds(raw: Path, out: Path, episodes: int) -> float:
    from benchmarks.stock_builder import build

    for most_episodes in (1, episodes):
        start = time.perf_counter()
        build(raw, out, most_episodes)
        elapsed = time.perf_counter() - start
        shutil.rmtree(out)
    return elapsed


def bare_encoding_seconds(count: int) -> float:
    """Frames that are already in memory, through the encoder that we use, on every core."""
    from pipelines.conversion.frames import DEFAULT_QUALITY, encode_jpeg

    frames, cores = workload.photographs(500), usable_cores()

    def encode(first: int) -> None:
        for number in range(first, count, cores):
            encode_jpeg(frames[number % len(frames)], DEFAULT_QUALITY)

    start = time.perf_counter()
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(encode, range(cores)))
    return time.perf_counter() - start


def median(runs: list[Measured]) -> Measured:
    return Measured(
        statistics.median(run.value for run in runs), max(run.peak_bytes for run in runs)
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        out, cores = folder / "out", usable_cores()
        states = [workload.write_states(folder / f"{n}.hdf5", n) for n in (STEPS, 10 * STEPS)]
        images = [workload.write_images(folder / str(n), n) for n in (FRAMES, 10 * FRAMES)]
        tiny_states = workload.write_states(folder / "tiny.hdf5", cores * workload.STATE_EPISODE)
        tiny_images = workload.write_images(folder / "tiny", cores * workload.IMAGE_EPISODE)
        start_ups = []

        def ours(raw: Path) -> Measured:
            os.sync()  # Writing back the last run's files would take from this one's cores.
            (seconds, start_up), peak = isolated(
                trackway_seconds, raw, tiny_images if raw.is_dir() else tiny_states, out
            )
            start_ups.append(start_up)
            return Measured(seconds, peak)

        # In rounds, so that a slow spell of the machine falls on every contender alike.
        rounds = [
            (ours(states[0]), ours(images[0]), isolated(bare_encoding_seconds, FRAMES))
            for _ in range(ROUNDS)
        ]
        state_once, image_once, bare = (median(list(runs)) for runs in zip(*rounds, strict=True))
        pairs = (state_once, ours(states[1])), (image_once, ours(images[1]))
        stock_state, stock_image = (
            isolated(stock_seconds, raw[0], out, steps // length // STOCK_PART)
            for raw, steps, length in (
                (states, STEPS, workload.STATE_EPISODE),
                (images, FRAMES, workload.IMAGE_EPISODE),
            )
        )

    start_up = statistics.median(start_ups)
    state, image = (
        [Measured(run.value - start_up, run.peak_bytes) for run in pair] for pair in pairs
    )
    stock_state, stock_image = (
        Measured(run.value * STOCK_PART, 0) for run in (stock_state, stock_image)
    )
    print(f"Starting the worker processes takes {start_up:.1f} s.")
    rows = [
        (f"{STEPS:,} state steps", STEPS, state[0], "stock TFDS", stock_state),
        (f"{FRAMES:,} raw frames", FRAMES, image[0], "bare JPEG encoding", bare),
        (f"{FRAMES:,} raw frames", FRAMES, image[0], "stock TFDS", stock_image),
    ]
    print_table(
        ("Data", "Trackway, per second", "Baseline", "Its rate", "Ratio"),
        [
            (
                data,
                f"{n / ours.value:,.0f}",
                other,
                f"{n / theirs.value:,.0f}",
                f"{theirs.value / ours.value:.2f}",
            )
            for data, n, ours, other, theirs in rows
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
