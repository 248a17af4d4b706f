"""A trainer's data: made if a preset knows how, opened, and fed to the devices."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trackway.data.schema import INFO_FILE
from trackway.errors import require
from train.common.run import Run

log = logging.getLogger("trackway.train")


def open_run_data(run: Run) -> Any:
    from pipelines import open_data

    for name, recording in run.config.record.items():
        dataset = run.config.data.active_datasets().get(name)
        if dataset and not (Path(dataset.path) / INFO_FILE).exists():
            raw = Path(f"{dataset.path}.hdf5")
            if not raw.exists():
                require("train.envs.recording", "sim").record(recording, raw)
            settings = {"val_fraction": recording.val_fraction}
            require("pipelines.conversion", "convert").convert(raw, dataset.path, settings)
    data = open_data(run.config.data, run.saved_statistics())
    for name in data.names:
        log.info(
            "%s: %s samples, %.1f%% of each batch.",
            name,
            f"{data.sizes[name]:,}",
            100 * data.shares[name],
        )
    return data


def training_batches(run: Run, data: Any) -> Iterator[Any]:
    from pipelines.feeds import batches

    return batches(data, run.start_step)
