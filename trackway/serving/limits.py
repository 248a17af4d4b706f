"""The declared limits of commands, as numbers that they can be clipped to."""

import numpy as np

from trackway.data.fields.commands import whole_range
from trackway.errors import TrackwayError
from trackway.serving.config import Limits


def bounds(limits: Limits, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The limits in the actions' own type, rounded inwards."""
    width, dtype = actions.shape[1], actions.dtype
    ends = []
    for name, inwards in (("low", 1), ("high", -1)):
        if len(values := getattr(limits, name)) not in (1, width):
            raise TrackwayError(
                f"`limits.{name}` has {len(values)} values, and an action {width}. Give one, or one each."
            )
        exact = np.array([-inwards * np.inf if value is None else value for value in values])
        if dtype.kind == "f":
            near = exact.astype(dtype)
            is_outside = near < exact if inwards > 0 else near > exact
            ends.append(np.where(is_outside, np.nextafter(near, inwards * np.inf), near))
        else:
            least, most = whole_range(dtype)
            whole = (inwards * np.ceil(inwards * exact)).tolist()
            ends.append(np.array([min(max(value, least), most) for value in whole], dtype))
    if (ends[0] > ends[1]).any():
        raise TrackwayError(
            "`limits.low` is above `limits.high`, so no command is allowed. Swap them."
        )
    return ends[0], ends[1]
