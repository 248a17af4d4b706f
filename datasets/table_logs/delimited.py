"""Reads delimited text as people and spreadsheets save it. What is ambiguous is refused."""

import collections
import csv
import dataclasses
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pipelines.sources import BadSource

from . import decimals
from .cells import Cells, column_name, refuse_equal_names

# With decimal commas, a comma splits evenly too, so it is tried after the unmistakable ones.
_SEPARATORS = ("\t", ";", "|", ",", " ")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_ROWS_SAMPLED = 200
_ROWS_AT_ONCE = 20_000

Row = tuple[int, list[str]]  # a line number, and its cells


def read_delimited(
    data: bytes, options: Any, keeps_text: Callable[[str], bool]
) -> tuple[dict[str, Cells], list[str], np.ndarray]:
    """The columns, the names of the empty ones, and the rows that follow a repeated header."""
    text = _decode(data, options.encoding).rstrip("\x1a")
    # What is equal to the eye is equal here.
    text = unicodedata.normalize("NFC", text).replace("\u00a0", " ")
    hint = re.match(r'"?sep=(.)"?\s*[\r\n]', text, re.IGNORECASE)
    separator = options.separator or (hint[1] if hint else _find_separator(text))
    sample = list(itertools.islice(_rows(text, separator), _ROWS_SAMPLED))
    header_line, header = _find_header(sample, options.header_line)
    names = [column_name(cell, number) for number, cell in enumerate(header)]
    repeats: list[int] = []

    def body() -> Iterator[Row]:
        previous = 0
        for line, cells in _rows(text, separator):
            if cells == header:  # Joined files repeat it.
                repeats.append(line)
            elif line > header_line:
                if line > previous + 1:
                    _refuse_swallowed_rows(cells, separator, len(header), previous)
                yield line, cells
            previous = line

    lines, texts = _by_column(body(), len(names))
    filled = [
        (name, cells) for name, cells in zip(names, texts, strict=True) if (cells != "").any()
    ]
    refuse_equal_names([name for name, _ in filled], f"Line {header_line}")
    columns = decimals.parse_columns(dict(filled), lines, options.decimal)
    for name, cells in filled:
        if keeps_text(name):
            columns[name] = dataclasses.replace(columns[name], texts=cells.copy())
    empty = [name for name, cell in zip(names, header, strict=True) if cell and name not in columns]
    return columns, empty, lines.searchsorted(repeats)


def _decode(data: bytes, encoding: str | None) -> str:
    if not data:
        raise BadSource("It is empty. Copy it again, or remove it")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise BadSource(
            "It is a workbook, an archive or Parquet under a text file's name. Save it as CSV"
        )
    import chardet  # Slow to import, and only text files need it.

    encoding = (
        encoding
        or chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)["encoding"]
    )
    try:
        return data.decode(encoding or "utf-8").lstrip("\ufeff")
    except (LookupError, UnicodeDecodeError) as error:
        raise BadSource(
            f"It is not text ({error}). Save it as UTF-8, or set `options.encoding`"
        ) from None


def _rows(text: str, separator: str) -> Iterator[Row]:
    """Every row that holds something and is no comment."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    is_first = True
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            # Among numbers, a cell such as Excel's #N/A is a value.
            if cells[0].startswith("#") and (is_first or not any(map(decimals.is_numeric, cells))):
                # NumPy's savetxt writes its header as a comment.
                if not is_first or len(cells) == 1:
                    continue
                cells[0] = cells[0].lstrip("# ")
                cells = cells[1:] if separator == " " and not cells[0] else cells
            is_first = is_first and not any(map(decimals.is_numeric, cells))
            yield reader.line_num, cells
    except csv.Error as error:
        raise BadSource(
            f"Line {reader.line_num} cannot be parsed ({error}). Check its quotes"
        ) from None


def _refuse_swallowed_rows(cells: list[str], separator: str, width: int, previous: int) -> None:
    """A quote that is never closed makes one cell of the rows below it."""
    for cell in cells:
        for inner in () if cell.startswith("[") else cell.split("\n")[1:]:
            parts = [part.strip() for part in inner.split(separator)]
            if len(parts) >= width and 2 * sum(map(decimals.is_number, parts)) >= width:
                raise BadSource(
                    f"The row after line {previous} opens a quote that takes in the rows below it. "
                    "Close or delete that quote"
                )


def _find_separator(text: str) -> str:
    """The first that cuts most rows into the same number of cells, with numbers among them."""
    for separator in _SEPARATORS:
        rows = [
            cells for _, cells in itertools.islice(_rows(text[: 1 << 20], separator), _ROWS_SAMPLED)
        ]
        data = [cells for cells in rows if len(cells) > 1 and any(map(decimals.is_numeric, cells))]
        with_digits = sum(any(map(str.isdigit, "".join(cells))) for cells in rows)
        if data and 2 * len(data) >= with_digits - 1:
            return separator
    return "\t"  # a single column


def _find_header(sample: Sequence[Row], header_line: int | None) -> Row:
    if header_line is not None:
        for row in sample:
            if row[0] == header_line:
                return row
        raise BadSource(f"Line {header_line} is empty. Correct `options.header_line`")
    counts = [
        sum(decimals.is_numeric(cell) or cell.lower() == "nan" for cell in cells)
        for _, cells in sample
    ]
    if not any(counts):
        raise BadSource("It has no rows of numbers. Remove it, or set `options.separator`")
    usual = collections.Counter(count for count in counts if count).most_common(1)[0][0]
    first = next(index for index, count in enumerate(counts) if 2 * count > usual)
    width = sum(map(bool, sample[first][1]))
    # A title has a cell or two, and a header has about one for each value.
    wide = [
        row for row in sample[:first] if sum(map(bool, row[1])) >= max(min(width, 2), width - 1)
    ]
    wide = wide or list(sample[:first][-1:])
    if not wide:
        raise BadSource(
            f"Line {sample[first][0]} holds numbers, with no header above it. Add a row of column "
            "names, or set `options.header_line` if the names are numbers"
        )
    exact = [row for row in wide if len(row[1]) == len(sample[first][1])] or wide[-1:]
    if len(exact) > 1:
        raise BadSource(
            f"Lines {exact[-2][0]} and {exact[-1][0]} could each be the header. "
            "Delete one, or set `options.header_line`"
        )
    return exact[0]


def _by_column(rows: Iterator[Row], width: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Packed a block at a time: a Python string for each cell takes many times the file's size."""
    lines, blocks = [], []
    while block := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        for line, cells in block:
            if any(cells[width:]):
                raise BadSource(
                    f"Line {line} has {len(cells)} cells under a header of {width}. Name every "
                    "column; if numbers have decimal commas, quote them or use another separator"
                )
            cells[width:] = []
            cells += [""] * (width - len(cells))
        lines.append(np.array([line for line, _ in block]))
        blocks.append(np.array([cells for _, cells in block], np.dtypes.StringDType()))
    if not blocks:
        raise BadSource("It has a header and no rows. Remove it")
    return np.concatenate(lines), list(np.concatenate(blocks).T)
