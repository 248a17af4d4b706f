"""The settings of `--init`, and those that a run takes over from the one that it starts from."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from trackway import checkpoints
from trackway.config import Config, to_json_data
from trackway.data.config import DataConfig
from trackway.errors import TrackwayError
from trackway.files import AnyPath, read_json
from trackway.registry import NETWORKS

log = logging.getLogger("trackway.train")

# What gives the old weights their meaning. Budgets, data and environments belong to the new run.
_INHERITED = ("network", "text_encoder", "execution")
_INHERITED_DATA = (
    *("n_obs", "n_action", "fps", "state", "action", "field_order", "normalize", "goal"),
    *("language", "images", "augment", "resize", "resize_with_pad", "reduced_decoding"),
)
_SOURCES = ("state", "action", "images", "language", "depth_units")


@dataclass(frozen=True)
class InitConfig(Config):
    """Starting from another run's weights.

    Attributes:
        run: That run, or one of its checkpoints, on a disk or in a bucket.
        statistics: `new` measures the new data, as another robot needs. `old` keeps that run's
            units, so that on the same robot its weights act as they did.
        reset: Parts that start anew, although they would fit.
    """

    run: str | None = None
    statistics: Literal["new", "old"] = "new"
    reset: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.run and (self.reset or self.statistics == "old"):
            raise TrackwayError("These settings need a run to start from. Give --init RUN.")

    def with_statistics(self, data: DataConfig) -> DataConfig:
        """`data`, with the old run's statistics for each dataset that names no others."""
        if self.statistics == "new":
            return data
        datasets = {
            name: dataset
            if dataset.statistics or dataset.statistics_of
            else replace(dataset, statistics=self.run)
            for name, dataset in data.datasets.items()
        }
        return replace(data, datasets=datasets)


def inherited_settings(init: str, folder: AnyPath, datasets: Iterable[str]) -> dict[str, Any]:
    """The model's settings in the run `init`. Once the run in `folder` has begun, that one may be gone.

    Each of `datasets` also keeps the sources of the old run's dataset of that name.
    """
    has_begun = folder.exists() and checkpoints.list_checkpoints(folder)
    source = folder if has_begun else checkpoints.find_checkpoint(init)
    saved = read_json(source / checkpoints.CONFIG_FILE)
    if has_begun and not saved.get("init", {}).get("run"):
        raise TrackwayError(
            f"{folder} holds a run that began without --init. Choose another --name."
        )
    if not has_begun:
        kind = checkpoints.read_saved_spec(source)["network"]["kind"]
        if kind != "bc" and NETWORKS[kind].__module__.startswith("trackway."):
            raise TrackwayError(f"{init} was not trained by train.bc. Give --init a run that was.")
    # Not the defaults, which may depend on a head that the command changes.
    usual = to_json_data(DataConfig())
    data = {key: saved["data"].get(key, usual[key]) for key in _INHERITED_DATA}
    data = {key: value for key, value in data.items() if value != usual[key]}
    if data and not has_begun:
        log.info(
            "Taken over from %s: %s. A flag can replace each, as in "
            "--config.data.images='{\"top\": [96, 96]}'.",
            *(init, ", ".join(f"data.{key}" for key in data)),
        )
    old = saved["data"]["datasets"]
    data["datasets"] = {
        name: {key: value for key, value in old.get(name, {}).items() if key in _SOURCES}
        for name in datasets
    }
    return {key: saved[key] for key in _INHERITED if key in saved} | {"data": data}
