"""The part of a checkpoint that makes a policy: JSON and arrays, with no pickle and no code."""

import contextlib
import dataclasses
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from trackway import buckets
from trackway.config import parse, plain
from trackway.data.statistics import STATISTICS_VERSION, Statistics
from trackway.errors import TrackwayError
from trackway.files import AnyPath, fingerprint, read_json, write_json
from trackway.policies.execution import ExecutionConfig
from trackway.policies.policy import Policy
from trackway.policies.probe import Examples, replay_probe, write_probe
from trackway.policies.spec import PolicySpec
from trackway.policies.weights import restore_tree, save_tree

log = logging.getLogger(__name__)

CHECKPOINTS_FOLDER = "checkpoints"
CONFIG_FILE = "config.json"
POLICY_FILE = "policy.json"
PARAMS_FOLDER = "params"
STATE_FOLDER = "train_state"
STATISTICS_FILE = "dataset_statistics.json"
POLICY_VERSION = 1


def save_policy(
    folder: Path,
    spec: PolicySpec,
    params: Any,
    statistics: Mapping[str, Statistics],
    examples: Examples,
) -> None:
    save_tree(folder / PARAMS_FOLDER, params)
    write_statistics(folder, statistics)
    content = {"spec": plain(spec), "statistics_fingerprint": fingerprint(statistics)}
    write_json(
        folder / POLICY_FILE,
        content | {"spec_fingerprint": fingerprint(content["spec"])},
        POLICY_VERSION,
    )
    write_probe(folder, spec, params, examples)


def write_statistics(folder: Path, statistics: Mapping[str, Statistics]) -> None:
    write_json(folder / STATISTICS_FILE, {"datasets": statistics}, STATISTICS_VERSION)


def read_statistics(checkpoint: Path) -> dict[str, Statistics]:
    """A checkpoint's statistics, provided that they are the ones it was trained with."""
    path = checkpoint / STATISTICS_FILE
    statistics = read_json(path, STATISTICS_VERSION).get("datasets", {})
    if fingerprint(statistics) != read_json(checkpoint / POLICY_FILE, POLICY_VERSION).get(
        "statistics_fingerprint"
    ):
        raise TrackwayError(
            f"{path} does not hold the statistics that this checkpoint was trained with: it was "
            "edited, damaged or taken from another run. Restore the original."
        )
    return statistics


def read_spec(checkpoint: Path) -> PolicySpec:
    saved = read_json(checkpoint / POLICY_FILE, POLICY_VERSION)
    if fingerprint(saved.get("spec")) != saved.get("spec_fingerprint"):
        raise TrackwayError(
            f"{checkpoint / POLICY_FILE} was edited or damaged. Restore the original."
        )
    return parse(PolicySpec, saved["spec"])


def read_params(checkpoint: Path, spec: PolicySpec) -> Any:
    like = jax.eval_shape(spec.initial_params, jax.random.key(0))
    return restore_tree(checkpoint / PARAMS_FOLDER, like)


def list_checkpoints(run: AnyPath) -> list[AnyPath]:
    """Whole ones, oldest first.

    On a disk, one that is being written has another name. In a bucket, it lacks its policy file.
    """
    found = [path for path in (run / CHECKPOINTS_FOLDER).glob("*") if path.name.isdigit()]
    if buckets.is_remote(run):
        found = [path for path in found if (path / POLICY_FILE).exists()]
    return sorted(found, key=lambda path: int(path.name))


def find_checkpoint(path: str | os.PathLike[str] | AnyPath) -> AnyPath:
    folder = buckets.as_path(path)
    if not folder.exists():
        raise TrackwayError(f"{folder} does not exist. Give a run or a checkpoint folder.")
    if (folder / POLICY_FILE).exists() or (folder / PARAMS_FOLDER).exists():
        return folder
    if checkpoints := list_checkpoints(folder):
        return checkpoints[-1]
    raise TrackwayError(
        f"{folder} holds no checkpoint. Give a run that has saved one, or a checkpoint folder."
    )


@contextlib.contextmanager
def open_checkpoint(path: str | os.PathLike[str] | AnyPath) -> Iterator[Path]:
    """A checkpoint on the local disk. One in a bucket is fetched, without its training state."""
    folder = find_checkpoint(path)
    if not buckets.is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        buckets.download(folder, Path(scratch) / folder.name, skip=STATE_FOLDER)
        yield Path(scratch) / folder.name


def load_policy(
    path: str | os.PathLike[str],
    dataset: str | None = None,
    execution: ExecutionConfig | Mapping[str, Any] | None = None,
) -> Policy:
    with open_checkpoint(path) as folder:
        spec, statistics = read_spec(folder), read_statistics(folder)
        if execution is not None:
            if spec.network.kind not in ("bc", "planner"):
                raise TrackwayError(f"{path} acts one step at a time. Drop `execution`.")
            spec = dataclasses.replace(spec, execution=parse(ExecutionConfig, execution))
        chosen = dataset or spec.default_dataset
        if chosen is None or chosen not in statistics:
            cause = f"knows no dataset '{dataset}'" if dataset else "was trained on a mixture"
            raise TrackwayError(
                f"{path} {cause}, and each dataset has its own units. "
                f"Set `dataset` to one of: {', '.join(spec.structure.layouts)}."
            )
        if not spec.can_act:
            log.warning(
                "%s has not begun to train its actor, so its actions mean nothing yet.", path
            )
        if chosen in spec.transformed:
            log.warning(
                "Dataset '%s' went through a `transform`, which is code and is not saved. This policy "
                "takes and gives values as they were after it.",
                chosen,
            )
        policy = make_policy(spec, read_params(folder, spec), chosen, statistics[chosen])
        replay_probe(folder, policy)
    return policy


def make_policy(spec: PolicySpec, params: Any, dataset: str, statistics: Statistics) -> Policy:
    """`params` may be spread over devices and processes. The policy keeps a copy on one device."""
    return Policy(spec, jax.device_put(jax.device_get(params)), dataset, statistics)
