"""The last step of every feed and the processor: a batch as another project's model takes it."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from trackway.data.config import BatchLayout, DataConfig
from trackway.data.fields.structure import BatchSpec
from trackway.data.sampling import octo, openpi
from trackway.data.sampling.features import Batch
from trackway.errors import TrackwayError

log = logging.getLogger(__name__)


def for_layout(config: DataConfig) -> DataConfig:
    """`config` with the sizes that its layout fixes. What the layout cannot carry is refused."""
    if not config.layout:
        return config
    if config.feed == "device":
        raise TrackwayError(
            "The `device` feed gives Trackway's own batches alone. Drop `layout`, or use `indexed`."
        )
    is_openpi = config.layout == "openpi"
    unfit = {
        "scales": config.scales,
        "transitions": config.transitions,
        "sequences": config.sequences,
        "value_goal": config.value_goal,
        "augment.on_device": config.augment.on_device,
        "n_obs": is_openpi and config.n_obs > 1,
        "goal": is_openpi and config.goal,
    }
    if keys := [key for key, is_set in unfit.items() if is_set]:
        raise TrackwayError(
            f"The `{config.layout}` layout has no place for what `{keys[0]}` adds to a batch. "
            f"Drop `{keys[0]}`, or `layout`."
        )
    if not is_openpi:
        return config
    for slot, name in openpi.camera_slots(config.images).items():
        log.info("Camera '%s' is openpi's %s, at %d x %d.", name, slot, *openpi.SIZE)
    return dataclasses.replace(config, images=dict.fromkeys(config.images, openpi.SIZE))


def check_layout(config: DataConfig, structure: BatchSpec) -> None:
    """Refuse data that the layout cannot hold."""
    if config.layout == "octo":
        octo.check(config.images, structure)
    elif config.layout == "openpi":
        openpi.check(config, structure)


def arrange(config: DataConfig, batch: Batch, xp: Any = np) -> Batch:
    """A loader's batch, whose frames are in place."""
    if config.layout == "octo":
        names = octo.as_bytes(sorted(config.datasets))
        batch = batch | {"dataset_name": xp.take(names, batch["dataset_id"], axis=0)}
    return arrange_as(config.layout, config.images, batch, xp)


def arrange_as(
    layout: BatchLayout | None, cameras: Collection[str], batch: Batch, xp: Any = np
) -> Batch:
    """As `arrange`, for rows that lie in no dataset."""
    if layout == "openpi":
        return openpi.arrange(batch, cameras, xp)
    return octo.arrange(batch, xp) if layout else batch
