"""An inspection from start to finish: learn what is usual from a sample, then check every episode."""

import collections
import dataclasses
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trackway.config import to_json_data
from trackway.data.stats.statistics import MAX_QUANTILE_WIDTH, Accumulator, Statistics
from trackway.data.storage.edits import Edits
from trackway.data.storage.index import index_name
from trackway.inspection.calibration import calibrate
from trackway.inspection.checks import Checks
from trackway.inspection.curation import active_steps
from trackway.inspection.edited import edited, kept_episodes, spread_over_kept
from trackway.inspection.findings import Finding, is_named
from trackway.inspection.overview import Overview
from trackway.inspection.reading import Episode, EpisodeReader, Unread
from trackway.inspection.signals import is_measurable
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
    lag: dict[str, Any] | None = None  # the usual one, in `steps` and `seconds`, and its `pairs`
    edits: Edits = dataclasses.field(default_factory=Edits)  # those that were applied
    trimmed_steps: int = 0  # that they took from the examined episodes
    active: dict[int, range] = dataclasses.field(default_factory=dict)  # of those with idle ends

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

    def edit_counts(self) -> dict[str, int] | None:
        """What the edits did. None if there were none."""
        if not self.edits.episodes:
            return None
        counts = self.edits.counts() | {"trimmed_steps": self.trimmed_steps}
        return {name: counts[name] for name in ("excluded", "trimmed", "trimmed_steps", "reworded")}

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
            "edits": self.edit_counts(),
            "lag": self.lag,
            "findings": [finding.as_json() for finding in self.findings],
            "verified": self.verified,
        }


def examine(
    overview: Overview,
    episodes: int | None = None,
    verify: bool = False,
    ignore: Sequence[str] = (),
    edits: Edits | None = None,
) -> Report:
    """`episodes` limits it to a sample. `ignore` names kinds of finding, or fields."""
    edits = edits or Edits()
    reader, places = EpisodeReader(overview), spread_over_kept(overview, episodes, edits)
    checks, accumulator = calibrated_checks(overview, ignore, edits), Accumulator()
    measured = next(iter(places), "train")
    lengths: dict[str, list[int]] = {split: [] for split in places}
    flagged: dict[int, tuple[str, int]] = {}
    active: dict[int, range] = {}
    trimmed_steps = 0
    passed: collections.Counter[str] = collections.Counter()
    with _progress("Examining", places) as bar:
        for split, split_places in places.items():
            for place, stored in reader.read(split, split_places):
                bar.update()
                if isinstance(stored, Unread):
                    if stored.is_damaged or not any(edits[n].exclude for n in stored.ids):
                        checks.add_unread(stored)
                    passed["records"] += not stored.is_damaged
                    continue
                passed["records"] += 1
                if edits[stored.id].exclude:
                    continue
                episode = edited(overview.schema, stored, edits)
                trimmed_steps += stored.length - episode.length
                lengths[split].append(episode.length)
                if sightings := checks.add(episode):
                    flagged[episode.id] = split, place
                    heeded = [seen for seen in sightings if not is_named(seen.kind, ignore)]
                    if (steps := active_steps(episode, heeded)) is not None:
                        active[episode.id] = steps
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
    return Report(
        overview,
        lengths,
        measured,
        statistics,
        findings,
        flagged,
        verified,
        checks.lag,
        edits,
        trimmed_steps,
        active,
    )


def sample_episodes(overview: Overview, edits: Edits | None = None) -> Iterator[Episode]:
    """Evenly through the dataset, and fewer where episodes are large."""
    usual_bytes = sum(overview.sizes.values()) / max(1, sum(overview.episodes.values()))
    count = int(np.clip(_SAMPLED_BYTES / max(1, usual_bytes), *_SAMPLED_EPISODES))
    edits = edits or Edits()
    return kept_episodes(overview, spread_over_kept(overview, count, edits), edits)


def _progress(label: str, places: dict[str, np.ndarray]) -> Any:
    total = sum(map(len, places.values()))
    return progress_bar(label, total, unit="episode", delay=_SECONDS_BEFORE_A_BAR)


def calibrated_checks(
    overview: Overview, ignore: Sequence[str], edits: Edits | None = None
) -> Checks:
    return calibrate(overview, sample_episodes(overview, edits), ignore)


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
