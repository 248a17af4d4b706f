"""The weights that a run starts from: another run's where they fit, then published ones, then random."""

import logging
from collections.abc import Sequence
from typing import Any

from flax import traverse_util

from trackway.errors import TrackwayError
from trackway.policies.networks.pretrained_encoders import BACKBONE, PretrainedConfig
from trackway.policies.pretrained.images import published_backbone, source_of
from trackway.policies.spec import PolicySpec
from train.finetuning.config import InitConfig
from train.finetuning.old_run import OldRun
from train.finetuning.parts import ENCODER, Layers, Path, layers_of, params_of, select, summary

log = logging.getLogger("trackway.train")


def starting_params(
    fresh: Any, spec: PolicySpec, old: OldRun | None, init: InitConfig, freeze: Sequence[str]
) -> Any:
    """`fresh`, with whatever can be loaded in its place. The log says what came from where."""
    layers = layers_of(fresh, spec)
    loaded, partly = old.fitting_layers(layers, spec, init) if old else ({}, set())
    published = _from_publisher(layers, spec, loaded)
    if not (old or published or freeze):
        return fresh
    new = layers.keys() - loaded.keys() - published.keys()
    if old:
        log.info(
            "Loaded from %s, checkpoint %s: %s.",
            init.run,
            old.step,
            summary(loaded.keys() - partly, layers),
        )
    if partly:
        log.info("Loaded in part, with new inputs or outputs: %s.", summary(partly, layers))
    if published:
        log.info("Loaded from %s: %s.", source_of(spec.network.encoder), summary(published, layers))
    log.info("New, with random weights: %s.", summary(new, layers))
    if frozen := _frozen(layers, spec, freeze):
        log.info("Frozen: %s.", summary(frozen, layers))
    if untrained := frozen & (new | partly):
        log.warning("`freeze` keeps new weights untrained in: %s.", summary(untrained, layers))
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
