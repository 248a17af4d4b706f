"""An inspection from start to finish: learn what is usual from a sample, then check every episode."""

import collections
import dataclasses
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trackway.config import to_json_data
from trackway.data.stats.statistics import MAX_QUANTILE_WIDTH, Accumulator, Statistics
from trackway.data.storage.index import index_name
from trackway.inspection.checks import Checks
from trackway.inspection.findings import Finding
from trackway.inspection.overview import Overview
from trackway.inspection.reading import Episode, EpisodeReader, Unread, spread
from trackway.inspection.signals import Signals, Usual, is_measurable
from trackway.progress import progress_bar

REPORT_VERSION = 1
_SAMPLED_EPISODES, _SAMPLED_BYTES = (20, 200), 1 << 30
_SECONDS_BEFORE_A_BAR = 2


@dataclasses.dataclass(frozen=True)
class Report:
    overview: Overview
    lengths: dict[str, list[int]]  # of the examined episodes, by split
    measured_split: str
    statistics: Statistics
    findings: list[Finding]
    places: dict[int, tuple[str, int]]  # where each episode with a finding lies in its split
    verified: dict[str, int] | None  # how many records and indexes passed, if all were tried

    @property
    def is_damaged(self) -> bool:
        return any(finding.kind == "damaged" for finding in self.findings)

    def splits(self) -> dict[str, dict[str, Any]]:
        overview = self.overview
        return {
            split: {
                "episodes": episodes,
                "shards": len(overview.shards[split]),
                "bytes": overview.sizes[split],
                "examined": len(lengths := self.lengths[split]),
                "steps": sum(lengths),
                "lengths": {
                    name: int(pick(lengths or [0]))
                    for name, pick in (("min", min), ("median", np.median), ("max", max))
                },
            }
            for split, episodes in overview.episodes.items()
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": REPORT_VERSION,
            "path": str(self.overview.folder),
            "name": self.overview.name,
            **self.overview.description._asdict(),
            "splits": self.splits(),
            "schema": to_json_data(self.overview.schema),
            "statistics_split": self.measured_split,
            "statistics": self.statistics,
            "findings": [finding.as_json() for finding in self.findings],
            "verified": self.verified,
        }


def examine(
    overview: Overview,
    episodes: int | None = None,
    verify: bool = False,
    ignore: Sequence[str] = (),
) -> Report:
    """`episodes` limits it to a sample. `ignore` names kinds of finding, or fields."""
    reader, places = EpisodeReader(overview), spread(overview, episodes)
    checks, accumulator = calibrated_checks(overview, ignore), Accumulator()
    measured = next(iter(places), "train")
    lengths: dict[str, list[int]] = {split: [] for split in places}
    flagged: dict[int, tuple[str, int]] = {}
    passed: collections.Counter[str] = collections.Counter()
    with _progress("Examining", places) as bar:
        for split, split_places in places.items():
            for place, episode in reader.read(split, split_places):
                bar.update()
                if isinstance(episode, Unread):
                    checks.add_unread(episode)
                    passed["records"] += not episode.is_damaged
                    continue
                passed["records"] += 1
                lengths[split].append(episode.length)
                if checks.add(episode):
                    flagged[episode.id] = split, place
                if split == measured:
                    _measure(accumulator, episode)
    for part, fault in _verify_the_rest(overview, places) if verify else ():
        if fault:
            checks.add_unread(fault)
        passed[part] += not fault
    statistics = accumulator.result()
    findings = checks.findings(measured, statistics)
    findings = [
        finding for finding in findings if finding.kind == "damaged" or not finding.matches(ignore)
    ]
    verified = {part: passed[part] for part in ("records", "indexes")} if verify else None
    return Report(overview, lengths, measured, statistics, findings, flagged, verified)


def sample_episodes(overview: Overview) -> Iterator[Episode]:
    """Evenly through the dataset, and fewer where episodes are large."""
    usual_bytes = sum(overview.sizes.values()) / max(1, sum(overview.episodes.values()))
    count = int(np.clip(_SAMPLED_BYTES / max(1, usual_bytes), *_SAMPLED_EPISODES))
    reader = EpisodeReader(overview)
    for split, places in spread(overview, count).items():
        yield from (e for _, e in reader.read(split, places) if isinstance(e, Episode) and e.length)


def _progress(label: str, places: dict[str, np.ndarray]) -> Any:
    total = sum(map(len, places.values()))
    return progress_bar(label, total, unit="episode", delay=_SECONDS_BEFORE_A_BAR)


def calibrated_checks(overview: Overview, ignore: Sequence[str]) -> Checks:
    seen: dict[Signals, list[Usual]] = {
        Signals(overview.schema, group, ignore): [] for group in ("observation", "action")
    }
    lengths = []
    for episode in sample_episodes(overview):
        lengths.append(episode.length)
        for signals, summaries in seen.items():
            with np.errstate(invalid="ignore", over="ignore"):
                summaries.append(Usual.of_episode(signals.of(episode)))
    usual = {
        signals: Usual.of_episodes(summaries, len(signals.names))
        for signals, summaries in seen.items()
    }
    return Checks(overview.schema, usual, float(np.median(lengths or [0])))


def _measure(accumulator: Accumulator, episode: Episode) -> None:
    for key, values in episode.numbers.items():
        is_wanted = key.split("/")[0] in ("observation", "action", "reward")
        if is_wanted and values.shape[1] <= MAX_QUANTILE_WIDTH:
            real = episode.real(key)
            accumulator.add(key, real[is_measurable(real).all(axis=1)])


def _verify_the_rest(
    overview: Overview, examined: dict[str, np.ndarray]
) -> Iterator[tuple[str, Unread | None]]:
    """The records that were not examined, and the indexes."""
    reader = EpisodeReader(overview)
    rest = {s: np.setdiff1d(np.arange(n), examined[s]) for s, n in overview.episodes.items()}
    with _progress("Verifying", rest) as bar:
        for split, places in rest.items():
            for _, record in reader.records(split, places):
                bar.update()
                yield "records", record if isinstance(record, Unread) else None
            if (path := overview.folder / index_name(split)).exists():
                reason = f"{path} is damaged. Delete it, and the loader will make it again."
                yield "indexes", None if _is_sound_zip(path) else Unread(split, [], reason, True)


def _is_sound_zip(path: Any) -> bool:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError, ValueError):
        return False
