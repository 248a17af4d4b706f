"""Episode ids. They are text: 1.1 and 1.10 are two episodes, and so are 7 and 007."""

import collections
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from pipelines.sources import BadSource

from .cells import EXACT_INTEGERS, Cells


def labels(cells: Cells, column: str, warnings: list[str]) -> list[str]:
    """Each row's id. One that is the only spelling of its number is named by the plain number."""
    values = cells.values.reshape(len(cells.values), -1)
    if values.shape[1] > 1 or cells.fault:
        raise BadSource("It holds lists. Name another in `options.episode_column`", column)
    numbers = values[:, 0].tolist()
    texts = list(map(_plain, numbers)) if cells.texts is None else cells.texts.tolist()
    counts = collections.Counter(texts)
    spellings = collections.defaultdict(list)
    for text, row in dict(zip(reversed(texts), reversed(range(len(texts))), strict=True)).items():
        value = numbers[row]
        if value is None or text.lower() in ("", "nan"):
            raise BadSource(
                f"It is empty at {cells.place(row)}. Give every row its episode", column
            )
        if isinstance(value, float) and not math.isfinite(value) and counts[text] == 1:
            raise BadSource(  # Such as a spreadsheet's row of totals. An id like 3b has more rows.
                f"{cells.place(row).capitalize()} has {text!r} where a number belongs. "
                "Correct or delete it",
                column,
            )
        is_inexact = isinstance(value, float) and not abs(value) < EXACT_INTEGERS
        spellings[text if is_inexact else _plain(value)].append(text)
    names: dict[str, str] = {}
    for number, alike in spellings.items():
        names |= {alike[0]: number} if len(alike) == 1 else {text: text for text in alike}
    for alike in [alike for alike in spellings.values() if len(alike) > 1][:1]:
        warnings.append(
            f"Ids are text, so {' and '.join(sorted(alike))} in '{column}' are different episodes."
        )
    return [names[text] for text in texts]


def rows_by_label(labels: Iterable[str]) -> dict[str, np.ndarray]:
    rows: dict[str, list[int]] = {}
    for row, label in enumerate(labels):
        rows.setdefault(label, []).append(row)
    return {label: np.array(numbers) for label, numbers in rows.items()}


def _plain(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
