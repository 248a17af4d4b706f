"""The part of a checkpoint that makes a policy: JSON and arrays, with no pickle and no code."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from trackway import checkpoints
from trackway.config import parse, to_json_data
from trackway.data.processor import choose_dataset
from trackway.data.stats.statistics import Statistics
from trackway.errors import TrackwayError
from trackway.files import AnyPath, fingerprint, write_json
from trackway.policies.execution import ExecutionConfig
from trackway.policies.policy import Policy
from trackway.policies.pretrained.text import TextEncoder
from trackway.policies.probe import Examples, replay_probe, write_probe
from trackway.policies.spec import PolicySpec
from trackway.policies.weights import restore_tree, save_tree

log = logging.getLogger(__name__)


def save_policy(
    folder: Path,
    spec: PolicySpec,
    params: Any,
    statistics: Mapping[str, Statistics],
    examples: Examples,
    text_encoder: TextEncoder | None = None,
) -> None:
    if text_encoder:
        text_encoder.save(folder / checkpoints.TEXT_ENCODER_FOLDER)
    save_tree(folder / checkpoints.PARAMS_FOLDER, params)
    checkpoints.write_statistics(folder, statistics)
    content = {"spec": to_json_data(spec), "statistics_fingerprint": fingerprint(statistics)}
    content |= {"spec_fingerprint": fingerprint(content["spec"]), "has_checksums": True}
    write_json(folder / checkpoints.POLICY_FILE, content, checkpoints.POLICY_VERSION)
    write_probe(folder, spec, params, examples, text_encoder)
    checkpoints.write_checksums(folder)


def read_spec(checkpoint: Path) -> PolicySpec:
    return parse(PolicySpec, checkpoints.read_saved_spec(checkpoint))


def read_params(checkpoint: Path, spec: PolicySpec) -> Any:
    like = jax.eval_shape(spec.initial_params, jax.random.key(0))
    return restore_tree(checkpoint / checkpoints.PARAMS_FOLDER, like)


def read_text_encoder(checkpoint: Path, **options: Any) -> TextEncoder:
    # First, since a file that is missing here must not be looked for on the Hub.
    checkpoints.verify_checksums(checkpoint, [checkpoints.TEXT_ENCODER_FOLDER])
    return TextEncoder(checkpoint.resolve() / checkpoints.TEXT_ENCODER_FOLDER, **options)


def load_policy(
    path: str | os.PathLike[str] | AnyPath,
    dataset: str | None = None,
    execution: ExecutionConfig | Mapping[str, Any] | None = None,
) -> Policy:
    with checkpoints.open_checkpoint(path) as folder:
        with checkpoints.naming_earlier(path):
            saved = checkpoints.read_saved_spec(folder)
            statistics = checkpoints.read_statistics(folder)
        spec = as_saved = parse(PolicySpec, saved)
        if execution is not None:
            if getattr(spec.network, "acts_step_by_step", False):
                raise TrackwayError(f"{path} acts one step at a time. Drop `execution`.")
            spec = dataclasses.replace(spec, execution=parse(ExecutionConfig, execution))
        name = choose_dataset(path, spec.processor, dataset)
        if not spec.can_act:
            log.warning(
                "%s has not begun to train its actor, so its actions mean nothing yet.", path
            )
        with checkpoints.naming_earlier(path):
            text_encoder = read_text_encoder(folder) if spec.instruction_width else None
            params = read_params(folder, spec)
            # The probe was saved under the run's own `execution`, which the caller's may change.
            probed = make_policy(as_saved, params, name, statistics[name], text_encoder)
            probed.processor.warns = False  # Supplied statistics need not cover the probe.
            replay_probe(folder, probed)
            # Last, because the checks above can say more about a fault that they find.
            checkpoints.verify_checksums(folder, checkpoints.POLICY_PARTS)
    return Policy(spec, probed.params, name, statistics[name], text_encoder)


def make_policy(
    spec: PolicySpec,
    params: Any,
    dataset: str,
    statistics: Statistics,
    text_encoder: TextEncoder | None = None,
) -> Policy:
    """`params` may be spread over devices and processes. The policy keeps a copy on one device."""
    return Policy(spec, jax.device_put(jax.device_get(params)), dataset, statistics, text_encoder)
