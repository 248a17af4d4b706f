"""Signs that a log means something other than what its column names say."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pipelines.sources import natural_order

from .cells import Cells

_BOOKKEEPING = (
    r"(.*[._])?(time|timestamp|stamp|seq|log_?probs?|is_pad|rewards?|returns?)([._](s|ms|us|ns))?"
    r"|(episode|ep|reward|infos?)[._].*|action_mask"
)
_UNIX_TIME = 1e9
_CHANCE = 0.05
_EPISODES_TO_JUDGE = 3
_RESET_JUMP = 2  # times the move into the row before it


def odd_columns(columns: Mapping[str, Cells], role: str) -> Iterator[str]:
    """Of those that are taken for the observation or the action by default."""
    odd = [n for n, cells in columns.items() if re.fullmatch(_BOOKKEEPING, n) or _is_unix(cells)]
    if odd:
        yield (
            f"The {role} takes in {', '.join(odd)}, which may be a clock or bookkeeping. "
            f"Leave that out with `exclude`, or confirm it with `{role}`"
        )


def misleading_order(names: Sequence[str]) -> Iterator[str]:
    for first, second in itertools.pairwise(sorted(names)):
        if natural_order(first) > natural_order(second):
            yield (
                f"The loader sorts a state's fields as text, so {first} comes before {second}. "
                'For another order, list them in its `state` and set `field_order` to "declared"'
            )
            return


def late_actions(actions: np.ndarray, episodes: Sequence[np.ndarray]) -> Iterator[str]:
    """Dreamer's loggers begin each episode with a row of zeros."""
    is_zero = np.count_nonzero(actions, axis=1) == 0
    starts = np.array([rows[:2] for rows in episodes if len(rows) > 2], int).reshape(-1, 2)
    # An operator who has not moved yet gives zeros in the second row too.
    if not len(starts) or not is_zero[starts[:, 0]].all() or is_zero[starts[:, 1]].all():
        return
    if np.delete(is_zero, starts[:, 0]).mean() ** len(starts) <= _CHANCE:
        yield (
            "Its first action is zero, unlike the rest. If each row has the action that led to "
            "it, the actions are one step late: set `options.observed_after_action=true`; if not, "
            "set it to false"
        )


def reset_rows(
    states: np.ndarray, rewards: np.ndarray | None, pairs: Sequence[tuple[np.ndarray, np.ndarray]]
) -> Iterator[str]:
    """`pairs` has the rows of an ended episode and of the next one in the same environment."""
    pairs = [(before, rows) for before, rows in pairs if len(rows) > 1]
    if not pairs or not states.size:
        return
    last, first, second = np.array([(before[-1], *rows[:2]) for before, rows in pairs]).T
    spread = np.nanstd(states, axis=0) + 1e-12
    into, out_of = (
        np.linalg.norm((states[b] - states[a]) / spread, axis=1)
        for a, b in ((last, first), (first, second))
    )
    is_unrewarded = rewards is None or not rewards[first].any()
    has_evidence = (rewards is not None and rewards.any()) or len(pairs) >= _EPISODES_TO_JUDGE
    if is_unrewarded and has_evidence and np.median(out_of) > _RESET_JUMP * np.median(into):
        yield (
            "The state jumps after the first row of its episodes, and not before. If that row only "
            "resets the environment, as in Gymnasium's vector environments, set "
            "`options.autoreset=next_step`; if not, set it to disabled"
        )


def _is_unix(cells: Cells) -> bool:
    values = cells.values
    if values.ndim > 1 or len(values) < 2 or not cells.is_numeric:
        return False
    return bool(values[0] >= _UNIX_TIME and (values[1:] > values[:-1]).all())
