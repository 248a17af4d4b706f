"""Decides which of an episode's fields are cameras."""

import numpy as np

from pipelines.conversion import frames
from pipelines.conversion.selection import Chosen, SettingMismatch
from pipelines.conversion.settings import Settings
from pipelines.sources import grids
from pipelines.sources.encoded import encoded_frames
from pipelines.sources.reader import Frames, Numbers


def settle(name: str, selected: Chosen, settings: Settings, warnings: list[str]) -> Chosen:
    """The field, with a column of which `frames.is_camera` gives the right answer."""
    column = selected.column
    if len(getattr(column, "shape", ())) in (1, 2):
        if (encoded := encoded_frames(column)) is None:
            return selected
        if settings.for_camera(name).encoding == "numbers":
            return selected
        if not settings.for_camera(name).color_order and "depth" not in name.lower():
            warnings.append(
                f"{selected.source_name}: it holds encoded frames, whose colours are taken as true. "
                "If OpenCV encoded them from RGB arrays, pass --color-order bgr"
            )
        return selected._replace(column=encoded)
    if settings.for_camera(name).encoding == "numbers":
        if isinstance(column, Frames):
            raise SettingMismatch(
                "It is a video or encoded images, which cannot be stored as numbers. "
                "Set `encoding=numbers` for the other field alone",
                selected.source_name,
            )
        return selected._replace(column=Numbers(column))
    if name in settings.images:  # The user says that it is a camera.
        return selected._replace(column=column.values if isinstance(column, Numbers) else column)
    if isinstance(column, Frames) or not frames.is_camera(column):
        return selected
    both_names = f"{name} {selected.source_name}"
    if grids.is_touch(both_names, column):
        return selected._replace(column=Numbers(column))
    is_flat = len(column.shape) == 3 or 1 in column.shape[1:]
    if is_flat and np.dtype(column.dtype) != np.uint8 and not grids.is_named_as_picture(both_names):
        warnings.append(
            f"{selected.source_name}: by its shape it is stored as a depth image, which is no part "
            f"of the state. If it is not one, pass --config.images.{name}.encoding=numbers"
        )
    return selected
