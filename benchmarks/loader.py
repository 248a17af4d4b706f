"""The loader beside the conventional tf.data recipe: `python -m benchmarks.loader`."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import pipelines
from benchmarks import workload
from benchmarks.harness import (
    drop_from_page_cache,
    isolated,
    megabytes,
    print_machine,
    print_table,
    rate,
)
from benchmarks.images import bare_decoding
from benchmarks.workload import load
from pipelines.tensorflow_setup import import_tensorflow
from trackway.machine import usable_cores

STEPS, FRAMES = 2_000_000, 10_000
SECONDS, ROUNDS = 3.0, 3

STATE: dict[str, Any] = {"batch_size": 256, "n_obs": 2, "n_action": 16}
CROP: dict[str, Any] = STATE | {
    "images": {"camera": [224, 224]},
    "augment": {"scale_range": [0.8, 1.0]},
}
COLOURS = {
    "brightness": 0.1,
    "contrast_range": [0.9, 1.1],
    "saturation_range": [0.9, 1.1],
    "hue": 0.05,
}
COLOUR: dict[str, Any] = CROP | {"augment": CROP["augment"] | COLOURS}
ON_DEVICE = COLOUR | {"augment": COLOUR["augment"] | {"on_device": True}}
CACHED = {"image_cache_bytes": 2 << 30}  # room for every frame

COMPARISONS = [
    ("State, `data.batch`", "baseline, state"),
    ("State, `data.batch`", "bare NumPy gather"),
    ("State, `data.batch`", "the same, with its indices ready"),
    ("State, `pipelines.feed`", "baseline, state"),
    ("State, `pipelines.feed` and a further stage", "baseline, state"),
    ("State, `pipelines.feed` and a further stage", "tf.data repeating one batch"),
    ("State, `pipelines.batches`", "baseline, state"),
    ("State, `stream`", "baseline, state"),
    ("Crop", "baseline, crop"),
    ("Crop and colour", "baseline, crop and colour"),
    ("Crop and colour", "bare JPEG decoding"),
    ("The accelerator augments", "bare JPEG decoding"),
    ("Crop, decoded cache", "baseline, crop"),
    ("Crop and colour, decoded cache", "baseline, crop and colour"),
]

Batches = Callable[[], Iterator[Any]]


def direct(folder: Path, config: dict[str, Any]) -> Batches:
    data, steps = load(folder, config), itertools.count()
    return lambda: map(data.batch, steps)


def fed(folder: Path, config: dict[str, Any]) -> Batches:
    data, starts = load(folder, config), itertools.count(0, 10**6)
    if config.get("image_cache_bytes"):  # The first epoch fills the cache.
        for step in range(data.sizes["d"] // config["batch_size"] + 1):
            data.batch(step)
    return lambda: pipelines.feed(data, next(starts)).as_numpy_iterator()


def fed_one_by_one(folder: Path, config: dict[str, Any]) -> Batches:
    """With a further tf.data stage, so that TensorFlow's own iterator hands over each batch."""
    data, starts = load(folder, config), itertools.count(0, 10**6)
    return lambda: pipelines.feed(data, next(starts)).take(-1).as_numpy_iterator()


def as_trainers_are_fed(folder: Path, config: dict[str, Any]) -> Batches:
    data, starts = load(folder, config), itertools.count(0, 10**6)
    return lambda: pipelines.batches(data, next(starts))


def tuned_baseline(folder: Path, config: dict[str, Any]) -> Batches:
    from benchmarks.conventional_loader import Tuning, conventional

    cores = usable_cores()
    if "images" in config:
        tunings = [
            Tuning(calls, "unbatch", fast) for calls in (-1, 2 * cores) for fast in (False, True)
        ]
    else:
        tunings = [
            Tuning(calls, flatten)
            for calls in (-1, 1, cores)
            for flatten in ("unbatch", "interleave")
        ]
    datasets = {tuning: conventional(folder, config, tuning) for tuning in tunings}
    best = max(datasets, key=lambda tuning: measure(datasets[tuning].as_numpy_iterator))
    print("The baseline's best tuning:", best, flush=True)
    return datasets[best].as_numpy_iterator


def decoding_alone(folder: Path) -> Batches:
    decode = bare_decoding(load(folder, STATE), STATE["batch_size"], STATE["n_obs"])
    return lambda: (decode() for _ in itertools.count())


def bare_gather(folder: Path, indices_are_ready: bool = False) -> Batches:
    """NumPy's `take` of the same windows, from flat arrays in memory: no normalising, masks or ids."""
    data, length, rng = load(folder, STATE), workload.STATE_EPISODE, np.random.default_rng(0)
    states, actions = (
        np.concatenate([values for _, values in data.columns("d", key)])
        for key in ("observation/state", "action")
    )
    back, ahead = np.arange(1 - STATE["n_obs"], 1), np.arange(STATE["n_action"])

    def draw(_: int) -> tuple[np.ndarray, np.ndarray]:
        steps = rng.integers(0, len(states), (STATE["batch_size"], 1))
        firsts = steps - steps % length
        return np.maximum(steps + back, firsts), np.minimum(steps + ahead, firsts + (length - 1))

    indices: Iterator[Any] = map(draw, itertools.count())
    if indices_are_ready:
        indices = itertools.cycle(list(itertools.islice(indices, STEPS // STATE["batch_size"])))
    return lambda: ((states.take(a, axis=0), actions.take(b, axis=0)) for a, b in indices)


def tf_data_alone(folder: Path) -> Batches:
    """One batch for ever: what taking an element out of tf.data costs by itself."""
    batch = load(folder, STATE).batch(0)
    return import_tensorflow().data.Dataset.from_tensors(batch).repeat().as_numpy_iterator


def measure(batches: Batches) -> float:
    return rate(batches(), STATE["batch_size"], SECONDS, warm_up=1.5)


def compare_rates(states: Path, images: Path) -> dict[str, float]:
    """In rounds, so that a slow spell of the machine falls on every contender alike."""
    contenders = {
        "baseline, state": tuned_baseline(states, STATE),
        "baseline, crop": tuned_baseline(images, CROP),
        "baseline, crop and colour": tuned_baseline(images, COLOUR),
        "bare JPEG decoding": decoding_alone(images),
        "tf.data repeating one batch": tf_data_alone(states),
        "bare NumPy gather": bare_gather(states),
        "the same, with its indices ready": bare_gather(states, indices_are_ready=True),
        "State, `data.batch`": direct(states, STATE),
        "State, `pipelines.feed`": fed(states, STATE),
        "State, `pipelines.feed` and a further stage": fed_one_by_one(states, STATE),
        "State, `pipelines.batches`": as_trainers_are_fed(states, STATE),
        "State, `stream`": fed(states, STATE | {"feed": "stream"}),
        "Crop": fed(images, CROP),
        "Crop and colour": fed(images, COLOUR),
        "The accelerator augments": fed(images, ON_DEVICE),
        "Crop, decoded cache": fed(images, CROP | CACHED),
        "Crop and colour, decoded cache": fed(images, COLOUR | CACHED),
    }
    rounds = [
        {name: measure(batches) for name, batches in contenders.items()} for _ in range(ROUNDS)
    ]
    return {name: statistics.median(rates[name] for rates in rounds) for name in contenders}


def run_for_memory(folder: Path, is_baseline: bool) -> None:
    if is_baseline:
        from benchmarks.conventional_loader import Tuning, conventional

        batches = conventional(folder, COLOUR, Tuning(-1, "unbatch")).as_numpy_iterator()
    else:
        batches = fed(folder, COLOUR)()
    for step, _ in enumerate(itertools.islice(batches, 40)):
        time.sleep(step % 20 == 5)  # A pause, as for validation, lets every buffer fill.


def seconds_to_first_batch(folder: Path, config: dict[str, Any]) -> float:
    """In a new process, counting the imports that `load` makes."""
    start = time.perf_counter()
    load(folder, config).batch(0)
    return time.perf_counter() - start


def cold_rate(folder: Path, config: dict[str, Any], batches: int) -> float:
    """The first batches after the dataset has been dropped from the page cache."""
    load(folder, config).batch(10**6)
    drop_from_page_cache(folder)
    data, start = load(folder, config), time.perf_counter()
    for step in range(batches):
        data.batch(step)
    return batches * config["batch_size"] / (time.perf_counter() - start)


def prepare(folder: Path) -> tuple[Path, Path, Path]:
    from pipelines.conversion import convert

    convert(workload.write_states(folder / "states.hdf5", STEPS), folder / "states")
    for frames in (FRAMES, 10 * FRAMES):
        convert(workload.write_images(folder / f"raw{frames}", frames), folder / str(frames))
    load(folder / str(FRAMES), COLOUR).batch(0)  # Compiles the kernels, once for an installation.
    os.sync()
    return folder / "states", folder / str(FRAMES), folder / str(10 * FRAMES)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        states, images, more_images = isolated(prepare, Path(name)).value
        rates = isolated(compare_rates, states, images).value
        one, ten = (isolated(run_for_memory, folder, False) for folder in (images, more_images))
        baseline = isolated(run_for_memory, images, True)
        cases = ((states, STATE), (more_images, COLOUR))
        first = [
            statistics.median(isolated(seconds_to_first_batch, *case).value for _ in range(ROUNDS))
            for case in cases
        ]
        cold = [
            isolated(cold_rate, *case, count).value
            for case, count in zip(cases, (2000, 20), strict=True)
        ]

    print_table(
        ("Workload", "Samples/s", "Beside", "Its samples/s", "Ratio"),
        [
            (a, f"{rates[a]:,.0f}", b, f"{rates[b]:,.0f}", f"{rates[a] / rates[b]:.2f}")
            for a, b in COMPARISONS
        ],
    )
    results = {
        "Peak memory, crop and colour": f"{megabytes(one)} (baseline {megabytes(baseline)})",
        "At ten times the data": f"{megabytes(ten)} ({ten.peak_bytes / one.peak_bytes - 1:+.0%})",
        "`load` to the first batch": f"state {first[0]:.2f} s, images {first[1]:.2f} s",
        "Samples/s from a cold page cache": f"state {cold[0]:,.0f}, images {cold[1]:,.0f}",
    }
    print_table(("Measure", "Result"), results.items())


if __name__ == "__main__":
    main()
