"""A log's column, which knows the line that each value came from."""

import collections
import dataclasses
import re
from collections.abc import Iterable

import numpy as np

from pipelines.sources import BadSource

EXACT_INTEGERS = 1 << 53  # float64 holds every one below this

_NOTHING = ("", "nan", "na", "none", "null")


def column_name(header: str, number: int) -> str:
    """The same name whatever its case and spacing: "Joint 1 " is `joint_1`."""
    name = re.sub(r"[\s/]+", "_", re.sub("[\u200b\ufeff]", "", header).strip().lower())
    return name or f"unnamed_{number + 1}"


def refuse_equal_names(names: Iterable[str], where: str) -> None:
    for name, count in collections.Counter(names).most_common(1):
        if count > 1:
            raise BadSource(f"{where} names {count} columns '{name}'. Make them differ")


@dataclasses.dataclass(frozen=True, eq=False)
class Cells:
    """A cell that is no number is an error only for an episode that stores it."""

    values: np.ndarray
    lines: np.ndarray | None = None  # in a text file
    unread: dict[int, str] = dataclasses.field(default_factory=dict)  # line -> its text
    texts: np.ndarray | None = None  # as written, for columns of ids and times
    fault: str | None = None  # why none of it can be stored

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def take(self, rows: np.ndarray | slice) -> "Cells":
        lines, texts = (None if part is None else part[rows] for part in (self.lines, self.texts))
        return Cells(self.values[rows], lines, self.unread, texts, self.fault)

    def place(self, row: int) -> str:
        return f"step {row}" if self.lines is None else f"line {self.lines[row]}"

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    def blanks(self) -> np.ndarray:
        """Which rows are empty or NaN. A word where a number belongs is a fault, and no blank."""
        if self.dtype.kind != "f" or self.fault:
            return np.zeros(len(self.values), bool)
        blanks = np.isnan(self.values).all(axis=tuple(range(1, self.values.ndim)))
        if self.lines is not None:
            for row in np.flatnonzero(blanks):
                blanks[row] = self.unread.get(int(self.lines[row]), "").lower() in _NOTHING
        return blanks

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self.fault:
            raise BadSource(self.fault)
        values = self.values[rows]
        if self.unread and self.lines is not None:
            for line in self.lines[rows][np.isnan(values).nonzero()[0]].tolist():
                if line in self.unread:
                    content = f"has {self.unread[line]!r}" if self.unread[line] else "is empty"
                    due = "a number" if values.ndim == 1 else f"a list of {values.shape[1]}"
                    raise BadSource(
                        f"Line {line} {content} where {due} belongs. Correct or delete it"
                    )
        return values
