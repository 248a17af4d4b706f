"""Plain text for a terminal."""

import textwrap
from collections.abc import Mapping, Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def split_totals(splits: Mapping[str, Mapping[str, int]], unit: str = "step") -> str:
    """Such as `train: 9 episodes, 180 steps; val: 1 episode, 20 steps`."""
    return "; ".join(
        f"{name}: {counted(totals['episodes'], 'episode')}, {counted(totals['steps'], unit)}"
        for name, totals in splits.items()
    )


def in_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def first_few(names: Sequence[str], shown: int) -> str:
    more = len(names) - shown
    return ", ".join(names[:shown]) + f" and {more} more" * (more > 0)


def one_line(cause: str | BaseException) -> str:
    """Another program's error in 500 characters at most, without a traceback or a final full stop."""
    text = cause if isinstance(cause, str) else f"{type(cause).__name__}: {cause}"
    before, traceback, frames = text.rpartition("Traceback (most recent call last)")
    if traceback:  # The exception is the first line that is not indented.
        text = next((line for line in frames.splitlines()[1:] if line[:1].strip()), before)
    words = textwrap.wrap(" ".join(text.split()), 500) or [""]
    return words[0].rstrip(".: ") + " …" * (len(words) > 1)


def printable(text: str) -> str:
    """Names come from the data, whose control characters must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns line up on the left, and the rest, which are numbers, on the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if at < left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)
