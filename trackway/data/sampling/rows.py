"""The steps that a batch is made of, as each feed supplies them."""

from typing import Any, NamedTuple, Protocol

from trackway.data.fields.codec import Read
from trackway.data.stride import ONE_TO_ONE, Stride
from trackway.errors import TrackwayError


class RowSource(Protocol):
    """One dataset as a feed holds it. `episodes` and `steps` are [B], in the feed's own arrays."""

    dataset_id: int

    def rows(self, episodes: Any, steps: Any) -> "SampleRows": ...

    def uniform(self, keys: Any, draw: int) -> Any:
        """Draw number `draw` in [0, 1) of each row."""

    def other_keys(self, keys: Any) -> Any:
        """Keys whose draws are independent of those of `keys`."""

    def anywhere(self, keys: Any) -> tuple[Any, Any]:
        """The episode and the step of a sample drawn evenly from them all, for each row."""

    def episode_ids(self, episodes: Any) -> Any: ...

    def stored_steps(self, episodes: Any, steps: Any) -> Any:
        """Where the steps lie in the stored episode, should a transform have dropped some."""

    def values(self, key: str, episodes: Any, steps: Any) -> Any:
        """A numeric field [B, ...], in its stored shape and type."""

    def texts(self, key: str | None, episodes: Any, steps: Any) -> Any:
        """A text field [B], or blanks for None."""


class SampleRows(NamedTuple):
    """B steps of one dataset, each with its episode's bounds. Arrays are [B], of the feed's `xp`.

    A goal sampler gets these, and returns the goals as a changed copy: `rows._replace(step=...)`,
    with `episode=...` too for goals in other episodes.
    """

    read: Read  # (stored key, steps [B, K]) to floats [B, K, D], in each row's episode
    step: Any
    last: Any  # the episode's last observation
    last_action: Any  # its last real action
    terminal: Any  # whether it terminated; known for transitions alone
    goal_draw: Any  # uniform in [0, 1); needed for goals alone
    episode: Any = None  # its place among the dataset's selected episodes
    source: Any = None  # a `RowSource`, or None for rows that lie in no dataset
    keys: Any = None  # from which each row's further draws follow
    goal: Any = None  # the goals' rows, once they are drawn
    stride: Stride = ONE_TO_ONE  # `step` counts stored steps. This gives those in the model's.

    def uniform(self, draw: int) -> Any:
        """A further draw [B] in [0, 1). Each `draw` from 1 on gives another, and 0 is `goal_draw`."""
        return self.source.uniform(self.keys, draw)

    def anywhere(self) -> "SampleRows":
        """For each row, a sample drawn evenly from its whole dataset. `stream` has none to give."""
        return self.source.rows(*self.source.anywhere(self.keys))


def in_one_episode() -> TrackwayError:
    return TrackwayError(
        "The `stream` feed sees one episode at a time, so it cannot draw goals from others. "
        "Use the `indexed` or the `device` feed."
    )
