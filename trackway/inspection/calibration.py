"""Learns what is usual for a dataset from a sample of its episodes, in one pass."""

from collections.abc import Iterable, Sequence

import numpy as np

from trackway.inspection import stuck
from trackway.inspection.checks import Checks, Habits
from trackway.inspection.idle import rewards_of
from trackway.inspection.lag import measure_lag
from trackway.inspection.links import Pair
from trackway.inspection.overview import Overview
from trackway.inspection.reading import Episode
from trackway.inspection.signals import Signals, Usual

_MOST_KEPT, _VALUES_KEPT, _LEAST_STEPS_KEPT = 64, 60_000, 256  # episodes, and of each
_SHARE_THAT_HOLDS = 0.3


def calibrate(overview: Overview, sample: Iterable[Episode], ignore: Sequence[str] = ()) -> Checks:
    schema, (fps, names, _) = overview.schema, overview.description
    observed, acted = (Signals(schema, g, ignore, names) for g in ("observation", "action"))
    wide = Signals(schema, "observation", ignore, names, wide=True)
    seen: dict[Signals, list[Usual]] = {observed: [], wide: [], acted: []}
    lengths, longest, every = [], [], 1
    kept: list[Episode] = []
    with np.errstate(invalid="ignore", over="ignore"):
        for number, episode in enumerate(sample):
            lengths.append(episode.length)
            parts = [signals.of(episode) for signals in seen]
            for summaries, values in zip(seen.values(), parts, strict=True):
                summaries.append(Usual.of_episode(values))
            longest.append(stuck.longest_holds(parts))
            if number % every == 0:
                kept.append(_ending(episode, [*observed.keys, *acted.keys]))
            if len(kept) > _MOST_KEPT:
                kept, every = kept[::2], 2 * every
        usual = {s: Usual.of_episodes(summaries, len(s.names)) for s, summaries in seen.items()}
        pairs: list[Pair] = [
            (observed.of(episode)[: len(actions)], actions)
            for episode in kept
            if observed.keys and acted.keys and len(actions := acted.of(episode)) > 2
        ]
        lag, links = measure_lag(pairs, fps)
        streams = stuck.Streams(list(usual.items()), longest, links)
        del usual[wide]
        length = float(np.median(lengths or [0]))
        plain = Checks(schema, usual, length, Habits(fps))
        holds = np.mean([plain.ends_in_rewarded_hold(episode) for episode in kept] or [0])
    reward = None
    if holds >= _SHARE_THAT_HOLDS:
        reward = float(np.concatenate([rewards_of(episode) for episode in kept]).mean())
    habits = Habits(fps, wide, streams, lag, reward)
    return Checks(schema, usual, length, habits)


def _ending(episode: Episode, keys: Sequence[str]) -> Episode:
    """A copy of its last steps, with few enough values to keep while the rest are read."""
    width = sum(episode.numbers[key].shape[1] for key in keys)
    length = min(episode.length, max(_LEAST_STEPS_KEPT, _VALUES_KEPT // max(1, width)))
    numbers = {
        key: episode.numbers[key][-length:].copy()
        for key in episode.numbers.keys() & {*keys, "reward"}
    }
    return Episode(episode.split, episode.id, length, episode.has_filler, numbers, {}, {}, {})
