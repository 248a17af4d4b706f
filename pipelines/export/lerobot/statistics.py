"""meta/stats.json, by which LeRobot's policies normalise."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipelines.export.lerobot.features import Feature
from trackway.data.stats.statistics import Accumulator

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_FRAMES_MEASURED, _PIXELS_MEASURED = 1000, 64 * 64
_GOLDEN = (math.sqrt(5) - 1) / 2


def is_sampled(index: np.ndarray, total: int) -> np.ndarray:
    """Which rows' frames are measured. A fixed stride could meet the same step of every episode."""
    return index * _GOLDEN % 1 < _FRAMES_MEASURED / total


def sampled_pixels(pixels: np.ndarray) -> np.ndarray:
    """[N, C] from an even grid, without the depths that are missing."""
    stride = math.ceil(math.sqrt(pixels.shape[0] * pixels.shape[1] / _PIXELS_MEASURED))
    top, left = ((side - 1) % stride // 2 for side in pixels.shape[:2])
    grid = pixels[top::stride, left::stride].reshape(-1, pixels.shape[2])
    return grid[np.isfinite(grid).all(axis=1)] if grid.dtype.kind == "f" else grid.copy()


def describe(measured: Accumulator, features: Mapping[str, Feature], rows: int) -> dict[str, Any]:
    """A camera's values are shaped [C, 1, 1], and those of 8 bits run from 0 to 1."""
    sketches, described = measured.export(), {}
    for name, entry in measured.result().items():
        values = {key: np.array(entry[key]) for key in ("min", "max", "mean", "std")}
        if (points := sketches.get(f"sketch/{name}")) is not None:
            quantiles = np.quantile(points.astype(float), list(_QUANTILES.values()), axis=1)
            values |= zip(_QUANTILES, quantiles, strict=True)
        feature = features[name]
        shape = (-1, 1, 1) if feature.is_camera else feature.shape
        white = 255 if feature.is_camera and not feature.is_depth else 1
        described[name] = {
            key: (row / white).reshape(shape).tolist() for key, row in values.items()
        }
        described[name]["count"] = [rows]
    return described
