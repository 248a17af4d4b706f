"""Export's memory at ten times the data, and its speed beside LeRobot's writer: `make benchmark-export`."""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.harness import folder_bytes, isolated, print_machine, print_table, private_bytes
from benchmarks.peers.environment import offline
from benchmarks.peers.footage import write_footage
from benchmarks.workload import IMAGE_EPISODE, STATE_EPISODE, write_states
from trackway.machine import usable_cores

DATA = Path("runs/benchmarks/export")
FPS, GROWTH = 10, 10
IMAGE_EPISODES, STATE_EPISODES = 10, 100
EXPORTS: dict[str, dict[str, Any]] = {
    "LeRobot": {"format": "lerobot"},
    "LeRobot, H.264": {"format": "lerobot", "video": True},
    "RLDS": {"format": "rlds"},
}
_THREADS = [{"image_writer_threads": n * usable_cores()} for n in (1, 2)]
_STREAMING: list[dict[str, Any]] = [{"streaming_encoding": True}, _THREADS[0]]
# LeRobot's writer: each storage, the export that it is compared with, and the settings to try.
PEERS = [
    ("PNG images", "LeRobot", _THREADS),
    ("H.264", "LeRobot, H.264", [{"vcodec": "h264"} | more for more in _STREAMING]),
    ("AV1, its default", "LeRobot, H.264", [{"vcodec": "libsvtav1"} | more for more in _STREAMING]),
]


class Result(NamedTuple):
    seconds: float  # after the imports
    whole_seconds: float
    peak_bytes: int
    size: int


def prepare(data: Path) -> None:
    """The same episodes as datasets of two sizes, and the smaller footage as LeRobot takes it."""
    from pipelines.conversion import convert

    shutil.rmtree(data, ignore_errors=True)
    # The peers' `Source` describes batches too, which play no part here.
    batches = dict.fromkeys(("batch_size", "n_obs", "n_action"), 1)
    config = batches | {"images": {"camera": [1, 1]}, "augment": {"scale_range": [1, 1]}}
    footage = write_footage(data / "footage", IMAGE_EPISODES, config).robomimic_file
    convert(footage, data / "images_1", {"fps": FPS})
    with tempfile.TemporaryDirectory() as name:
        for number in range(GROWTH):
            shutil.copytree(data / "images_1", Path(name, "copies", str(number)))
        convert(Path(name, "copies"), data / f"images_{GROWTH}")
        for times in (1, GROWTH):
            states = write_states(Path(name, "states.hdf5"), times * STATE_EPISODES * STATE_EPISODE)
            convert(states, data / f"states_{times}", {"fps": FPS})
    footage.unlink()
    (data / "ready").touch()


def run_export(dataset: Path, out: Path, settings: dict[str, Any], rows: int) -> float:
    import pipelines.conversion.pipeline  # noqa: F401 (Beam's import is not timed.)
    from pipelines.export import export

    task = {"task": "benchmark"} if settings["format"] == "lerobot" else {}
    start = time.perf_counter()
    exported = export(dataset, out, settings | task)
    assert exported and exported.splits["train"]["steps"] == rows
    return time.perf_counter() - start


def ask_lerobot(python: Path, source: Path, work: Path, request: dict[str, Any]) -> tuple[Any, int]:
    """Also gives the memory of this process, which only waits."""
    command: list[Any] = [python, "-m", "benchmarks.peers.lerobot_writer"]
    command += [source, json.dumps(request), work / "answer"]
    result = subprocess.run(command, env=offline(work), capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{result.stderr[-6000:]}\nlerobot failed at {request}.")
    return json.loads((work / "answer").read_text()), private_bytes(psutil.Process())


def size_and_remove(folder: Path) -> int:
    size = folder_bytes(folder)
    shutil.rmtree(folder)
    return size


def measure_export(dataset: Path, out: Path, settings: dict[str, Any], rows: int) -> Result:
    os.sync()
    start = time.perf_counter()
    seconds, peak = isolated(run_export, dataset, out, settings, rows)
    return Result(seconds, time.perf_counter() - start, peak, size_and_remove(out))


def measure_growth(data: Path, out: Path) -> dict[str, Result]:
    """Print the table of memory. Return the results on the smaller footage."""
    rows, on_footage = [], dict[str, Result]()
    sizes = {"images": IMAGE_EPISODES * IMAGE_EPISODE, "states": STATE_EPISODES * STATE_EPISODE}
    for kind, steps in sizes.items():
        for title, settings in EXPORTS.items():
            if kind == "states" and "video" in settings:
                continue
            small, large = (
                measure_export(data / f"{kind}_{n}", out, settings, n * steps) for n in (1, GROWTH)
            )
            on_footage.setdefault(title, small)
            growth = large.peak_bytes / small.peak_bytes
            peaks = (f"{result.peak_bytes / 1e6:,.0f}" for result in (small, large))
            speed = f"{GROWTH * steps / large.seconds:,.0f}", f"{large.size / 1e6:,.0f}"
            rows.append((f"{steps:,} steps of {kind}", title, *peaks, f"{growth:.2f}", *speed))
    memory = ("Peak MB", f"At {GROWTH}x", "Growth")
    print_table(("Data", "Export", *memory, f"Steps/s at {GROWTH}x", f"MB out at {GROWTH}x"), rows)
    return on_footage


def compare(python: Path, data: Path, work: Path, ours: dict[str, Result]) -> None:
    def cells(title: str, result: Result, ratio: str = "") -> tuple[str, ...]:
        times = f"{result.seconds:.1f}", ratio, f"{result.whole_seconds:.1f}"
        return title, *times, f"{result.peak_bytes / 1e6:,.0f}", f"{result.size / 1e6:.1f}"

    source = (data / "footage").absolute()
    rows = [
        cells("Trackway, JPEGs copied", ours["LeRobot"]),
        cells("Trackway, H.264", ours["LeRobot, H.264"]),
    ]
    tunings, _ = ask_lerobot(python, source, work, {"choices": [peer[2] for peer in PEERS]})
    for (storage, rival, _), tuning in zip(PEERS, tunings, strict=True):
        print(f"lerobot keeps {tuning}", flush=True)
        request, start = {"out": str(work / "out"), "tuning": tuning}, time.perf_counter()
        (seconds, waiting), peak = isolated(ask_lerobot, python, source, work, request)
        whole = time.perf_counter() - start
        result = Result(seconds, whole, peak - waiting, size_and_remove(work / "out"))
        rows.append(cells(f"lerobot, {storage}", result, f"{seconds / ours[rival].seconds:.1f}"))
    times = ("Seconds", "Over Trackway's", "With imports")
    print_table((f"{IMAGE_EPISODES * IMAGE_EPISODE:,} frames", *times, "Peak MB", "MB out"), rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.export", description=__doc__)
    parser.add_argument("--lerobot", type=Path, help="the Python of lerobot's environment")
    arguments = parser.parse_args()
    if arguments.lerobot and not arguments.lerobot.exists():
        parser.error(f"{arguments.lerobot} does not exist. `make benchmark-export` installs it.")
    print_machine()
    if not (DATA / "ready").exists():
        isolated(prepare, DATA)
    with tempfile.TemporaryDirectory() as name:
        ours = measure_growth(DATA, Path(name, "out"))
        if arguments.lerobot:
            compare(arguments.lerobot.absolute(), DATA, Path(name), ours)


if __name__ == "__main__":
    main()
