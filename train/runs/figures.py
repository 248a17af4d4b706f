"""Laying out and saving Matplotlib figures."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from trackway.files import atomic_file

_TITLE_AND_LEGEND_INCHES = 0.8


def grid_of_axes(count: int, columns: int, inches: tuple[float, float]) -> tuple[Figure, list[Any]]:
    """`inches` is the width and height of one panel."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    size = inches[0] * columns, inches[1] * rows + _TITLE_AND_LEGEND_INCHES
    figure = Figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=100)
