"""metrics.csv: one row for each logged step, and one column for each metric."""

import csv
import io
import logging
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trackway.files import atomic_file

log = logging.getLogger("trackway.train")

METRICS_FILE = "metrics.csv"
_ROW = re.compile(r"\d+(,(-?([\d.]+(e[-+]\d+)?|inf|nan))?)*\n")


class Metrics:
    def __init__(self, path: Path, resume_step: int) -> None:
        """Rows after `resume_step` are dropped, because those steps are about to run again."""
        self._path = path
        text = path.read_text(errors="replace") if path.exists() else ""
        # A kill can leave half a line, and a power cut zeros in place of any.
        lines = text[: text.rfind("\n") + 1].splitlines(keepends=True)
        sound = [line for line in lines[1:] if _ROW.fullmatch(line)]
        has_header = text.startswith(("step,", "step\n")) and "\0" not in "".join(lines[:1])
        if lines and not (has_header and len(sound) == len(lines) - 1):
            log.warning("%s is damaged. The rows that cannot be read are dropped.", path)
        reader = csv.DictReader(lines[:1] + sound if has_header else [])
        self._columns = list(reader.fieldnames or ["step"])
        self._rows = [row for row in reader if None not in row and int(row["step"]) <= resume_step]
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
        return {name: tuple(np.array(pairs, float).T) for name, pairs in points.items() if pairs}

    def _rewrite(self) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self._rows)
        with atomic_file(self._path) as file:
            file.write(text.getvalue().encode())
