"""Numbers as they are written in logs: decimal points or commas, grouped thousands, true and false."""

import collections
import re
from collections.abc import Mapping

import numpy as np

from pipelines.sources import BadSource

from .cells import EXACT_INTEGERS, Cells

_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_SPELLINGS = str.maketrans({"\u2212": "-", "\u202f": " ", "\u2019": "'"})
_OTHER_MARK = {".": ",", ",": "."}
_PATTERNS = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}([{group}' ]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, group in _OTHER_MARK.items()
}
_LIST = re.compile(r"\[[][\s.+-]*\d[][\d\s.,eE+-]*\]")


def is_number(cell: str) -> bool:
    return any(_read(cell, mark) is not None for mark in _PATTERNS)


def is_numeric(cell: str) -> bool:
    """Whether it is a number, or a list of them."""
    return is_number(cell) or bool(_LIST.fullmatch(cell))


def parse_columns(
    columns: Mapping[str, np.ndarray], lines: np.ndarray, decimal: str | None
) -> dict[str, Cells]:
    """A column is text if most of its filled cells are no numbers. Numbers are float64."""
    plain = {name: _plain(cells) if decimal != "," else None for name, cells in columns.items()}
    marks = {name: _marks_shown(cells) for name, cells in columns.items() if plain[name] is None}
    if any(marks.values()) or any(_has_comma(columns[name]) for name in marks):
        # Now 1.234 may be a thousand, so the columns that parsed at once must give evidence too.
        marks = {name: _marks_shown(cells) for name, cells in columns.items()}
    in_file = set().union(*marks.values())
    parsed = {}
    for name, cells in columns.items():
        shown = marks.get(name) or in_file
        if (values := plain[name]) is not None and shown != {","}:
            parsed[name] = Cells(values, lines)
        else:
            parsed[name] = _parse(name, cells, lines, {decimal} if decimal else shown)
    return parsed


def _plain(cells: np.ndarray) -> np.ndarray | None:
    try:
        values = cells.astype(np.float64)
    except ValueError:
        return None
    if (np.strings.find(cells, "_") >= 0).any():  # Python reads the id 1_000 as a number.
        return None
    if (
        (np.abs(values) >= EXACT_INTEGERS).any()
        and np.strings.isdigit(cells).all()
        and values.max() < 1 << 63
    ):
        return cells.astype(np.int64)  # Nanosecond stamps and long ids would lose digits.
    return values


def _has_comma(cells: np.ndarray) -> bool:
    return any(map(is_number, cells[np.strings.find(cells, ",") >= 0].tolist()))


def _marks_shown(cells: np.ndarray) -> set[str]:
    """The decimal marks that some cell can only be read with."""
    shown = set()
    for mark, other in _OTHER_MARK.items():
        marked = cells[np.strings.find(cells, mark) >= 0].tolist()
        if any(_read(cell, other) is None and _read(cell, mark) is not None for cell in marked):
            shown.add(mark)
    return shown


def _parse(name: str, cells: np.ndarray, lines: np.ndarray, marks: set[str]) -> Cells:
    texts = cells.tolist()
    if 2 * sum(map(is_number, texts)) < sum(map(bool, texts)):
        return _lists(texts, lines) or Cells(np.array(texts, object), lines)
    values, unread = np.full(len(texts), np.nan), {}
    for row, cell in enumerate(texts):
        readings = {_read(cell, mark) for mark in marks or (_PATTERNS if "," in cell else ".")} - {
            None
        }
        if len(readings) > 1:
            raise BadSource(
                f"Line {lines[row]} has {cell!r}, which may hold a decimal mark or grouped "
                "thousands. Set `options.decimal` to '.' or ','",
                name,
            )
        if readings:
            values[row] = readings.pop()
        else:
            unread[int(lines[row])] = cell
    return Cells(values, lines, unread)


def _lists(texts: list[str], lines: np.ndarray) -> Cells | None:
    """A column of `[1, 2]` or `[1. 2.]`, as pandas writes lists and arrays."""
    if not all(text.startswith("[") for text in texts if text):
        return None
    try:
        rows = [np.array(re.findall(r"[^][,\s]+", text), np.float64) for text in texts]
    except ValueError:
        return None
    if not (width := collections.Counter(map(len, filter(len, rows))).most_common(1)):
        return None
    values, unread = np.full((len(rows), width[0][0]), np.nan), {}
    for row, numbers in enumerate(rows):
        if len(numbers) == values.shape[1] and texts[row].endswith("]"):
            values[row] = numbers
        else:
            unread[int(lines[row])] = texts[row]
    return Cells(values, lines, unread)


def _read(cell: str, mark: str) -> float | None:
    cell = cell.translate(_SPELLINGS)
    if not _PATTERNS[mark].fullmatch(cell):
        return _WORDS.get(cell.lower())
    return float(re.sub(f"[{_OTHER_MARK[mark]}' ]", "", cell).replace(",", "."))
