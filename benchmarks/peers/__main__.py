"""Trackway's loader beside Grain's and LeRobot's: `make benchmark-peers`."""

import argparse
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.harness import folder_bytes, median_and_range, print_machine, print_table
from benchmarks.loader import CROP
from benchmarks.peers.check import WrongBatch, check
from benchmarks.peers.contenders import PEERS, TRACKWAY, Contender
from benchmarks.peers.environment import Environment
from benchmarks.peers.footage import write_footage
from benchmarks.peers.source import PlainBatch, Source, Tuning
from benchmarks.peers.trial import stored_folder


@dataclass
class Row:
    title: str
    environment: Environment
    tuning: Tuning
    rates: list[float] = field(default_factory=list)
    pixel_errors: list[float] = field(default_factory=list)

    def measure(self, source: Source, seconds: float) -> None:
        """Add a round's rate, and check the batch that followed the timed ones."""
        self.rates.append(
            self.environment.ask("measure", tuning=self.tuning, seconds=seconds, save=True)
        )
        with np.load(self.environment.work / "batch.npz") as batch:
            try:
                self.pixel_errors.append(check(source, PlainBatch(**batch)))
            except WrongBatch as error:
                raise SystemExit(f"{self.title} gave a wrong batch. {error}") from error

    def bytes_on_disk(self) -> int:
        _, loader, work = self.environment
        return folder_bytes(stored_folder(work, loader, self.tuning["storage"]))


def tuned_rows(contender: Contender, environment: Environment) -> list[Row]:
    storages = list(contender.storages)
    answer = environment.ask("prepare", storages=storages, choices=contender.choices)
    for tuning, rate in answer["tried"]:
        print(f"{contender.loader}: {rate:7,.0f} samples/s with {tuning}", flush=True)
    if contender.choices:
        print(f"{contender.loader} keeps {answer['best']}", flush=True)
    return [
        Row(title, environment, answer["best"] | {"storage": storage})
        for storage, title in contender.storages.items()
    ]


def cells(row: Row, trackway: Row) -> tuple[object, ...]:
    ratios = [ours / theirs for ours, theirs in zip(trackway.rates, row.rates, strict=True)]
    return (
        row.title,
        f"{statistics.median(row.rates):,.0f}",
        "" if row is trackway else median_and_range(ratios),
        f"{row.bytes_on_disk() / 1e6:.1f}",
        f"{row.bytes_on_disk() / trackway.bytes_on_disk():.2f}",
        f"{statistics.mean(row.pixel_errors):.1f}",
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    parser.add_argument("environments", type=Path, help="holds a virtual environment for each peer")
    names = [peer.loader for peer in PEERS]
    parser.add_argument("--peers", nargs="+", choices=names, default=names)
    parser.add_argument("--episodes", type=int, default=20, help="of 100 steps each")
    # At the other benchmarks' 256, each of LeRobot's workers takes over a second for a batch.
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each row in each round")
    arguments = parser.parse_args()
    if arguments.episodes < 10 or not 16 <= arguments.batch_size <= 256:
        parser.error("To judge the shuffle, it needs 10 episodes or more and batches of 16 to 256.")
    if arguments.rounds < 1:
        parser.error("It needs at least one round.")
    arguments.pythons = {TRACKWAY.loader: Path(sys.executable)}
    for name in arguments.peers:
        arguments.pythons[name] = python = arguments.environments.absolute() / name / "bin/python"
        if not python.exists():
            parser.error(f"{python} does not exist. `make benchmark-peers` installs it.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        work, rows = Path(name), []
        config = CROP | {"batch_size": arguments.batch_size}
        source = write_footage(work / "source", arguments.episodes, config)
        for contender in (TRACKWAY, *PEERS):
            if python := arguments.pythons.get(contender.loader):
                rows += tuned_rows(contender, Environment(python, contender.loader, work))
        os.sync()
        # In rounds, so that a slow spell of the machine falls on every row alike.
        for _ in range(arguments.rounds):
            for row in rows:
                row.measure(source, arguments.seconds)
        speed = ("Samples/s", "Trackway's rate over it")
        print_table(
            ("Loader", *speed, "MB on disk", "Over Trackway's", "Pixel error"),
            [cells(row, rows[0]) for row in rows],
        )


if __name__ == "__main__":
    main()
