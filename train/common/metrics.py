"""metrics.csv: one row for each logged step, and one column for each metric."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trackway.files import atomic_file

METRICS_FILE = "metrics.csv"


class Metrics:
    def __init__(self, path: Path, resume_step: int) -> None:
        """Rows after `resume_step` are dropped, because those steps are about to run again."""
        self._path = path
        text = path.read_text() if path.exists() else ""
        # A kill can leave half a line.
        reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
        self._columns = list(reader.fieldnames or ["step"])
        self._rows = [row for row in reader if int(row["step"]) <= resume_step]
        self._rewrite()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        cells = {name: f"{float(value):.9g}" for name, value in values.items()}
        new_columns = [name for name in cells if name not in self._columns]
        self._columns += new_columns
        is_new_row = not self._rows or int(self._rows[-1]["step"]) != step
        if is_new_row:
            self._rows.append({"step": str(step)})
        self._rows[-1] |= cells
        if is_new_row and not new_columns:
            with self._path.open("a", newline="") as file:
                csv.DictWriter(file, self._columns, lineterminator="\n").writerow(self._rows[-1])
        else:
            self._rewrite()

    def curves(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each metric's steps and values."""
        points = {
            name: [(row["step"], row[name]) for row in self._rows if row.get(name)]
            for name in self._columns[1:]
        }
        return {name: tuple(np.array(own, float).T) for name, own in points.items() if own}

    def _rewrite(self) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self._rows)
        with atomic_file(self._path) as file:
            file.write(text.getvalue().encode())
