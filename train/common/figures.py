"""Saving a Matplotlib figure."""

from pathlib import Path

from matplotlib.figure import Figure

from trackway.files import atomic_file


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=100)
