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
    """B steps of one dataset, each with the bounds of its episode.

    A goal sampler gets these, and returns the goals as a changed copy: `rows._replace(step=...)`.
    For goals in other episodes, it replaces `episode` too. The arrays are `[B]`, and belong to the
    feed's array namespace.

    Attributes:
        read: A function from a stored key and steps `[B, K]` to that field's values in each row's
            episode. They are floats `[B, K, D]`, in the stored units.
        step: Each row's step in its episode. It counts stored steps.
        last: The step of the episode's last observation.
        last_action: The step of its last real action.
        terminal: Whether the episode terminated. It is known only with `transitions`.
        goal_draw: The draw from 0 up to 1 that a goal sampler gets as `uniform`.
        episode: The episode's place among the dataset's selected episodes.
        source: The dataset as the feed holds it, or None for rows that lie in no dataset.
        keys: Each row's key, from which its further draws follow.
        goal: The goals' rows, once they are drawn.
        stride: The stored steps in one step of the model. `stride.offset(n)` gives those in n.

    Examples:
        Half of these goals are the episode's end, and the others lie anywhere in the dataset:

        >>> import dataclasses, trackway
        >>> @dataclasses.dataclass(frozen=True)
        ... class EitherConfig:
        ...     share: float = 0.5
        >>> @trackway.register_goal_sampler("either", EitherConfig)
        ... def either(config, rows, uniform, xp):
        ...     others, is_random = rows.anywhere(), rows.uniform(1) < config.share
        ...     return rows._replace(
        ...         episode=xp.where(is_random, others.episode, rows.episode),
        ...         step=xp.where(is_random, others.step, rows.last),
        ...     )
        >>> data = trackway.load({"datasets": {"demos": {"path": "data/demos"}}, "goal": "either"})
        >>> sorted(data.batch(0)["goal"])
        ['episode_id', 'state', 'step_id']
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
        """Draw a further number for each row. The batch remains a function of its step.

        Args:
            draw: Which draw to take. Each number from 1 on gives another, and 0 gives `goal_draw`.

        Returns:
            Floats `[B]`, from 0 up to 1.
        """
        return self.source.uniform(self.keys, draw)

    def anywhere(self) -> "SampleRows":
        """Draw a sample for each row, evenly from its whole dataset.

        Returns:
            The B drawn samples.

        Raises:
            TrackwayError: The feed is `stream`, which sees one episode at a time.
        """
        return self.source.rows(*self.source.anywhere(self.keys))


def in_one_episode() -> TrackwayError:
    return TrackwayError(
        "The `stream` feed sees one episode at a time, so it cannot draw goals from others. "
        "Use the `indexed` or the `device` feed."
    )
