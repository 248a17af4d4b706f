"""What only a comparison of all the episodes can show."""

import collections
from collections.abc import Mapping

from pipelines.conversion.work import Written


def disagreements(written: Mapping[int, Written]) -> dict[str, list[int]]:
    """Warnings about conventions that differ from the first episode's, each with its episodes' ids."""
    first: dict[str, str] = {}
    warned = collections.defaultdict(list)
    for number, entry in sorted(written.items()):
        for name, value in entry.conventions.items():
            if value != first.setdefault(name, value):
                text = f"Its {name} is {value}, and the first episode's is {first[name]}"
                warned[f"{text}. Convert each kind into a dataset of its own"].append(number)
    return dict(warned)


def all_unused(usual: list[str], written: Mapping[int, Written]) -> list[str]:
    """What the first episodes leave unstored, and what any other does."""
    later = (name for _, entry in sorted(written.items()) for name in entry.also_unused)
    return list(dict.fromkeys([*usual, *later]))
