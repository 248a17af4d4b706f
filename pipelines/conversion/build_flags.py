"""The flags of `tfds build` that choose the episodes and cut the shards."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pipelines.conversion.work import Plan, Planned, Task, Work
from trackway.errors import TrackwayError
from trackway.text import counted

log = logging.getLogger("trackway.convert")

_MARGIN = 0.9  # Sizes are planned from a few frames.


@dataclasses.dataclass(frozen=True)
class BuildFlags:
    """Those that were given, under the names that TFDS's `DownloadConfig` has for them.

    Attributes:
        max_examples_per_split: Only so many of each split's first episodes are converted.
        num_shards: Of each split. It overrides the two sizes, as in TFDS.
        min_shard_size: The bytes that shards are planned to reach.
        max_shard_size: The bytes that no shard of several episodes may pass.
    """

    max_examples_per_split: int | None = None
    num_shards: int | None = None
    min_shard_size: int | None = None
    max_shard_size: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.as_dict().items():
            if value < 1:
                raise TrackwayError(f"{name} is {value}. Give 1 or more, or leave it out.")

    def as_dict(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def cuts_shards(self) -> bool:
        return bool(self.num_shards or self.min_shard_size or self.max_shard_size)

    def first_episodes(self, episodes: Sequence[Planned]) -> list[Planned]:
        """Those that are to be converted."""
        counters = collections.defaultdict(itertools.count)  # type: ignore[var-annotated]
        limit = self.max_examples_per_split or len(episodes)
        return [episode for episode in episodes if next(counters[episode.split]) < limit]

    def cut(
        self, episodes: Sequence[Planned], sizes: Mapping[int, float], usual_bytes: float
    ) -> Iterator[list[Planned]]:
        """The episodes of each shard, given the bytes expected of each by id."""
        splits = collections.defaultdict(list)
        for episode in episodes:
            splits[episode.split].append(episode)
        if self.num_shards and self.num_shards > (most := max(map(len, splits.values()))):
            raise TrackwayError(
                f"--num_shards is {self.num_shards}, but the largest split has "
                f"{counted(most, 'episode')}. Ask for no more shards than that."
            )
        for name, split in splits.items():
            if self.num_shards and len(split) < self.num_shards:
                log.warning("--num_shards: %s has only %s.", name, counted(len(split), "episode"))
            weights = [sizes[episode.id] for episode in split]
            count = self.num_shards or int(
                sum(weights) // max(usual_bytes, self.min_shard_size or 0)
            )
            for run in _even_runs(weights, min(max(count, 1), len(split))):
                if self.max_shard_size and not self.num_shards:
                    yield from _packed(split[run], sizes, _MARGIN * self.max_shard_size)
                else:
                    yield split[run]

    def split_large_shards(self, work: Work, plan: Plan) -> Plan | None:
        """If finished shards are too large, remove their receipts and return a plan that cuts them."""
        if self.num_shards or not self.max_shard_size:
            return None
        episodes, tasks = {episode.id: episode for episode in plan.episodes}, list(plan.tasks)
        shards = collections.Counter(split for task in tasks for split in task.shards)
        for number, receipt in work.read_receipts([task.number for task in tasks]).items():
            [(split, stamp)] = receipt.shards.items()
            if stamp.size <= self.max_shard_size or stamp.episodes < 2:
                continue
            members = [episodes[key] for key in tasks[number].episodes]
            sizes = collections.defaultdict(int, work.record_sizes(number))  # 0 for a rejected one
            first, *others = (
                [e.id for e in r] for r in _packed(members, sizes, self.max_shard_size)
            )
            work.remove_receipts([number])
            tasks[number] = dataclasses.replace(tasks[number], episodes=first)
            for ids in others:
                tasks.append(Task(len(tasks), {split: shards[split]}, ids))
                shards[split] += 1
        return dataclasses.replace(plan, tasks=tasks) if tasks != plan.tasks else None


def _even_runs(weights: Sequence[float], count: int) -> Iterator[slice]:
    """Exactly `count` runs of about equal weight, of which none is empty."""
    middles = np.cumsum(weights) - np.array(weights) / 2
    start, total = 0, sum(weights)
    for number in range(1, count + 1):
        stop = int(np.searchsorted(middles, total * number / count, "right"))
        stop = min(max(stop, start + 1), len(weights) - (count - number))
        yield slice(start, stop)
        start = stop


def _packed(
    episodes: Sequence[Planned], sizes: Mapping[int, float], limit: float
) -> Iterator[list[Planned]]:
    run: list[Planned] = []
    total = 0.0
    for episode in episodes:
        if total and sizes[episode.id] and total + sizes[episode.id] > limit:
            yield run
            run, total = [], 0
        run.append(episode)
        total += sizes[episode.id]
    yield run
