"""Where the messages of a marker topic begin and end episodes."""

from collections.abc import Iterator, Sequence

from .part import EARLIEST, LATEST
from .streams import Stream


def breaks(marker: Stream, stop_words: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The stretches between episodes, without their ends."""
    stopped: int | None = EARLIEST
    for time, begins in _events(marker, {word.lower() for word in stop_words}):
        if begins:
            yield time - 1 if stopped is None else stopped, time
            stopped = None
        elif stopped is None:
            stopped = time - 1
    if stopped is not None:
        yield stopped, LATEST


def _events(marker: Stream, stop_words: set[str]) -> list[tuple[int, bool]]:
    """Times, and whether an episode begins or ends then."""
    events: list[tuple[int, bool]] = []
    previous, has_changed = None, False
    for time, message in marker.messages():
        value = getattr(message, "data", None)
        if isinstance(value, str):
            events.append((time, value.strip().lower() not in stop_words))
        elif not isinstance(value, int | float):
            events.append((time, True))
        elif value != previous or not has_changed:
            # A value that ever changes is a state, which may be repeated. One that never does is a pulse.
            if previous not in (None, value) and not has_changed:
                events, has_changed = events[:1], True
            events.append((time, value is not False))
            previous = value
    return sorted(events, key=lambda event: event[0])
