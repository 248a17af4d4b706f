"""curves.png: a run's learning curves, drawn from its metrics."""

import fnmatch
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trackway import extras
from train.runs.metrics import Metrics

log = logging.getLogger("trackway.train")

CURVES_FILE = "curves.png"
_SECONDS_BETWEEN_DRAWINGS = 60
_MOST_PANELS, _COLUMNS, _MOST_POINTS, _MOST_IN_LEGEND = 12, 3, 400, 6

# Each panel's title and metrics, the most telling first. A run has only some of them.
_PANELS = {
    "success": ("train/success", "eval/success", "eval/*/success"),
    "return": ("train/return", "eval/return", "eval/*/return"),
    "joint error": ("eval/joint_error", "eval/joint_error_holding_still"),
    "reward for each step": ("reward", "eval/reward"),
    "loss of each stage": ("*/loss",),
    "loss": ("loss", "val/*/loss"),
    "action error, in the dataset's units": ("val/*/action_rmse",),
    "reconstruction": ("reconstruction", "val/*/reconstruction"),
    "episode length": ("episode_length", "train/length"),
    "coverage": ("train/coverage",),
    "reward terms": ("reward/*",),
    "critic loss": ("critic_loss", "value_loss"),
    "Q": ("q",),
    "KL": ("kl", "val/*/kl", "divergence"),
    "entropy": ("entropy",),
    "temperature": ("temperature",),
    "novelty bonus": ("*line_bonus",),
    "gradient norm": ("gradient_norm",),
    "learning rate": ("learning_rate",),
    "samples per second": ("samples_per_second",),
}

Curve = tuple[np.ndarray, np.ndarray]  # steps, values


class Curves:
    """Redraws now and then as the run logs, and when it closes."""

    def __init__(self, folder: Path, title: str, metrics: Metrics) -> None:
        self._path, self._title, self._metrics = folder / CURVES_FILE, title, metrics
        self._drawn, self._is_stale = time.monotonic(), not self._path.exists()
        self._can_draw = extras.is_installed("matplotlib")
        if not self._can_draw:
            log.warning(
                "There will be no %s: %s", CURVES_FILE, extras.missing("matplotlib", "train")
            )

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._is_stale = True
        if time.monotonic() - self._drawn > _SECONDS_BETWEEN_DRAWINGS:
            self._redraw()

    def close(self) -> None:
        self._redraw()

    def _redraw(self) -> None:
        if self._can_draw and self._is_stale and (panels := choose_panels(self._metrics.curves())):
            _draw(panels, self._title, self._path)
        self._drawn, self._is_stale = time.monotonic(), False


def choose_panels(curves: Mapping[str, Curve]) -> dict[str, dict[str, Curve]]:
    has_stages = "stage" in curves  # Then `loss` strings together losses that share no scale.
    panels = {
        title: {
            name: curves[name] for pattern in patterns for name in fnmatch.filter(curves, pattern)
        }
        for title, patterns in _PANELS.items()
        if title != ("loss" if has_stages else "loss of each stage")
    }
    drawable = [(title, panel) for title, panel in panels.items() if panel][:_MOST_PANELS]
    # A single point is no curve, so it goes last.
    return dict(
        sorted(drawable, key=lambda panel: all(len(curve[0]) == 1 for curve in panel[1].values()))
    )


def _draw(panels: Mapping[str, Mapping[str, Curve]], title: str, path: Path) -> None:
    from matplotlib.ticker import EngFormatter

    from train.runs.figures import grid_of_axes, save_figure

    figure, grid = grid_of_axes(len(panels), _COLUMNS, (4.2, 2.9))
    figure.suptitle(f"{title}, against steps", parse_math=False)
    end = max(steps[-1] for curves in panels.values() for steps, _ in curves.values())
    for axes, (label, curves) in zip(grid, panels.items(), strict=True):
        for name, (steps, values) in curves.items():
            style = ".-" if len(steps) < 30 else "-"
            axes.plot(
                *_thinned(steps, values), style, linewidth=1.2, label=name.replace("$", r"\$")
            )
        values = np.concatenate([values for _, values in curves.values()])
        is_always_linear = label in ("learning rate", "samples per second")
        if 0 < 30 * values.min() < values.max() and not is_always_linear:
            axes.set_yscale("log")
        axes.set(title=label, xlim=(0, 1.03 * end))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(handles=axes.lines[:_MOST_IN_LEGEND], fontsize="x-small")
    save_figure(figure, path)


def _thinned(steps: np.ndarray, values: np.ndarray) -> Curve:
    """Means of neighbouring points, where there are too many to see."""
    bins = np.arange(len(steps)) // math.ceil(len(steps) / _MOST_POINTS)
    counts = np.bincount(bins)
    return np.bincount(bins, steps) / counts, np.bincount(bins, values) / counts
