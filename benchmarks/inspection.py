"""How soon `trackway inspect` prints, and finishes: `python -m benchmarks.inspection DATASET...`."""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.harness import TRACKWAY_COMMAND, print_machine, print_table
from trackway.inspection.overview import Overview
from trackway.text import in_bytes

ROUNDS = 3


def time_command(*arguments: str) -> tuple[float, float]:
    """Seconds to its first line, and to its end."""
    command, start = [*TRACKWAY_COMMAND, "inspect"], time.perf_counter()
    with subprocess.Popen(
        [*command, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout is not None
        process.stdout.readline()
        first = time.perf_counter() - start
        process.stdout.read()
    assert process.returncode == 0
    return first, time.perf_counter() - start


def measure(dataset: str) -> list[str]:
    overview = Overview.of(dataset)
    times = [time_command(dataset) for _ in range(ROUNDS)]
    with tempfile.TemporaryDirectory() as scratch:
        time_command(dataset, "--html", str(page := Path(scratch, "page.html")))
        sizes = sum(overview.sizes.values()), page.stat().st_size
    seconds = (f"{statistics.median(durations):.1f} s" for durations in zip(*times, strict=True))
    episodes = f"{sum(overview.episodes.values()):,}"
    return [dataset, episodes, in_bytes(sizes[0]), *seconds, in_bytes(sizes[1])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", metavar="DATASET")
    datasets = parser.parse_args().datasets
    print_machine()
    print_table(
        ("Dataset", "Episodes", "Size", "First line", "Done", "Page"), map(measure, datasets)
    )
