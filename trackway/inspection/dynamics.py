"""Runs the checks of how an episode moves. One fault can look like another, so they run together."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trackway.inspection import idle
from trackway.inspection.copies import copied_actions
from trackway.inspection.findings import Sighting
from trackway.inspection.jumps import jumps
from trackway.inspection.lag import Lag
from trackway.inspection.reading import Episode
from trackway.inspection.signals import Signals, Usual
from trackway.inspection.stuck import Stall, Streams

_MOST_JUMPS = 10  # Each is a line of the report, and judging one takes a pass over the episode.


@dataclasses.dataclass(frozen=True)
class Dynamics:
    """What a sample has shown of a dataset. A check whose part is missing is left out."""

    usual: Mapping[Signals, Usual]  # for the state, then any wide fields, and last the actions
    fps: float | None = None
    streams: Streams | None = None
    lag: Lag | None = None
    hold_reward: float | None = None  # the mean reward, if episodes often end in a rewarded hold

    def look(self, episode: Episode, parts: Sequence[np.ndarray]) -> Iterator[Sighting]:
        """`parts` are the episode's values, for each of `usual`."""
        (observed, of_state), *_, (acted, _) = self.usual.items()
        state, actions = parts[0], parts[-1]
        stalls = list(self.streams.stalls(parts)) if self.streams else []
        leaps = jumps(observed, of_state, state, _stale_values(stalls, state))
        resets = list(itertools.islice(leaps, _MOST_JUMPS))
        # An object that has rested until a reset is not stuck.
        stalls = [stall for stall in stalls if all(stall.steps.stop != r.step for r in resets)]
        copies = copied_actions(observed, acted, state, actions)
        faults = [*resets, *copies, *(stall.sighting for stall in stalls)]
        yield from faults
        start, end = self.idle_ends(parts)
        if self.lag and not faults:
            yield from self.lag.look(*(part[between(start, end)] for part in (state, actions)))
        if start:
            yield start
        is_stuck_at_end = any(stall.steps.stop == len(actions) for stall in stalls)
        if end and not is_stuck_at_end and not self._is_the_task(episode, end):
            yield end

    def idle_ends(self, parts: Sequence[np.ndarray]) -> tuple[Sighting | None, Sighting | None]:
        (usual, moving), actions = self._witness(parts), parts[-1]
        if not len(actions):
            return None, None
        # A gripper that opens is no rest, also if only its command shows it, or it is seldom used.
        *_, of_actions = self.usual.values()
        rows = np.arange(len(moving)).clip(max=len(actions) - 1)
        switches = np.hstack([moving[:, usual.span == 0], actions[:, of_actions.step == 0][rows]])
        return (
            next(idle.idle_start(usual, moving, actions, switches, self.fps), None),
            next(idle.idle_end(usual, moving, switches, self.fps), None),
        )

    def motion(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """[T, D], the columns that show motion, each in units of its usual range."""
        usual, moving = self._witness(parts)
        return moving[:, usual.shows_motion] / usual.span[usual.shows_motion]

    def _witness(self, parts: Sequence[np.ndarray]) -> tuple[Usual, np.ndarray]:
        """The state, or else the first thing that there is in its place."""
        pairs = list(zip(self.usual.values(), parts, strict=True))
        return next((pair for pair in pairs if pair[1].shape[1]), pairs[0])

    def _is_the_task(self, episode: Episode, end: Sighting) -> bool:
        reward = self.hold_reward
        return reward is not None and idle.is_rewarded_hold(episode, end.step or 0, reward)


def between(start: Sighting | None, end: Sighting | None) -> slice:
    """The rows between an episode's idle ends."""
    return slice(start.step if start else None, end.step if end else None)


def _stale_values(stalls: Sequence[Stall], state: np.ndarray) -> np.ndarray:
    is_stale = np.zeros(state.shape, bool)
    for _, steps, columns in stalls:
        columns = columns[columns < state.shape[1]]
        is_stale[steps, columns] = True
        if len(columns):  # The leap into a dropout belongs to it.
            is_stale[steps.start - 1, columns] |= state[steps.start, columns] == 0
    return is_stale
