"""Learns what is usual for a dataset from a sample of its episodes, in one pass."""

from collections.abc import Iterable, Sequence

import numpy as np

from trackway.inspection import idle, motion, stuck
from trackway.inspection.checks import Checks
from trackway.inspection.dynamics import Dynamics, between
from trackway.inspection.jumps import jumps
from trackway.inspection.lag import measure_lag
from trackway.inspection.links import Pair
from trackway.inspection.overview import Overview
from trackway.inspection.reading import Episode
from trackway.inspection.signals import Signals, Usual

_MOST_KEPT, _VALUES_KEPT, _LEAST_STEPS_KEPT = 64, 80_000, 256  # episodes, and of each
_SHARE_THAT_HOLDS, _SHARE_THAT_RESETS = 0.3, 0.3


@np.errstate(invalid="ignore", over="ignore")
def calibrate(overview: Overview, sample: Iterable[Episode], ignore: Sequence[str] = ()) -> Checks:
    schema, (fps, names, _) = overview.schema, overview.description
    observed, acted = (Signals(schema, group, ignore, names) for group in ("observation", "action"))
    wide = Signals(schema, "observation", ignore, names, wide=True)
    seen: dict[Signals, list[Usual]] = {observed: [], wide: [], acted: []}
    extremes: dict[str, list[tuple[float, float]]] = {key: [] for key in wide.keys}
    lengths, longest, holds, rewards = [], [], [], []
    pairs: list[Pair] = []
    every = 1
    for number, episode in enumerate(sample):
        parts = [signals.of(episode) for signals in seen]
        for summaries, values in zip(seen.values(), parts, strict=True):
            summaries.append(Usual.of_episode(values))
        for key, of_episodes in extremes.items():
            of_episodes.append(motion.extremes(episode.real(key)))
        lengths.append(episode.length)
        longest.append(stuck.longest_holds(parts))
        if number % every:
            continue
        # What is usual is not known yet, so the episode is its own measure of rest.
        start, end = Dynamics({s: usuals[-1] for s, usuals in seen.items()}, fps).idle_ends(parts)
        holds.append(bool(end and idle.is_rewarded_hold(episode, end.step or 0)))
        rewards.append(idle.mean_reward(episode))
        pairs.append(_middle(parts[0][between(start, end)], parts[-1][between(start, end)]))
        if len(pairs) > _MOST_KEPT:
            pairs, every = pairs[::2], 2 * every
    usual = {s: Usual.of_episodes(summaries, len(s.names)) for s, summaries in seen.items()}
    pairs = _until_resets(observed, usual[observed], pairs)
    lag, links = measure_lag([pair for pair in pairs if all(part[2:].size for part in pair)], fps)
    streams = stuck.Streams(list(usual.items()), longest, links)
    reward = float(np.mean(rewards)) if sum(holds) > _SHARE_THAT_HOLDS * len(holds) else None
    dynamics = Dynamics(usual, fps, streams, lag, reward)
    ranges = {key: motion.usual_extremes(of_episodes) for key, of_episodes in extremes.items()}
    return Checks(schema, usual, float(np.median(lengths or [0])), dynamics, ranges)


def _until_resets(observed: Signals, usual: Usual, pairs: list[Pair]) -> list[Pair]:
    """At a reset the state and its commands leap together, which passes for a lag of 0.

    A few such episodes cannot move the median, and so keep all their steps.
    """
    stops = [
        next((seen.step for seen in jumps(observed, usual, state)), None) for state, _ in pairs
    ]
    if sum(map(bool, stops)) <= _SHARE_THAT_RESETS * len(pairs):
        return pairs
    return [(pair[0][:stop], pair[1][:stop]) for pair, stop in zip(pairs, stops, strict=True)]


def _middle(state: np.ndarray, actions: np.ndarray) -> Pair:
    """Few enough values to keep while the other episodes are read."""
    width = max(1, state.shape[1] + actions.shape[1])
    length = min(len(actions), max(_LEAST_STEPS_KEPT, _VALUES_KEPT // width))
    start = (len(actions) - length) // 2
    return state[start : start + length].copy(), actions[start : start + length].copy()
