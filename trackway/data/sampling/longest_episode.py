"""Tells a transform, which sees one episode at a time, how long its dataset's longest one is."""

import contextvars
from collections.abc import Callable
from typing import Any

RETURN_TO_GO = "return_to_go"
# The column in which transformed episodes note the length that they were computed with.
LONGEST_EPISODE = "_longest_episode"

_RUNNING: contextvars.ContextVar["WithLongestEpisode"] = contextvars.ContextVar("transform")


class WithLongestEpisode:
    """A transform during which `longest_episode` answers, however deep the call.

    Attributes:
        length: The answer, in steps that have an action. None leaves each episode to itself.
        was_asked: Whether the transform has used it.
    """

    def __init__(self, transform: Callable, length: int | None) -> None:
        self._transform, self.length, self.was_asked = transform, length, False

    def __call__(self, trajectory: dict[str, Any]) -> Any:
        token = _RUNNING.set(self)
        try:
            return self._transform(trajectory)
        finally:
            _RUNNING.reset(token)


def longest_episode() -> int | None:
    """The steps of the longest episode of the dataset that a loader is transforming, or else None."""
    running = _RUNNING.get(None)
    if running is None or running.length is None:
        return None
    running.was_asked = True
    return running.length
