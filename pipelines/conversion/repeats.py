"""Episodes that repeat an earlier one, as those of a copy or a backup do."""

import collections
import math
from collections.abc import Mapping, Sequence

from pipelines.conversion.work import Planned, Written

_DIGESTS = 1 << 32


def repeats(episodes: Sequence[Planned], written: Mapping[int, Written]) -> dict[str, list[int]]:
    """A warning, with the ids of the episodes that it is about. Empty if none repeats."""
    originals: dict[tuple[int, int], Planned] = {}
    pairs = []
    for episode in episodes:
        # A robot at rest gives the same lone step twice.
        if (entry := written.get(episode.id)) and entry.steps > 1:
            original = originals.setdefault((entry.steps, entry.digest), episode)
            if original is not episode:
                pairs.append((episode, original))
    # Among very many episodes of one length, some digests agree by chance.
    lengths = collections.Counter(entry.steps for entry in written.values())
    chance = sum(math.comb(count, 2) for count in lengths.values()) / _DIGESTS
    if len(pairs) <= chance + 5 * math.sqrt(chance):
        return {}
    first = pairs[0][1]
    leaks = any(episode.split != original.split for episode, original in pairs)
    text = (
        f"It repeats an earlier episode, the first being {first.name}"
        + f" of {first.file}" * (first.file != ".")
        + ", and so counts twice"
        + ", even across splits" * leaks
        + ". If it is a copy or a backup, move it out of the source and convert into a new folder"
    )
    return {text: [episode.id for episode, _ in pairs]}
