"""openpi's input: three camera slots of one size, and a state and actions of one width."""

from collections.abc import Collection
from typing import Any

import numpy as np

from trackway.data.config import DataConfig
from trackway.data.fields.structure import BatchSpec
from trackway.data.sampling.features import Batch
from trackway.errors import TrackwayError

SIZE, WIDTH = (224, 224), 32

_SLOTS = _BASE, _LEFT, _RIGHT = "base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"
_SLOTS_OF_FAST = {"base_1_rgb", "wrist_0_rgb"}


def camera_slots(cameras: Collection[str]) -> dict[str, str]:
    """The camera in each slot that has one. Names that say nothing fill what is left, in order."""
    slots = {name: name for name in cameras if name in _SLOTS}
    for name in cameras:
        if name not in _SLOTS and (name == "primary" or "wrist" in name):
            slots.setdefault(
                _BASE if name == "primary" else _RIGHT if "right" in name else _LEFT, name
            )
    free = [slot for slot in _SLOTS if slot not in slots]
    return slots | dict(zip(free, [c for c in cameras if c not in slots.values()], strict=False))


def check(config: DataConfig, structure: BatchSpec) -> None:
    if len(config.images) > len(_SLOTS) or config.images.keys() & _SLOTS_OF_FAST:
        raise TrackwayError(
            f"The `openpi` layout has the cameras {', '.join(_SLOTS)}, which cannot hold "
            f"{', '.join(config.images)}. Name at most three in `images`, and not as π0-FAST does."
        )
    if structure.depth_cameras:
        raise TrackwayError(
            f"The `openpi` layout has no depth. Drop '{min(structure.depth_cameras)}' from `images`."
        )
    for group, widths in (("state", structure.state), ("action", structure.action)):
        if sum(widths.values()) > WIDTH:
            raise TrackwayError(
                f"The {group} has {sum(widths.values())} columns ({', '.join(widths)}), and the "
                f"`openpi` layout holds {WIDTH}. Name fewer fields or columns in `{group}`."
            )
    for name, layout in structure.layouts.items():
        if layout.action_mask or not layout.action:
            cause = "has an `action_mask`" if layout.action_mask else "has no actions"
            raise TrackwayError(
                f"Dataset '{name}' {cause}, and the `openpi` layout has no mask to keep such steps "
                "out of the loss. Leave them out of the data."
            )


def arrange(batch: Batch, cameras: Collection[str], xp: Any) -> Batch:
    """Entries that openpi has no name for stay as they are."""
    rest, slots = dict(batch), camera_slots(cameras)
    observation = rest.pop("observation")
    state = observation["state"][:, 0]
    count, images, masks = xp.shape(state)[0], {}, {}
    for slot in _SLOTS:
        if name := slots.get(slot):
            images[slot] = observation["image"][name][:, 0]
            masks[slot] = observation["image_mask"][name]
        else:
            images[slot] = xp.zeros((count, *SIZE, 3), np.uint8)
            masks[slot] = xp.zeros((count,), bool)
    arranged = {"image": images, "image_mask": masks, "state": _widened(state, xp)}
    if "action" in rest:
        arranged["actions"] = _widened(rest.pop("action"), xp)
        del rest["action_mask"]
    return arranged | {"prompt": rest.pop("language_instruction")} | rest


def _widened(values: Any, xp: Any) -> Any:
    return xp.pad(values, [*[(0, 0)] * (len(values.shape) - 1), (0, WIDTH - values.shape[-1])])
