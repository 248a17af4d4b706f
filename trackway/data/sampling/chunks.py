"""The stored steps behind a chunk's actions, at whatever rate the model runs."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from trackway.data.fields.codec import Spans
from trackway.data.sampling.rows import SampleRows


class ActionSteps(NamedTuple):
    """Arrays are [B, K], for K actions of the model."""

    targets: Any  # the stored step at which each begins, had the episode gone on
    steps: Any  # the same, clamped to the last real action
    spans: Spans | None  # for increments: all the stored steps that pass during each

    def are_flagged(self, rows: SampleRows, flag: str) -> Any:
        """[B, K, 1]: whether the stored `flag` is set at every step that an action draws on."""
        every = self.spans.steps if self.spans else [self.steps]
        return functools.reduce(operator.and_, (rows.read(flag, steps) > 0 for steps in every))


def action_steps(
    rows: SampleRows, now: Any, ahead: np.ndarray, last: Any, has_increments: bool, xp: Any = np
) -> ActionSteps:
    """For the actions that lie `ahead` [K] of the model's steps after `now` [B, 1] or [B, K].

    `last` [B] is the last stored action that counts, so an increment there is what remains. It is
    -1 in an episode that has only a filler.
    """
    targets, last = now + xp.asarray(rows.stride.offset(ahead)), xp.maximum(last, 0)[:, None]
    spans = None
    if has_increments and not rows.stride.is_one:
        offsets, shares = rows.stride.overlaps(ahead)
        passing = [now + xp.asarray(column) for column in offsets.T]
        spans = Spans(
            [xp.minimum(steps, last) for steps in passing],
            [
                (xp.astype(steps <= last, xp.float32) * column)[..., None]
                for steps, column in zip(passing, shares.T.astype(np.float32), strict=True)
            ],
        )
    return ActionSteps(targets, xp.minimum(targets, last), spans)
