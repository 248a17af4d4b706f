"""Camera frames beside bare full-size decoding: `python -m benchmarks.images`."""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import simplejpeg

from benchmarks import workload
from benchmarks.harness import isolated, print_machine, print_table
from trackway.machine import usable_cores

EPISODES, STEPS, BATCH_SIZE, HISTORY = 8, workload.IMAGE_EPISODE, 256, 2
LARGE, SMALL, RESIZED = (480, 640), (256, 256), (224, 224)
CROP = {"scale_range": [0.8, 1.0]}

# The stored size, the row's name, and the loader's settings.
CASES: list[tuple[tuple[int, int], str, dict[str, Any]]] = [
    (LARGE, "Whole frames", {}),
    (LARGE, "Crops of 0.95 to 1", {"augment": {"scale_range": [0.95, 1.0]}}),
    (LARGE, "Crops of 0.8 to 1", {"augment": CROP}),
    (LARGE, "Whole frames, `reduced_decoding` off", {"reduced_decoding": False}),
    (LARGE, "Whole frames, `area`", {"resize": "area"}),
    (SMALL, "Crops of 0.8 to 1", {"augment": CROP}),
    (SMALL, "Crops of 0.8 to 1, `area`", {"augment": CROP, "resize": "area"}),
]

Work = Callable[[], int]  # It returns the number of frames that it decoded.


class Cost(NamedTuple):
    """Seconds for one frame."""

    elapsed: float
    processor: float  # over all threads, so other jobs on the machine change it little


def prepare(folder: Path, size: tuple[int, int]) -> Path:
    from pipelines.conversion import convert

    name, pictures = "x".join(map(str, size)), workload.photographs(STEPS, size)
    with h5py.File(raw := folder / f"{name}.hdf5", "w") as file:
        file["pictures"] = pictures
        for number in range(EPISODES):
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/camera"] = file["pictures"]
            demo["actions"] = np.random.default_rng(number).random((STEPS, workload.ACTION))
    convert(raw, folder / name, {"val_fraction": 0})
    return folder / name


def load(folder: Path, settings: dict[str, Any]) -> Any:
    config = {"batch_size": BATCH_SIZE, "n_obs": HISTORY, "images": {"camera": RESIZED}}
    return workload.load(folder, config | settings)


def loading(data: Any) -> Work:
    steps = itertools.count()

    def work() -> int:
        # An episode's first frame fills its own history, and is decoded once.
        return int(np.minimum(data.batch(next(steps))["step_id"] + 1, HISTORY).sum())

    return work


def bare_decoding(data: Any, samples: int, history: int) -> Work:
    """The loader's decoder on every core, from memory, with no reading, resizing or batching."""
    places = np.divmod(np.arange(samples * history), STEPS)
    jpegs = [one.copy() for one in data.train["d"].source.frames("observation/camera", *places)]
    print(f"The frames average {np.mean([len(jpeg) for jpeg in jpegs]) / 1000:.1f} KB.")
    cores = usable_cores()
    pool = ThreadPoolExecutor(cores)

    def decode(first: int) -> int:
        return sum(len(simplejpeg.decode_jpeg(jpeg)) > 0 for jpeg in jpegs[first::cores])

    return lambda: sum(pool.map(decode, range(cores)))


def cost(work: Work) -> Cost:
    start, processor = time.perf_counter(), time.process_time()
    frames = work()
    return Cost((time.perf_counter() - start) / frames, (time.process_time() - processor) / frames)


def compare(work: Work, bare: Work, rounds: int) -> list[str]:
    """In turns of one batch, so that a slow spell of the machine falls on both alike."""
    pairs = [(cost(work), cost(bare)) for _ in range(rounds + 2)][2:]  # Two warm up.
    return [
        f"{1 / statistics.median(ours.elapsed for ours, _ in pairs):,.0f}",
        f"{1 / statistics.median(its.elapsed for _, its in pairs):,.0f}",
        f"{statistics.median(its.elapsed / ours.elapsed for ours, its in pairs):.2f}",
        f"{statistics.median(its.processor / ours.processor for ours, its in pairs):.2f}",
    ]


def report(folders: dict[tuple[int, int], Path], rounds: int) -> None:
    bare = {
        size: bare_decoding(load(folder, {}), BATCH_SIZE, HISTORY)
        for size, folder in folders.items()
    }
    rows = []
    for size, name, settings in CASES:
        data = load(folders[size], settings)
        reduction = data.structure.layouts["d"].cameras["camera"].reduction
        figures = compare(loading(data), bare[size], rounds)
        rows.append([f"{size[0]}x{size[1]}", name, f"1/{reduction}", *figures])
    header = ("Stored", "To 224x224", "Decoded at", "Frames/s", "Bare decoding")
    print_table((*header, "Ratio", "By CPU time"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="batches to time for each row")
    rounds = parser.parse_args().rounds
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        report({size: isolated(prepare, Path(name), size).value for size in (LARGE, SMALL)}, rounds)


if __name__ == "__main__":
    main()
