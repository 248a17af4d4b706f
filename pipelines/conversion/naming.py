"""The names of a field's dimensions, and columns that an episode keeps in another order."""

from collections.abc import Sequence

from pipelines.sources.reader import BadSource


def alignment(names: Sequence[str], expected: Sequence[str], field: str) -> list[int] | None:
    """Where each expected column lies. None if the names are others altogether, and tell nothing."""
    if list(names) == list(expected):
        return list(range(len(names)))
    if sorted(names) == sorted(expected) and len(set(names)) == len(names):
        return [names.index(name) for name in expected]
    if any(name != other and name in expected for name, other in zip(names, expected, strict=True)):
        raise BadSource(
            f"{disagreement(names, expected)}, so one column would hold different joints. "
            "Convert it into a dataset of its own",
            field,
        )
    return None


def disagreement(names: Sequence[str], expected: Sequence[str]) -> str:
    return f"Its columns are {', '.join(names)}, and the other episodes' are {', '.join(expected)}"
