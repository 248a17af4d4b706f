"""A log's column, which knows the line that each value came from."""

import dataclasses
import re

import numpy as np

from pipelines.sources import BadSource


def column_name(header: str, number: int) -> str:
    """The same name whatever its case and spacing: "Joint 1 " is `joint_1`."""
    name = re.sub(r"[\s/]+", "_", re.sub("[\u200b\ufeff]", "", header).strip().lower())
    return name or f"unnamed_{number + 1}"


@dataclasses.dataclass(frozen=True, eq=False)
class Cells:
    """A cell that is no number is an error only for an episode that stores it."""

    values: np.ndarray
    lines: np.ndarray | None = None  # in a text file
    unread: dict[int, str] = dataclasses.field(default_factory=dict)  # line -> its text

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def take(self, rows: np.ndarray | slice) -> "Cells":
        return Cells(
            self.values[rows], None if self.lines is None else self.lines[rows], self.unread
        )

    def place(self, row: int) -> str:
        return f"step {row}" if self.lines is None else f"line {self.lines[row]}"

    def is_blank(self, row: int) -> bool:
        if self.lines is not None:
            return self.unread.get(int(self.lines[row])) == ""
        return self.dtype.kind == "f" and bool(np.isnan(self.values[row]).all())

    def labels(self, name: str) -> list[str]:
        """The values as episode names. 7, 07 and 7.0 are one episode."""
        try:
            values = self[:].ravel().tolist()
        except BadSource as error:
            raise BadSource(str(error), name) from None
        for row, value in enumerate(values):
            if value in (None, "") or value != value:
                raise BadSource(
                    f"It is empty at {self.place(row)}. Give every row its episode", name
                )
        return [str(int(v)) if isinstance(v, float) and v.is_integer() else str(v) for v in values]

    def __getitem__(self, rows: slice) -> np.ndarray:
        values = self.values[rows]
        if self.unread and self.lines is not None:
            for line in self.lines[rows][np.isnan(values)].tolist():
                if line in self.unread:
                    content = f"has {self.unread[line]!r}" if self.unread[line] else "is empty"
                    raise BadSource(
                        f"Line {line} {content} where a number belongs. Correct or delete it"
                    )
        return values
