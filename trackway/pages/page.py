"""One file that holds its style, its script and its content, and that can load nothing else."""

import base64
import hashlib
import html
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from trackway.files import atomic_file
from trackway.inspection.signals import is_measurable

_TEMPLATE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; \
style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="content">{content}</script>
<script>{script}</script>
</body>
</html>
"""
_LONGEST_TEXT = 500


def write_page(path: Path, title: str, script_name: str, content: Mapping[str, Any]) -> None:
    """Text from the data travels as JSON, and the scripts only ever set it as text."""
    folder = Path(__file__).parent
    script = "".join((folder / name).read_text("utf-8") for name in ("parts.js", script_name))
    page = _TEMPLATE.format(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        title=html.escape(title),
        style=(folder / "page.css").read_text("utf-8"),
        content=json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c"),
        script=script,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        file.write(page.encode(errors="replace"))


def data_url(frame: np.ndarray, lossless: bool = False) -> str:
    """An RGB frame as an image's `src`."""
    kind, options = ("png", []) if lossless else ("jpeg", [cv2.IMWRITE_JPEG_QUALITY, 75])
    encoded = cv2.imencode(f".{kind}", np.ascontiguousarray(frame[..., ::-1]), options)[1]
    return f"data:image/{kind};base64,{base64.b64encode(encoded.tobytes()).decode()}"


def numbers(values: Any, digits: int = 7) -> Any:
    """Nested lists with short numbers. JSON has no NaN, so what is not finite becomes None."""
    values = np.asarray(values, np.float64)
    if values.ndim > 1:
        return [numbers(row, digits) for row in values]
    return [
        float(f"{value:.{digits}g}") if abs(value) < np.inf else None for value in values.tolist()
    ]


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def histogram(values: np.ndarray, bins: int = 40) -> dict[str, Any]:
    """Far outliers are counted apart, or they would squeeze all the rest into one bin."""
    finite = values[is_measurable(values)].astype(np.float64)
    if not len(finite):
        return {"low": 0, "high": 0, "counts": [], "outside": len(values)}
    first, last = np.quantile(finite, [0.01, 0.99], method="nearest")
    reach = 3 * (last - first) or np.inf
    inside = finite[(finite >= first - reach) & (finite <= last + reach)]
    low, high = float(inside.min()), float(inside.max())
    if (inside == inside.round()).all():
        bins = int(min(bins, high - low + 1))
    places = (inside - low) / ((high - low) or 1) * (bins if low < high else 0)
    counts = np.bincount(np.minimum(places.astype(int), bins - 1))
    return {
        "low": low,
        "high": high,
        "counts": counts.tolist(),
        "outside": len(values) - len(inside),
    }
