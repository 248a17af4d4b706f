"""Which features are observations, and which make the action."""

import fnmatch
import re
from collections.abc import Sequence
from typing import Any

Features = dict[str, dict[str, Any]]

CAMERA_TYPES = ("video", "image")

# As openpi's examples and other ports name them, without LeRobot's `observation.`.
_BARE_STATE = re.compile(
    r"(states?|obs|observations?)([./].+)?|qpos|qvel|proprio"
    r"|(joint|gripper|cartesian|eef?)_(pos|pose|positions?|states?|vel|velocity|velocities)"
)
_ACTION = re.compile(r"actions?([^a-z].*)?")
_PART_OF_ACTION = re.compile(r"actions?([./].+|_(gripper|base))")
_ABOUT_ACTION = re.compile(r".*[._/](is_\w+|pad|padding|mask|valid|index|id|source|timestamps?)")


def observations(features: Features, keep: Sequence[str]) -> dict[str, str]:
    """Each observation's key, by the name that it is stored under."""
    has_state = "observation.state" in features
    keys = [
        key
        for key, feature in features.items()
        if feature["dtype"] in CAMERA_TYPES
        or (key.startswith("observation.") and not key.endswith("_is_pad"))
    ]
    names = {key.removeprefix("observation.").removeprefix("images."): key for key in keys}
    keys += [
        key
        for key in features
        if not has_state
        and _BARE_STATE.fullmatch(key)
        and not key.endswith("_is_pad")
        and not any(fnmatch.fnmatchcase(key, pattern) for pattern in keep)
    ]
    for key in keys:
        if key not in names.values():  # It is bare, or another feature has taken its short name.
            short = key.removeprefix("observation.")
            names[key if short in names else short] = key
    return names


def actions(features: Features) -> list[str]:
    if "action" in features:
        return ["action"]
    pattern = _PART_OF_ACTION if "actions" in features else _ACTION
    return [
        key
        for key, feature in features.items()
        if (key == "actions" or pattern.fullmatch(key))
        and not _ABOUT_ACTION.fullmatch(key)
        and feature["dtype"] not in ("string", "language", *CAMERA_TYPES)
    ]
