"""Checks that the header stamps of the chosen topics are times on one clock."""

from collections.abc import Mapping, Sequence

from pipelines.sources import BadSource

from .holding import Presence
from .part import SECOND
from .streams import Stream

_MOST_DISAGREEMENT, _NOTABLE_DISAGREEMENT = SECOND, SECOND // 10
_REMEDY = "Drop the option `clock`, so that every topic goes by its receive times"


def check_stamps(
    series: Mapping[Stream, Mapping[str, Presence]], others: Sequence[Stream]
) -> list[str]:
    """Refuse stamps that cannot be aligned, and return any warnings. `others` give no values."""
    stamped = [stream for stream in (*series, *others) if stream.uses_stamps]
    unstamped = [stream.topic for stream in (*series, *others) if not stream.uses_stamps]
    if not stamped:
        raise BadSource(f"No chosen topic has a header with a stamp other than zero. {_REMEDY}")
    for stream, presences in series.items():
        setback = max(presence.setback for presence in presences.values())
        if setback > _MOST_DISAGREEMENT:
            raise BadSource(
                f"The header stamps of {stream.topic} run backwards by {setback / SECOND:.3g} s. {_REMEDY}"
            )
    if unstamped:
        lags = {
            stream.topic: max(abs(median) for _, median, _ in stream.delays) for stream in stamped
        }
        topic = max(lags, key=lags.__getitem__)
        difference = lags[topic]
        text = (
            f"{unstamped[0]} has no header stamps and goes by its receive times, from which the "
            f"stamps of {topic} differ by {difference / SECOND:,.3f} s"
        )
    else:
        # Simulated time drifts from the receive times, so whole ranges are compared.
        least = {stream.topic: min(delay[0] for delay in stream.delays) for stream in stamped}
        most = {stream.topic: max(delay[2] for delay in stream.delays) for stream in stamped}
        behind, ahead = max(least, key=least.__getitem__), min(most, key=most.__getitem__)
        difference = least[behind] - most[ahead]
        text = (
            f"Against their receive times, the stamps of {behind} are {difference / SECOND:,.3f} s "
            f"behind those of {ahead}"
        )
    if difference > _MOST_DISAGREEMENT:
        raise BadSource(f"{text}, so they are on different clocks. {_REMEDY}")
    return [f"{text}."] if unstamped or difference > _NOTABLE_DISAGREEMENT else []
