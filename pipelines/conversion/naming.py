"""The names of a field's dimensions, and columns that an episode keeps in another order."""

from collections.abc import Mapping, Sequence

from pipelines.sources.reader import BadSource
from trackway.data.fields.names import is_misplaced, reordering


def joined(parts: Mapping[str, Sequence[str] | None], widths: Mapping[str, int]) -> list[str]:
    """Names for parts side by side, by their sources. Empty if they would say nothing.

    An unnamed part goes by its source, so that the named ones can still be aligned.
    """
    if not any(parts.values()) and (len(parts) == 1 or max(widths.values()) > 1):
        return []
    named = [name for names in parts.values() for name in set(names or ())]
    is_ambiguous, columns = len(set(named)) < len(named), []
    for source, names in parts.items():
        if names:
            columns += [f"{source}/{name}" if is_ambiguous else name for name in names]
        else:
            width = widths[source]
            columns += [f"{source}[{n}]" if width > 1 else source for n in range(width)]
    return columns


def alignment(names: Sequence[str], expected: Sequence[str], field: str) -> list[int] | None:
    """Where each expected column lies. None if the names are others altogether, and tell nothing."""
    if list(names) == list(expected):
        return list(range(len(names)))
    order = reordering(names, expected)
    if order is None and is_misplaced(names, expected):
        raise BadSource(
            f"{disagreement(names, expected)}, so one column would hold different joints. "
            "Convert it into a dataset of its own",
            field,
        )
    return order


def disagreement(names: Sequence[str], expected: Sequence[str]) -> str:
    return f"Its columns are {', '.join(names)}, and the other episodes' are {', '.join(expected)}"
