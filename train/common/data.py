"""A trainer's data, made first if a preset knows how."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trackway.buckets import is_remote
from trackway.config import differences, to_json_data, with_later_defaults
from trackway.data.config import DataConfig
from trackway.data.indexed import IndexedData
from trackway.data.loader import Loader
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.schema import INFO_FILE
from trackway.data.storage.stores import locate_folder
from trackway.errors import TrackwayError
from trackway.extras import needs_extra
from trackway.files import fingerprint, read_json, write_json
from train.distributed import hosts
from train.envs.config import RecordConfig
from train.runs.run import Run

log = logging.getLogger("trackway.train")


def open_training_data(
    config: DataConfig,
    recordings: Mapping[str, RecordConfig],
    statistics: dict[str, Statistics] | None,
    run: Run | None = None,
    purpose: str = "training",
) -> Loader:
    if not config.datasets:
        raise TrackwayError("There is no data to train on. Pass --data DATASET, or a --config.")
    with hosts.first_goes_first():
        for name, dataset in config.active_datasets().items():
            if name in recordings:
                _make_if_missing(recordings[name], dataset.path)
        data = open_for_run(config, statistics, run, purpose)
    # Its fingerprints are of the content, and so alike on any host.
    if isinstance(data, IndexedData):
        digests = hosts.gather(int(fingerprint(data.fingerprints)[:7], 16))
        if len(set(digests.tolist())) > 1:
            raise TrackwayError(
                "The processes see different data. Give each the same copy, and seed any random "
                "`filter` or `transform`."
            )
    for name in data.names:
        share = 100 * data.shares[name]
        log.info("%s: %s samples, %.1f%% of each batch.", name, f"{data.sizes[name]:,}", share)
    return data


def open_for_run(
    config: DataConfig, statistics: dict[str, Statistics] | None, run: Run | None, purpose: str
) -> Loader:
    """A run stays on the episodes and the order that it began with. `purpose` names its loader."""
    from pipelines import open_data

    if run is None:
        return open_data(config, statistics)
    if run.has_streamed() and any(is_remote(d.path) for d in config.active_datasets().values()):
        config = dataclasses.replace(config, feed="stream")
    data: Any = open_data(config, statistics, run.pin(purpose))
    run.keep_pin(purpose, data.pin)
    run.keep_edits({n: edits for n, edits in data.edits.items() if config.datasets[n].edits})
    return data


def require_actions(data: Loader) -> None:
    for name, layout in data.structure.layouts.items():
        if not layout.action:
            raise TrackwayError(
                f"Dataset '{name}' has no actions to learn from. Convert it with --action."
            )


def require_state_alone(data: Loader, trainer: str) -> None:
    if data.config.images:
        raise TrackwayError(f"train.{trainer} reads state, not cameras. Drop `data.images`.")
    for name, layout in data.structure.layouts.items():
        if not layout.state:
            raise TrackwayError(
                f"Dataset '{name}' has no numeric observation, which train.{trainer} needs. "
                "Use train.bc for cameras."
            )


def _make_if_missing(recording: RecordConfig, path: str) -> None:
    if is_remote(path) and (locate_folder(path) / INFO_FILE).exists():
        return
    raw = Path(f"{path}.npz" if recording.behaviour else f"{path}.hdf5")
    note = Path(f"{path}.recorded.json")
    is_converted = (Path(path) / INFO_FILE).exists()
    if note.exists() and (is_converted or raw.exists()):
        before = with_later_defaults(read_json(note), recording)
        endings = (".npz", "-val.npz") if before["behaviour"] else (".hdf5",)
        files = " and ".join(Path(path).name + ending for ending in endings)
        for key, old, new in differences(before, to_json_data(recording)):
            raise TrackwayError(
                f"{path} was recorded with {key}={old}, and this asks for {key}={new}. "
                f"Restore the setting, or delete {path} and {files}."
            )
    if is_converted:
        return
    if not raw.exists():
        with needs_extra("sim"):
            from train.envs.recording import record
        record(recording, raw)
        write_json(note, to_json_data(recording))
    settings = {} if recording.behaviour else {"val_fraction": recording.val_fraction}
    with needs_extra("convert"):
        from pipelines.conversion import convert
        from pipelines.tensorflow_setup import import_tensorflow
    import_tensorflow()  # Converting runs TensorFlow, which would take the GPU's memory from JAX.
    convert(raw, path, settings)
