"""A loader setting either takes effect in a trainer, or is refused by name.

Each trainer lists the settings that it honours, so a new one is refused until a trainer takes it up.
"""

import logging
from collections.abc import Collection, Mapping

from trackway.config import changed_settings
from trackway.data.idle import idle_settings
from trackway.errors import TrackwayError
from train.common.config import TrainConfig
from train.runs.run import Run

log = logging.getLogger("trackway.train")

# Honoured by any trainer that learns from the loader's batches.
BATCHES = frozenset(
    {
        *("datasets", "weight_by_size", "batch_size", "seed", "feed", "shuffle_bytes"),
        *("order", "disk_cache_bytes"),
        *("n_action", "state", "action", "normalize", "field_order"),
    }
)
CAMERAS = frozenset(
    {"images", "augment", "image_cache_bytes", "resize", "reduced_decoding", "resize_with_pad"}
)

# Of one dataset: those that choose its episodes, and all of them.
EPISODES = frozenset(
    {
        *("path", "weight", "split", "exclude", "fraction", "min_length", "filter", "transform"),
        *("cache_key", "index", "drop_first", "drop_last", "require_language", "fps"),
        *("edits", "labels", "exclude_labels"),
    }
)
DATASET = EPISODES | {
    *("val_split", "state", "action", "images", "depth_units", "language"),
    *("last_action", "action_mask", "statistics_of", "statistics"),
}

_WHY = {
    "images": "reads state, not cameras",
    "language": "reads no instructions",
    "layout": "takes batches in Trackway's own layout",
    "transitions": "does not take transitions from the loader's settings",
}


def check_data_settings(
    run: Run,
    config: TrainConfig,
    trainer: str,
    honoured: Collection[str],
    of_datasets: Collection[str] = DATASET,
) -> None:
    """Refuse each setting of `config.data` that is not at its default and would do nothing."""
    data = config.data
    keys = [key for key in changed_settings(data) if key not in honoured]
    if "seed" in keys and data.seed == config.seed:  # The command line copies it there.
        keys.remove("seed")
    # Shared configs often carry one, and it cannot mislead about the policy.
    if "batch_size" in keys:
        keys.remove("batch_size")
        log.warning("`data.batch_size` does nothing here: train.%s's own is `batch_size`.", trainer)
    for name, dataset in data.datasets.items():
        keys += [f"datasets.{name}.{k}" for k in changed_settings(dataset) if k not in of_datasets]
    reasons = {key: f"train.{trainer} {_WHY.get(key, 'does not use it')}" for key in keys}
    idle = {key: f"it does nothing {why}" for key, why in idle_settings(data).items()}
    idle.pop("augment", None)  # configs/bc/paper.py has it ready for cameras. The loader warns.
    refuse(run, reasons | {key: why for key, why in idle.items() if key not in reasons})


def refuse(run: Run, reasons: Mapping[str, str]) -> None:
    """A run that began with such a setting must keep it to resume, so it gets a warning instead."""
    for key, reason in reasons.items():
        if not run.latest:
            raise TrackwayError(f"`data.{key}` would be ignored: {reason}. Drop `data.{key}`.")
        log.warning("`data.%s` is ignored: %s.", key, reason)
