"""A policy that gives actions within ±1 needs data whose normalised actions lie there."""

import numpy as np

from trackway.data.fields.codec import action_key
from trackway.data.loader import Loader
from trackway.data.stats.normalization import BOUNDED_MODES
from trackway.errors import TrackwayError


def require_bounded_actions(data: Loader, subject: str, other_way: str = "") -> None:
    """`subject` is what gives such actions, and `other_way` a second remedy, after its comma."""
    for dataset, layout in data.structure.layouts.items():
        for name, field_spec in layout.action.items():
            measured = data.statistics[dataset].get(action_key(name), {})
            is_bounded = field_spec.mode in BOUNDED_MODES
            is_raw = np.logical_not(measured.get("mask", True)) | (field_spec.mode == "none")
            if is_raw.all() or (is_bounded and is_raw.any()):
                if not {"min", "max"} <= measured.keys():
                    raise TrackwayError(
                        f"{subject} gives actions within ±1, and the supplied statistics "
                        f"do not say whether '{name}' of dataset '{dataset}' stays there. "
                        f"Normalise it with `bounds_q99`{other_way}."
                    )
                is_bounded = (np.abs([measured["min"], measured["max"]]) * is_raw).max() <= 1 + 1e-5
            if not is_bounded:
                raise TrackwayError(
                    f"{subject} gives actions within ±1, which '{name}' of dataset "
                    f"'{dataset}' exceeds under the normalisation '{field_spec.mode}'. "
                    f"Set --config.data.normalize.action=bounds{other_way}."
                )
