"""Octo's mixture of 25 datasets beside the conventional recipe: `python -m benchmarks.open_x`."""

import argparse
import functools
import itertools
import json
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import trackway
from benchmarks.harness import (
    isolated,
    median_and_range,
    megabytes,
    print_machine,
    print_table,
    rate,
)
from benchmarks.open_x_data import encode_frame, make_episode, write_dataset
from benchmarks.open_x_schemas import SCHEMAS, SECOND_SPLITS, SUFFIX
from benchmarks.workload import photographs
from trackway.data.storage.schema import Field
from trackway.machine import usable_cores
from trackway.trees import map_leaves

SETTINGS: dict[str, Any] = {
    "batch_size": 256,
    "n_obs": 2,
    "n_action": 4,
    "images": {"primary": [256, 256], "wrist": [128, 128]},
    "resize": "area",
}

# Roughly the real datasets' thousands of steps, and the steps of an episode.
SIZES = {
    "fractal20220817_data": (3800, 43),
    "kuka": (2450, 12),
    "bridge_dataset": (2100, 36),
    "taco_play": (240, 66),
    "jaco_play": (78, 72),
    "berkeley_cable_routing": (42, 26),
    "roboturk": (190, 94),
    "nyu_door_opening_surprising_effectiveness": (20, 42),
    "viola": (76, 510),
    "berkeley_autolab_ur5": (98, 98),
    "toto": (330, 325),
    "language_table": (7000, 16),
    f"stanford_hydra_dataset{SUFFIX}": (360, 630),
    f"austin_buds_dataset{SUFFIX}": (34, 680),
    f"nyu_franka_play_dataset{SUFFIX}": (45, 98),
    f"furniture_bench_dataset{SUFFIX}": (3900, 770),
    f"ucsd_kitchen_dataset{SUFFIX}": (4, 26),
    f"austin_sailor_dataset{SUFFIX}": (350, 1470),
    f"austin_sirius_dataset{SUFFIX}": (280, 500),
    "bc_z": (6000, 140),
    f"dlr_edan_shared_control{SUFFIX}": (9, 86),
    f"iamlab_cmu_pickup_insert{SUFFIX}": (150, 230),
    "utaustin_mutex": (360, 240),
    "berkeley_fanuc_manipulation": (63, 150),
    "cmu_stretch": (25, 185),
}
LEAST_EPISODES = 11  # for `train[95%:]` to have one
PICTURES = 5  # of each size and encoding
PIXEL_ERROR = 3  # the largest mean difference between the two loaders' frames, in levels of 255

# A program of its own, so that the time includes every import.
OPENING = """
import json, sys, time
start = time.perf_counter()
import trackway
data = trackway.load(trackway.open_x("octo_magic_soup", sys.argv[1]) | json.loads(sys.argv[2]))
print(time.perf_counter() - start)
data.batch(0)
print(time.perf_counter() - start)
"""


@functools.cache
def encoded_pictures(field: Field) -> list[bytes]:
    pictures = photographs(PICTURES, (field.shape[0], field.shape[1]))
    return [encode_frame(picture, field) for picture in pictures]


def frames(key: str, field: Field, length: int) -> list[bytes]:
    """Each camera starts at another picture, so that the check can tell them apart."""
    first = len(key)
    return [encoded_pictures(field)[(first + step) % PICTURES] for step in range(length)]


def prepare(root: Path, fraction: float) -> None:
    """Write and index the datasets. Small ones get shorter episodes rather than too few."""
    for name, (thousands, usual_length) in SIZES.items():
        steps = 1000 * thousands * fraction
        count = max(round(steps / usual_length), LEAST_EPISODES)
        length = max(round(steps / count), 2)
        episodes = [
            make_episode(name, SCHEMAS[name], number, length, frames, f"do task {number}")
            for number in range(count)
        ]
        splits = {"train": episodes}
        if name in SECOND_SPLITS:
            splits = {
                "train": episodes[: -count // 10],
                SECOND_SPLITS[name]: episodes[-count // 10 :],
            }
        write_dataset(root, name, splits)
    data = load(root)
    data.batch(0)  # Compiles the kernels, once for an installation.
    size = sum(path.stat().st_size for path in root.rglob("*.tfrecord-*"))
    print(f"{sum(data.sizes.values()):,} training samples in {size / 1e9:.2f} GB", flush=True)
    os.sync()


def load(root: Path) -> Any:
    logging.disable(logging.WARNING)  # Each process would list the constant columns again.
    return trackway.load(trackway.open_x("octo_magic_soup", root) | SETTINGS)


def baseline(root: Path, tuning: tuple[Any, ...], **options: Any) -> Any:
    """It is handed our shares and statistics, as Octo's loader reads its own from a cache."""
    from benchmarks.conventional_open_x import Tuning, conventional

    data, moments = load(root), {}
    for name, fields in data.statistics.items():
        arm, proprio = ("action/translation", "action/rotation"), fields["observation/proprio"]
        mean, deviation = (np.concatenate([fields[key][k] for key in arm]) for k in ("mean", "std"))
        moments[name] = {
            "action": (np.append(mean, 0), np.append(deviation + 1e-8, 1)),
            "proprio": (proprio["mean"], np.add(proprio["std"], 1e-8)),
        }
    dataset = conventional(root, SETTINGS, data.shares, moments, Tuning(*tuning), **options)
    return dataset.as_numpy_iterator()


def check(root: Path, tuning: tuple[Any, ...]) -> float:
    """Each of the baseline's rows must be our sample of the same ids. Return the pixel error."""
    data, errors = load(root), []
    for batch in itertools.islice(baseline(root, tuning, shuffled=1000), 2):
        assert len(batch["ids"]) == len(data.batch(0)["step_id"])
        for row, (number, episode, step) in enumerate(batch["ids"].tolist()):
            ours = map_leaves(lambda leaf: leaf[0], data.sample(data.names[number], episode, step))
            np.testing.assert_allclose(batch["action"][row], ours["action"], 1e-3, 1e-3)
            np.testing.assert_allclose(
                batch["proprio"][row], ours["observation"]["state"], 1e-3, 1e-3
            )
            assert (batch["action_mask"][row][:, None] == ours["action_mask"]).all()
            assert batch["language_instruction"][row].decode() == ours["language_instruction"]
            for camera, pixels in ours["observation"]["image"].items():
                assert (batch[camera][row].shape, batch[camera].dtype) == (
                    pixels.shape,
                    pixels.dtype,
                )
                errors.append(np.abs(batch[camera][row] - pixels.astype(np.int16)).mean())
    assert max(errors) < PIXEL_ERROR, f"frames differ by {max(errors):.1f} levels"
    return float(max(errors))


def tune_baseline(root: Path, seconds: float) -> tuple[Any, ...]:
    """One setting at a time, keeping each change that helps."""
    from benchmarks.conventional_open_x import Tuning

    def trial(tuning: Tuning) -> float:
        result = rate(baseline(root, tuning, shuffled=1000), SETTINGS["batch_size"], seconds, 2)
        print(f"The baseline with {tuning}: {result:,.0f} samples/s", flush=True)
        return result

    rates = {Tuning(): trial(Tuning())}
    changes: list[dict[str, Any]] = [
        {"calls": 2 * usable_cores()},
        {"fast_dct": True},
        {"resize": "bilinear"},
    ]
    for change in changes:
        tuning = max(rates, key=rates.__getitem__)._replace(**change)
        rates[tuning] = trial(tuning)
    # Unpickling a `Tuning` would import TensorFlow.
    return tuple(max(rates, key=rates.__getitem__))


class Run(NamedTuple):
    rate: float  # samples/s
    cpu_seconds: float  # for each sample, which other jobs on the machine disturb less
    resident_bytes: int  # at the peak, with mapped pages


def run(root: Path, tuning: tuple[Any, ...] | None, seconds: float) -> Run:
    """Of the baseline, or with no tuning of our loader."""
    batches = baseline(root, tuning) if tuning else load(root).batches()
    size, clock = SETTINGS["batch_size"], []

    def stamped() -> Iterator[Any]:
        for batch in batches:
            clock.append(time.process_time())
            yield batch

    result = rate(stamped(), size, seconds, 3)
    settled = np.diff(clock[2:]).mean() / size
    return Run(result, settled, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def seconds_to_open(root: Path, cache: Path) -> list[float]:
    """Until `load` returns, and until the first batch. A cache that is empty has no statistics."""
    command = [sys.executable, "-c", OPENING, str(root), json.dumps(SETTINGS)]
    environment = os.environ | {"TRACKWAY_CACHE": str(cache)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [float(line) for line in result.stdout.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="less data, one round and no tuning")
    is_short = parser.parse_args().short
    fraction, rounds, seconds = (1 / 8000, 1, 4) if is_short else (1 / 2000, 3, 8)
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        root, cache = Path(name, "open_x"), Path(name, "cache")
        os.environ["TRACKWAY_CACHE"] = str(cache)
        isolated(prepare, root, fraction)
        openings = {
            "Statistics cached": [seconds_to_open(root, cache) for _ in range(rounds)],
            "Statistics measured": [seconds_to_open(root, cache / str(n)) for n in range(rounds)],
        }
        tuning = ("area",) if is_short else isolated(tune_baseline, root, seconds / 2).value
        error = isolated(check, root, tuning).value
        print(
            f"Both give the same samples. No frame differs by over {error:.1f} levels on average."
        )
        tunings = {
            "Trackway, `data.batches`": None,
            f"Baseline, {tuning[0]}": tuning,
            "Baseline, Lanczos 3": ("lanczos3", *tuning[1:]),
        }
        # In rounds, so that a slow spell of the machine falls on every contender alike.
        results = [
            [isolated(run, root, t, seconds) for t in tunings.values()] for _ in range(rounds)
        ]

    rates = np.array([[measured.value.rate for measured in one] for one in results])
    rows = []
    for column, loader in enumerate(tunings):
        ratios, runs = rates[:, 0] / rates[:, column], [one[column] for one in results]
        rows.append(
            (
                loader,
                f"{np.median(rates[:, column]):,.0f}",
                median_and_range(ratios) if column else "",
                f"{1000 * np.median([measured.value.cpu_seconds for measured in runs]):.1f} ms",
                megabytes(max(runs, key=lambda measured: measured.peak_bytes)),
                f"{max(measured.value.resident_bytes for measured in runs) / 1e6:,.0f} MB",
            )
        )
    header = "Loader", "Samples/s", "Trackway's rate over it", "CPU time a sample"
    print_table((*header, "Peak memory", "With mapped pages"), rows)
    print_table(
        ("Opening", "Until `load` returns", "Until the first batch"),
        [
            (case, *(f"{median:.1f} s" for median in np.median(times, axis=0)))
            for case, times in openings.items()
        ],
    )


if __name__ == "__main__":
    main()
