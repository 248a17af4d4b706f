"""The weights that a run starts from: another run's where they fit, then published ones, then random."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from trackway import checkpoints
from trackway.config import parse
from trackway.errors import TrackwayError
from trackway.policies import checkpoint
from trackway.policies.networks.pretrained_encoders import BACKBONE, PretrainedConfig
from trackway.policies.pretrained.images import published_backbone, source_of
from trackway.policies.pretrained.text import TextEncoder, TextEncoderConfig
from trackway.policies.spec import PolicySpec
from train.finetuning.config import InitConfig
from train.finetuning.parts import ENCODER, Layers, Path, layers_of, params_of, select, summary

log = logging.getLogger("trackway.train")


class OldRun(NamedTuple):
    """What a new run may take from a checkpoint. `text_encoder` is there if it is the one asked for."""

    spec: PolicySpec
    params: Any
    step: str
    text_encoder: TextEncoder | None


def read_old_run(place: str, text_encoder: TextEncoderConfig) -> OldRun:
    with checkpoints.open_checkpoint(place) as folder, checkpoints.naming_earlier(place):
        checkpoints.verify_checksums(folder, checkpoints.POLICY_PARTS)
        spec, encoder = checkpoint.read_spec(folder), None
        if spec.instruction_width:
            saved = checkpoints.read_config(folder)["text_encoder"]
            if parse(TextEncoderConfig, saved) == text_encoder:
                encoder = checkpoint.read_text_encoder(folder, remembered=None)
        return OldRun(spec, checkpoint.read_params(folder, spec), folder.name, encoder)


def starting_params(
    fresh: Any, spec: PolicySpec, old: OldRun | None, init: InitConfig, freeze: Sequence[str]
) -> Any:
    """`fresh`, with whatever can be loaded in its place. The log says what came from where."""
    layers = layers_of(fresh, spec)
    loaded = _from_old_run(layers, spec, old, init) if old else {}
    published = _from_publisher(layers, spec, loaded)
    if not (old or published or freeze):
        return fresh
    new = layers.keys() - loaded.keys() - published.keys()
    if old:
        log.info("Loaded from %s, checkpoint %s: %s.", init.run, old.step, summary(loaded, layers))
    if published:
        log.info("Loaded from %s: %s.", source_of(spec.network.encoder), summary(published, layers))
    log.info("New, with random weights: %s.", summary(new, layers))
    if frozen := _frozen(layers, spec, freeze):
        log.info("Frozen: %s.", summary(frozen, layers))
    if frozen & new:
        log.warning("`freeze` keeps random weights in: %s.", summary(frozen & new, layers))
    return params_of(layers | loaded | published)


def relative_rates(params: Any, spec: PolicySpec, freeze: Sequence[str], peak: float) -> Any:
    """Each array's learning rate over the optimizer's `peak`, where 0 freezes. None if all are 1."""
    layers = layers_of(params, spec)
    backbones = _backbones(layers, spec)
    rates = dict.fromkeys(backbones, spec.network.encoder.learning_rate / peak) if backbones else {}
    rates |= dict.fromkeys(_frozen(layers, spec, freeze), 0.0)
    if not rates:
        return None
    if not any(rates.get(name, 1.0) for name in layers):
        raise TrackwayError("Every part is frozen, so nothing would learn. Name fewer in `freeze`.")
    return params_of({name: dict.fromkeys(layers[name], rates.get(name, 1.0)) for name in layers})


def _frozen(layers: Layers, spec: PolicySpec, freeze: Sequence[str]) -> set[Path]:
    backbones = _backbones(layers, spec)
    is_tuned = backbones and spec.network.encoder.learning_rate
    return select(layers, freeze, "freeze") | (set() if is_tuned else backbones)


def _backbones(layers: Layers, spec: PolicySpec) -> set[Path]:
    if not (spec.head_kind and isinstance(spec.network.encoder, PretrainedConfig)):
        return set()
    return {name for name in layers if name[0] == ENCODER and name[2:3] == (BACKBONE,)}


def _from_publisher(layers: Layers, spec: PolicySpec, loaded: Layers) -> Layers:
    """The backbones' layers that the old run did not give. With none, nothing is downloaded."""
    missing = _backbones(layers, spec) - loaded.keys()
    arrays: dict[Path, Any] = {}
    for encoder in {path[0] for name in missing for path in layers[name]}:
        backbone = published_backbone(spec.network.encoder, params_of(layers)[encoder][BACKBONE])
        arrays |= traverse_util.flatten_dict({encoder: {BACKBONE: backbone}})
    return {name: {path: arrays[path] for path in layers[name]} for name in missing}


def _from_old_run(layers: Layers, spec: PolicySpec, old: OldRun, init: InitConfig) -> Layers:
    """A layer is taken whole, or not at all."""
    theirs, cameras = layers_of(old.params, old.spec), _paired_cameras(spec, old.spec)
    reset = select(layers, init.reset, "init.reset")
    unfit = _other_in_kind(spec, old)
    loaded = {}
    for name in layers.keys() - reset:
        old_name = name
        if spec.head_kind and name[0] == ENCODER:
            old_name = (ENCODER, cameras.get(name[1], ""), *name[2:])
        arrays = {path[-1]: array for path, array in theirs.get(old_name, {}).items()}
        shapes = {path[-1]: np.shape(array) for path, array in layers[name].items()}
        if name[0] not in unfit and jax.tree.map(np.shape, arrays) == shapes:
            loaded[name] = {path: arrays[path[-1]] for path in layers[name]}
    if not loaded:
        raise TrackwayError(
            f"No part of {init.run} fits this network. Use that run's `network` settings, as "
            "--init does when there is no --config."
        )
    _warn_of_other_fields(spec, old.spec, init)
    return loaded


def _other_in_kind(spec: PolicySpec, old: OldRun) -> set[str]:
    """The parts whose old weights mean something else, even where they have the same shapes."""
    if spec.network.kind != old.spec.network.kind:
        raise TrackwayError(
            f"The run to start from has the network '{old.spec.network.kind}', and this one has "
            f"'{spec.network.kind}'. Give --init a run of the same kind."
        )
    if not spec.head_kind:
        return set()
    heads, encoders = (
        [getattr(s.network, part) for s in (spec, old.spec)] for part in ("head", "encoder")
    )
    head_kinds = {head.kind for head in heads}
    differs = {
        "head": len(head_kinds) > 1 and head_kinds != {"l1", "l2"},
        ENCODER: len({(e.kind, getattr(e, "weights", None)) for e in encoders}) > 1,
        "language": old.text_encoder is None,
    }
    return {part for part, is_other in differs.items() if is_other}


def _paired_cameras(spec: PolicySpec, old: PolicySpec) -> dict[str, str]:
    """Each camera's namesake in the old run. Those left over pair up in order, depth with depth."""
    pairs: dict[str, str] = {}
    for is_depth in (False, True):
        ours, theirs = (
            {name for name in s.images if (name in s.structure.depth_cameras) == is_depth}
            for s in (spec, old)
        )
        renamed = dict(zip(sorted(ours - theirs), sorted(theirs - ours), strict=False))
        for camera, old_camera in renamed.items():
            log.info("Camera '%s' starts from the encoder of '%s'.", camera, old_camera)
        pairs |= {name: name for name in ours & theirs} | renamed
    return pairs


def _warn_of_other_fields(spec: PolicySpec, old: PolicySpec, init: InitConfig) -> None:
    for group in ("state", "action"):
        ours, theirs = getattr(spec.structure, group), getattr(old.structure, group)
        if list(ours.items()) != list(theirs.items()) and sum(ours.values()) == sum(
            theirs.values()
        ):
            log.warning(
                "The %s is %s here and %s in %s. They are equally wide, so its layer is loaded, column "
                "by column. To start that layer anew, name it in `init.reset`.",
                *(group, ours, theirs, init.run),
            )
