"""What `trackway inspect` catches, and what it flags in vain: `python -m benchmarks.findings DATA`.

DATA is the folder of public datasets that `findings_data.py` lists. Faults of every kind are planted
in a quarter of a dataset's episodes at a time, and the checks learn what is usual from that dataset,
faults and all. False findings are counted on the untouched dataset.
"""

import argparse
import dataclasses
import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.faults import FAULTS, Dataset, Planted
from benchmarks.findings_data import (
    DATASETS,
    FAULTY_FIELDS,
    NOT_APPLICABLE,
    as_rlds,
    is_truly_faulty,
)
from benchmarks.harness import print_table
from trackway.data.stats.statistics import Accumulator
from trackway.data.storage import records
from trackway.data.storage.schema import TIMESTAMP
from trackway.inspection.calibration import calibrate
from trackway.inspection.findings import KINDS
from trackway.inspection.overview import Overview
from trackway.inspection.reading import Episode, EpisodeReader, Unread, language_key
from trackway.inspection.signals import WIDEST

FAULTS_OF_A_KIND, IN_A_SMALL_DATASET, FAULTY_SHARE, DRAWS = 30, 10, 0.25, 50
LEAST_CAUGHT, MOST_FLAGGED = 0.8, 0.02


@dataclasses.dataclass
class Tally:
    planted: int = 0
    caught: int = 0
    sound: int = 0
    flagged: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))

    def __str__(self) -> str:
        misses = (
            self.caught < LEAST_CAUGHT * self.planted or self.flagged > MOST_FLAGGED * self.sound
        )
        caught = f"{self.caught}/{self.planted}" if self.planted else "-"
        return f"{caught}, {self.flagged}/{self.sound}" + " MISS" * misses


def applies(kind: str, name: str, data: Dataset) -> bool:
    schema = data.overview.schema
    has_narrow_state = any(schema.steps[key].size <= WIDEST for key in data.states)
    needs = {
        "timestamp_gap": TIMESTAMP in schema.steps,
        "action_equals_state": data.has_actions and has_narrow_state,
        "lag": data.has_actions and has_narrow_state,
        "jump": has_narrow_state,
        "short": data.length >= 20,
        "blank_instruction": language_key(schema) is not None,
        **dict.fromkeys(("black_camera", "frozen_camera", "bad_frame"), bool(data.cameras)),
    }
    return needs.get(kind, True) and (name, kind) not in NOT_APPLICABLE


def measure(name: str, root: Path, kinds: Sequence[str], seed: int) -> dict[str, Tally]:
    overview = Overview.of(as_rlds(name, root))
    episodes = [episode for _, episode in _read(overview) if isinstance(episode, Episode)]
    data, tallies = (
        Dataset(overview, episodes, FAULTY_FIELDS.get(name, ())),
        {kind: Tally() for kind in KINDS},
    )
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    checks = calibrate(overview, episodes)
    for episode in episodes:
        sightings = [seen for seen in checks.add(episode) if seen.field not in data.ignored]
        for kind in FAULTS:
            flagged = [seen for seen in sightings if seen.kind == kind]
            false = [seen for seen in flagged if not is_truly_faulty(name, episode, seen)]
            tallies[kind] += Tally(sound=bool(false or not flagged), flagged=bool(false))
    count = FAULTS_OF_A_KIND if len(episodes) >= 20 else IN_A_SMALL_DATASET
    queue = [kind for kind in FAULTS if kind in kinds and applies(kind, name, data)] * count
    while queue:
        for kind, is_caught in _round(data, queue, rng):
            tallies[kind] += Tally(planted=1, caught=is_caught)
    if "constant" in kinds:
        tallies["constant"] = _dead_columns(data, rng)
    for kind in {"damaged", "unreadable"} & set(kinds):
        tallies[kind] = _broken_records(overview, kind, np.random.default_rng(seed))
    return tallies


def _read(overview: Overview) -> Iterator[tuple[int, Episode | Unread]]:
    """`train` alone: Bridge's `val` repeats it."""
    return EpisodeReader(overview).read("train", range(overview.episodes["train"]))


def _round(data: Dataset, queue: list[str], rng: np.random.Generator) -> Iterator[tuple[str, bool]]:
    """Plants some of the queue, and says of each fault whether it is reported at the right step."""
    hosts = [e for e in data.episodes if e.length >= min(30, data.length)]
    faulty: dict[int, tuple[str, Planted]] = {}
    while queue and len(faulty) < max(1, int(FAULTY_SHARE * len(data.episodes))):
        kind = queue.pop()
        draws = (hosts[at] for at in rng.integers(len(hosts), size=DRAWS))
        attempts = (FAULTS[kind](host, data, rng) for host in draws if host.id not in faulty)
        if planted := next(filter(None, attempts), None):
            faulty[planted.episode.id] = kind, planted
    episodes = [faulty[e.id][1].episode if e.id in faulty else e for e in data.episodes]
    checks = calibrate(data.overview, episodes)
    for kind, planted in faulty.values():
        if kind == "duplicate":  # Its original is in the dataset, whatever else was planted there.
            first = planted.episode.numbers[data.states[0]]
            checks.add(next(e for e in data.episodes if e.numbers[data.states[0]] is first))
        steps = [
            seen.step
            for seen in checks.add(planted.episode)
            if seen.kind == kind and seen.field not in data.ignored
        ]
        yield kind, any(not planted.steps or step in planted.steps for step in steps)


def _dead_columns(data: Dataset, rng: np.random.Generator) -> Tally:
    """`constant` is about columns, so this counts them. One is sound if it varies on 5% of steps."""
    key = data.states[0]
    values = np.vstack([episode.numbers[key] for episode in data.episodes], dtype=float)

    def is_reported(column: np.ndarray) -> bool:
        accumulator = Accumulator()
        accumulator.add(key, column[:, None])
        return bool(calibrate(data.overview, []).findings("train", accumulator.result()))

    low, high = np.quantile(values, [0.025, 0.975], axis=0)
    sound = values[:, high - low > 0.01 * np.abs(values).max(axis=0)].T
    # An unplugged sensor reads one value, at times with the last digits flickering.
    dead = [
        column[0] * (1 + rng.choice([0, 1e-5]) * rng.normal(size=len(column)))
        for column in sound[:10]
    ]
    return Tally(len(dead), sum(map(is_reported, dead)), len(sound), sum(map(is_reported, sound)))


def _broken_records(overview: Overview, kind: str, rng: np.random.Generator) -> Tally:
    """In a copy, every fourth record has a flipped bit, or is cut short under a right checksum."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(
            str(overview.folder), Path(scratch, "d"), copy_function=shutil.copyfile
        )
        place = 0
        for path in (folder / shard.name for shard in overview.shards["train"]):
            with path.open("rb") as file:
                spans = list(records.find_records(file, path))
                contents = [records.read_record(file, path, *span)[0] for span in spans]
            with path.open("wb") as file:
                for content in contents:
                    is_broken, place = place % 4 == 0, place + 1
                    if is_broken and kind == "unreadable":
                        content = content[: rng.integers(1, len(content))]
                    records.write_record(buffer := io.BytesIO(), content)
                    framed = bytearray(buffer.getvalue())
                    if is_broken and kind == "damaged":
                        framed[-5 - rng.integers(len(content))] ^= 1 << int(rng.integers(8))
                    file.write(framed)
        tally = Tally()
        for place, episode in _read(Overview.of(folder)):
            is_seen = isinstance(episode, Unread) and episode.is_damaged == (kind == "damaged")
            tally += Tally(1, is_seen) if place % 4 == 0 else Tally(0, 0, 1, is_seen)
        return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=("tuning", "held-out"), help="one half of the datasets")
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--seed", type=int, default=0)
    parsed = parser.parse_args()
    print(
        "Each cell is faults caught/planted, then sound episodes flagged/all. `-` does not apply."
    )
    for half in [parsed.only] if parsed.only else ["tuning", "held-out"]:
        names = [name for name in DATASETS if DATASETS[name].is_held_out == (half == "held-out")]
        results = [measure(name, parsed.data, parsed.kinds, parsed.seed) for name in names]
        cells = {kind: [result[kind] for result in results] for kind in parsed.kinds}
        print_table(
            (half.capitalize(), "All", *names),
            ((f"`{kind}`", sum(tallies, Tally()), *tallies) for kind, tallies in cells.items()),
        )


if __name__ == "__main__":
    main()
