"""The part of a checkpoint that makes a policy: JSON and arrays, with no pickle and no code."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trackway.config import parse, plain
from trackway.data.samples import Batch
from trackway.data.schema import OBSERVATION
from trackway.data.statistics import STATISTICS_VERSION, Statistics
from trackway.errors import TrackwayError
from trackway.files import fingerprint, read_json, write_json
from trackway.policies.policy import Policy, predict
from trackway.policies.spec import PolicySpec
from trackway.policies.weights import restore_tree, save_tree

CHECKPOINTS_FOLDER = "checkpoints"
CONFIG_FILE = "config.json"
POLICY_FILE = "policy.json"
PARAMS_FOLDER = "params"
PROBE_FILE = "probe.npz"
STATISTICS_FILE = "dataset_statistics.json"
POLICY_VERSION = 1

# In normalised units: above rounding between machines and decoders, below any real fault.
_STATE_TOLERANCE, _IMAGE_TOLERANCE = 1e-3, 2e-2

# Dataset name -> one step's stored fields, and the batch that the loader makes of it.
Examples = Mapping[str, tuple[Mapping[str, np.ndarray], Batch]]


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
    probe: dict[str, Any] = {}
    for number, dataset in enumerate(spec.structure.layouts):
        raw, batch = examples[dataset]
        probe |= {f"{number}/input/{key.removeprefix(OBSERVATION)}": v for key, v in raw.items()}
        # From the loader's batch, so that replaying compares the policy's path with training's.
        probe[f"{number}/action"] = np.asarray(
            predict(spec.build_network(), params, batch["observation"])
        )
    np.savez(folder / PROBE_FILE, allow_pickle=False, **probe)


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


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first. One that is still being written has another name."""
    found = (run / CHECKPOINTS_FOLDER).glob("*")
    return sorted((path for path in found if path.name.isdigit()), key=lambda path: int(path.name))


def find_checkpoint(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).expanduser()
    if not folder.exists():
        raise TrackwayError(f"{folder} does not exist. Give a run or a checkpoint folder.")
    if (folder / POLICY_FILE).exists() or (folder / PARAMS_FOLDER).exists():
        return folder
    if checkpoints := list_checkpoints(folder):
        return checkpoints[-1]
    raise TrackwayError(
        f"{folder} holds no checkpoint. Give a run that has saved one, or a checkpoint folder."
    )


def load_policy(path: str | os.PathLike[str], dataset: str | None = None) -> Policy:
    folder = find_checkpoint(path)
    saved = read_json(folder / POLICY_FILE, POLICY_VERSION)
    if fingerprint(saved.get("spec")) != saved.get("spec_fingerprint"):
        raise TrackwayError(f"{folder / POLICY_FILE} was edited or damaged. Restore the original.")
    spec = parse(PolicySpec, saved["spec"])
    statistics = read_statistics(folder)
    names = list(spec.structure.layouts)
    if dataset is None and len(names) == 1:
        dataset = names[0]
    if dataset not in names:
        cause = "was trained on a mixture" if dataset is None else f"knows no dataset '{dataset}'"
        raise TrackwayError(
            f"{folder} {cause}, and each dataset has its own units. "
            f"Set `dataset` to one of: {', '.join(names)}."
        )
    params = restore_tree(
        folder / PARAMS_FOLDER, jax.eval_shape(spec.initial_params, jax.random.key(0))
    )
    policy = Policy(spec, jax.device_put(params), dataset, statistics[dataset])
    _replay(policy, folder, names.index(dataset))
    return policy


def _replay(policy: Policy, folder: Path, number: int) -> None:
    try:
        with np.load(folder / PROBE_FILE) as probe:
            policy.observe(
                {name: probe[f"{number}/input/{name}"] for name in policy.observation_fields}
            )
            expected = probe[f"{number}/action"]
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise TrackwayError(
            f"{folder / PROBE_FILE} cannot be read ({error}). Restore the original."
        ) from None
    action = predict(policy.network, policy.params, policy.network_input())
    tolerance = _IMAGE_TOLERANCE if policy.spec.images else _STATE_TOLERANCE
    if action.shape != expected.shape or not np.allclose(action, expected, tolerance, tolerance):
        raise TrackwayError(
            f"{folder} no longer gives the action that it gave when it was saved, so its weights or "
            "its preprocessing have changed. Copy the whole checkpoint again."
        )
    policy.reset()
